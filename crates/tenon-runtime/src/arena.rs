//! One buffer for all the memory of work that repeats: rehearse it, give each request a place, and hand those out again.

use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tenon_core::abi::*;
use tenon_core::allocator::Block;
use tenon_core::ffi::{Growable, destroy_handle, guard, new_handle, write_result};
use tenon_core::{Device, Error, Exec, Result};

use crate::branches::{Branches, Moment};

/// A block that is in use from one moment up to another, or for good.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Request {
    bytes: usize,
    taken: Moment,
    released: Option<Moment>,
}

impl Request {
    fn meets(&self, other: &Self) -> bool {
        let is_before = |a: &Self, b: &Self| a.released.is_some_and(|released| released.precedes(&b.taken));
        !is_before(self, other) && !is_before(other, self)
    }
}

/// Each request's offset, and the bytes for all. The largest go first, each to the lowest place that is free while it
/// lives.
pub fn place(requests: &[Request]) -> (Vec<usize>, usize) {
    let mut order: Vec<_> = (0..requests.len()).collect();
    order.sort_by_key(|&index| std::cmp::Reverse(requests[index].bytes));
    // Those placed so far, by offset.
    let (mut offsets, mut placed) = (vec![0; requests.len()], Vec::<(usize, usize, &Request)>::new());
    for index in order {
        let (own, mut offset) = (&requests[index], 0);
        let bytes = own.bytes.next_multiple_of(TENON_WORKSPACE_ALIGNMENT);
        for &(start, end, other) in &placed {
            if start < offset + bytes && own.meets(other) {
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
    requests: Mutex<Vec<Request>>,
    branches: Branches,
}

impl Log {
    fn requests(&self) -> MutexGuard<'_, Vec<Request>> {
        self.requests.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A block of a rehearsal, which logs its release.
struct Logged {
    log: Arc<Log>,
    index: usize,
    _block: Block,
}

impl Drop for Logged {
    fn drop(&mut self) {
        self.log.requests()[self.index].released = Some(self.log.branches.now());
    }
}

impl Arena {
    /// Runs `work` once on `exec`'s memory, and returns its requests. What it returns counts as living for good.
    pub fn rehearse<T>(
        exec: &Exec,
        device: Device,
        work: impl FnOnce(&Exec, &Branches) -> Result<T>,
    ) -> Result<Vec<Request>> {
        unsafe extern "C" fn release(owner: *mut c_void) {
            // SAFETY: it is the handle below, and is released once.
            unsafe { destroy_handle(owner.cast::<Logged>()) }
        }
        let log = Arc::new(Log::default());
        let take = |bytes| {
            let (block, mut requests) = (exec.allocate(device, bytes)?, log.requests());
            let (data, index) = (block.address() as _, requests.len());
            requests.push(Request { bytes, taken: log.branches.now(), released: None });
            let owner = new_handle(Logged { log: log.clone(), index, _block: block }).cast();
            Ok(tenon_memory { data, owner, release: Some(release) })
        };
        let _alive = with_allocator(exec, &take, |lent| work(lent, &log.branches))?;
        let requests = log.requests().clone();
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
    pub unsafe fn run<T>(&self, exec: &Exec, work: impl FnOnce(&Exec, &Branches) -> Result<T>) -> Result<T> {
        let next = AtomicUsize::new(0);
        let take = |bytes| match self.places.get(next.fetch_add(1, Relaxed)) {
            Some(&(offset, rehearsed)) if bytes == rehearsed => Ok(tenon_memory {
                data: (self.memory.address() + offset) as _,
                owner: std::ptr::null_mut(),
                release: None,
            }),
            _ => Err(Error::Internal("a frame asks for other memory than its rehearsal did".into())),
        };
        with_allocator(exec, &take, |lent| work(lent, &Branches::default()))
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
        let branches = Branches::default();
        let (moments, end): (Vec<_>, _) =
            ((0..310).map(|_| branches.now()).collect(), |at: usize| at + 1 + at * 31 % 9);
        let requests: Vec<_> = (0..300)
            .map(|at| Request { bytes: 1 + at * 7919 % 5000, taken: moments[at], released: Some(moments[end(at)]) })
            .collect();
        let (offsets, bytes) = place(&requests);
        for (i, a) in requests.iter().enumerate() {
            assert!(offsets[i] % 256 == 0 && offsets[i] + a.bytes <= bytes);
            for (j, b) in requests[..i].iter().enumerate().filter(|&(j, _)| end(j) > i) {
                assert!(offsets[i] + a.bytes <= offsets[j] || offsets[j] + b.bytes <= offsets[i], "{a:?} and {b:?}");
            }
        }
        assert!(bytes <= 9 * 5120, "{bytes}");
    }

    #[test]
    fn a_branch_reuses_only_the_memory_of_work_that_it_follows() {
        let branches = Branches::default();
        let on = |(branch, after)| {
            branches.reorder(branch, after);
            Request { bytes: 256, taken: branches.now(), released: Some(branches.now()) }
        };
        let requests = [(0, 0), (1, 1), (1, 1), (0, 0), (2, 1), (0, 2)].map(on);
        assert_eq!(place(&requests), (vec![0, 256, 256, 0, 256, 0], 512));
    }
}
