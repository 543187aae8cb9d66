//! An allocator that keeps count, and fails on request.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicUsize, Ordering::Relaxed};

pub static LIVE_BYTES: AtomicIsize = AtomicIsize::new(0);
static COUNTDOWN: AtomicUsize = AtomicUsize::new(0);
static EXHAUSTED: AtomicBool = AtomicBool::new(false);

const LARGE: usize = 32 << 10;

/// Runs `work` with large allocations failing from the n-th on. Also returns whether one did.
pub fn exhausted_at<T>(n: usize, work: impl FnOnce() -> T) -> (T, bool) {
    COUNTDOWN.store(n, Relaxed);
    let result = work();
    COUNTDOWN.store(0, Relaxed);
    (result, EXHAUSTED.swap(false, Relaxed))
}

fn refuses_a_large_one() -> bool {
    let is_due = COUNTDOWN.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)) == Ok(1);
    EXHAUSTED.fetch_or(is_due, Relaxed) || is_due
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes every request on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() > LARGE && refuses_a_large_one() {
            return std::ptr::null_mut();
        }
        LIVE_BYTES.fetch_add(layout.size() as isize, Relaxed);

        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size() as isize, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}
