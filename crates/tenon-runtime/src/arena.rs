//! One buffer for all the memory of work that repeats: rehearse it, give each request a place, and hand those out again.

use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use tenon_core::abi::*;
use tenon_core::allocator::Block;
use tenon_core::ffi::{Growable, destroy_handle, guard, new_handle, write_result};
use tenon_core::{Device, Error, Exec, Result};

/// A block that is in use from one event up to another. An event is a request or a release.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Request {
    pub bytes: usize,
    pub taken: usize,
    pub released: usize,
}

/// Each request's offset, and the bytes for all. The largest go first, each to the lowest place that is free while it
/// lives.
pub fn place(requests: &[Request]) -> (Vec<usize>, usize) {
    let mut order: Vec<_> = (0..requests.len()).collect();
    order.sort_by_key(|&index| std::cmp::Reverse(requests[index].bytes));
    // Those placed so far, by offset.
    let (mut offsets, mut placed) = (vec![0; requests.len()], Vec::<(usize, usize, Request)>::new());
    for index in order {
        let (own, mut offset) = (requests[index], 0);
        let bytes = own.bytes.next_multiple_of(TENON_WORKSPACE_ALIGNMENT);
        for &(start, end, other) in &placed {
            if other.taken < own.released && own.taken < other.released && start < offset + bytes {
                offset = offset.max(end);
            }
        }
        placed.insert(placed.partition_point(|&(start, ..)| start < offset), (offset, offset + bytes, own));
        offsets[index] = offset;
    }
    (offsets, placed.iter().map(|&(_, end, _)| end).max().unwrap_or(0))
}

pub struct Arena {
    memory: Block,
    /// Each request's offset and size.
    places: Vec<(usize, usize)>,
    pub bytes: usize,
}

#[derive(Default)]
struct Log {
    requests: Vec<Request>,
    events: usize,
}

/// A block of a rehearsal, which logs its release.
struct Logged {
    log: Arc<Mutex<Log>>,
    index: usize,
    _block: Block,
}

impl Drop for Logged {
    fn drop(&mut self) {
        let mut log = self.log.lock().unwrap_or_else(PoisonError::into_inner);
        log.events += 1;
        log.requests[self.index].released = log.events;
    }
}

impl Arena {
    /// Runs `work` once on `exec`'s memory, and returns its requests. What it returns counts as living for good.
    pub fn rehearse<T>(exec: &Exec, device: Device, work: impl FnOnce(&Exec) -> Result<T>) -> Result<Vec<Request>> {
        unsafe extern "C" fn release(owner: *mut c_void) {
            // SAFETY: it is the handle below, and is released once.
            unsafe { destroy_handle(owner.cast::<Logged>()) }
        }
        let log = Arc::new(Mutex::new(Log::default()));
        let take = |bytes| {
            let (block, mut entries) =
                (exec.allocate(device, bytes)?, log.lock().unwrap_or_else(PoisonError::into_inner));
            let (data, index, taken) = (block.address() as _, entries.requests.len(), entries.events + 1);
            entries.events = taken;
            entries.requests.push(Request { bytes, taken, released: usize::MAX });
            let owner = new_handle(Logged { log: log.clone(), index, _block: block }).cast();
            Ok(tenon_memory { data, owner, release: Some(release) })
        };
        let _alive = with_allocator(exec, &take, work)?;
        let requests = log.lock().unwrap_or_else(PoisonError::into_inner).requests.clone();
        Ok(requests)
    }

    pub fn new(exec: &Exec, device: Device, requests: &[Request]) -> Result<Self> {
        let (offsets, bytes) = place(requests);
        let places = offsets.into_iter().zip(requests.iter().map(|request| request.bytes)).collect();
        Ok(Self { memory: exec.allocate(device, bytes)?, places, bytes })
    }

    /// Runs the same work again, in this memory.
    ///
    /// # Safety
    /// What `work` returns is used only while the arena lives, and until it runs again.
    pub unsafe fn run<T>(&self, exec: &Exec, work: impl FnOnce(&Exec) -> Result<T>) -> Result<T> {
        let next = AtomicUsize::new(0);
        let take = |bytes| match self.places.get(next.fetch_add(1, Relaxed)) {
            Some(&(offset, rehearsed)) if bytes == rehearsed => Ok(tenon_memory {
                data: (self.memory.address() + offset) as _,
                owner: std::ptr::null_mut(),
                release: None,
            }),
            _ => Err(Error::Internal("a frame asks for other memory than its rehearsal did".into())),
        };
        with_allocator(exec, &take, work)
    }
}

type Take<'a> = &'a dyn Fn(usize) -> Result<tenon_memory>;

fn with_allocator<T>(exec: &Exec, take: Take, work: impl FnOnce(&Exec) -> Result<T>) -> Result<T> {
    unsafe extern "C" fn allocate(
        take: *mut c_void,
        _: tenon_device,
        _: *mut c_void,
        bytes: usize,
        memory: *mut tenon_memory,
        error: *mut tenon_error,
    ) -> tenon_status {
        // SAFETY: `take` is the local below, and the other pointers are the caller's.
        unsafe { guard("arena", error, || write_result("memory", memory, (*take.cast::<Take>())(bytes)?)) }
    }
    let allocator = tenon_allocator { allocate: Some(allocate), context: &raw const take as _, ..Growable::new() };
    // SAFETY: the allocator outlives `work`, and the stream is `exec`'s.
    let lent =
        unsafe { Exec::read(&tenon_exec { stream: exec.stream as _, allocator: &allocator, ..Growable::new() }) }?;
    work(&exec.in_place_of(&lent))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_share_a_place_only_if_they_never_meet() {
        let requests: Vec<_> = (0..300)
            .map(|taken| Request { bytes: 1 + taken * 7919 % 5000, taken, released: taken + 1 + taken * 31 % 9 })
            .collect();
        let (offsets, bytes) = place(&requests);
        for (i, a) in requests.iter().enumerate() {
            assert!(offsets[i] % 256 == 0 && offsets[i] + a.bytes <= bytes);
            for (j, b) in requests[..i].iter().enumerate().filter(|(_, b)| b.released > a.taken) {
                assert!(offsets[i] + a.bytes <= offsets[j] || offsets[j] + b.bytes <= offsets[i], "{a:?} and {b:?}");
            }
        }
        assert!(bytes <= 9 * 5120, "{bytes}");
    }
}
