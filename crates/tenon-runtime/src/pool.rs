//! Memory for one stream's tensors and workspaces, reused so that a warmed-up frame allocates nothing.

use std::alloc::Layout;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tenon_core::abi::TENON_WORKSPACE_ALIGNMENT;
use tenon_core::tensor::MAX_BYTES;
use tenon_core::{Error, Result, supported};
use tenon_cuda::Context;

/// A graph's memory is written on every replay, so each capture has blocks of its own.
pub type Capture = Option<u64>;

pub struct Pool {
    /// None for host memory.
    gpu: Option<Context>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Addresses, by capture and size.
    spare: BTreeMap<(Capture, usize), Vec<usize>>,
    /// Those that a graph may still replay.
    live_captures: BTreeSet<u64>,
}

/// A block that goes back to its pool when it is dropped.
pub struct Lease {
    pool: Arc<Pool>,
    key: (Capture, usize),
    pub address: usize,
}

impl Pool {
    pub fn new(gpu: Option<Context>) -> Arc<Self> {
        Arc::new(Self { gpu, state: Mutex::default() })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn take(self: &Arc<Self>, bytes: usize, capture: Capture) -> Result<Lease> {
        supported!(bytes <= MAX_BYTES, "{bytes} bytes are asked for; the limit is 2^48");
        let wanted = size_class(bytes);
        let mut state = self.state();
        state.live_captures.extend(capture);
        let mut fitting = state.spare.range_mut((capture, wanted)..=(capture, 2 * wanted));
        let found = fitting.find_map(|(&key, addresses)| Some((key, addresses.pop()?)));
        drop(state);
        let (key, address) = match found {
            Some(found) => found,
            None => ((capture, wanted), self.allocate_or_trim(wanted)?),
        };
        Ok(Lease { pool: self.clone(), key, address })
    }

    /// Frees the unused blocks of one capture, or of none.
    pub fn trim(&self, capture: Capture) {
        self.state().spare.retain(|&(of, bytes), addresses| {
            if of == capture {
                addresses.iter().for_each(|&address| self.free(address, bytes));
            }
            of != capture
        });
    }

    /// For a capture that no graph will replay: frees its unused blocks now, and the others as they come back.
    pub fn retire(&self, capture: u64) {
        self.state().live_captures.remove(&capture);
        self.trim(Some(capture));
    }

    fn allocate_or_trim(&self, bytes: usize) -> Result<usize> {
        self.allocate(bytes).or_else(|error| match error {
            Error::OutOfMemory { .. } => {
                self.trim(None);
                self.allocate(bytes)
            }
            other => Err(other),
        })
    }

    fn allocate(&self, bytes: usize) -> Result<usize> {
        if let Some(gpu) = &self.gpu {
            return gpu.allocate(bytes);
        }
        // SAFETY: no size class is empty.
        let address = unsafe { std::alloc::alloc(host_layout(bytes)) } as usize;
        (address != 0).then_some(address).ok_or_else(|| Error::no_host_memory(bytes))
    }

    fn free(&self, address: usize, bytes: usize) {
        // SAFETY: `allocate` made the block with this size, and neither a lease nor the spare list has it any more.
        unsafe {
            match &self.gpu {
                Some(gpu) => gpu.free(address),
                None => std::alloc::dealloc(address as _, host_layout(bytes)),
            }
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for ((_, bytes), addresses) in std::mem::take(&mut self.state().spare) {
            addresses.into_iter().for_each(|address| self.free(address, bytes));
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = self.pool.state();
        if self.key.0.is_none_or(|capture| state.live_captures.contains(&capture)) {
            state.spare.entry(self.key).or_default().push(self.address);
        } else {
            self.pool.free(self.address, self.key.1);
        }
    }
}

/// Eight sizes for each doubling, so that slowly changing sizes keep finding their blocks.
fn size_class(bytes: usize) -> usize {
    bytes.max(1).next_multiple_of((bytes / 16).next_power_of_two().max(TENON_WORKSPACE_ALIGNMENT))
}

fn host_layout(bytes: usize) -> Layout {
    Layout::from_size_align(bytes, TENON_WORKSPACE_ALIGNMENT).expect("sizes are limited")
}
