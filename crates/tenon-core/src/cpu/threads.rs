//! Parallel loops, on the caller's threads or on Tenon's own.

use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use super::pool;
use crate::abi::tenon_parallel_for;
use crate::ffi::catch;
use crate::{Error, Result};

/// More threads than this only multiply scratch memory.
const MAX_THREADS: usize = 1024;

/// About 20 µs of arithmetic: less does not pay for waking a thread.
const OPERATIONS_PER_THREAD: usize = 1 << 19;

#[derive(Clone, Copy, Debug)]
pub struct Threads {
    /// Zero means one for each core.
    limit: usize,
    callback: tenon_parallel_for,
    callback_context: usize,
}

impl Threads {
    pub(crate) fn new(limit: usize, callback: tenon_parallel_for, callback_context: usize) -> Self {
        Self { limit: limit.min(MAX_THREADS), callback, callback_context }
    }

    pub fn count(&self) -> usize {
        if self.limit > 0 { self.limit } else { cores() }
    }

    /// As many of the threads as `operations` multiply-adds keep busy.
    pub fn for_work(self, operations: usize) -> Self {
        Self { limit: (operations / OPERATIONS_PER_THREAD).clamp(1, self.count()), ..self }
    }

    /// Calls `work` on every item.
    pub fn for_each<I: ExactSizeIterator + Send>(&self, items: I, work: impl Fn(I::Item) + Sync) -> Result<()> {
        self.for_each_with(std::iter::repeat(()), items, |(), item| work(item))
    }

    /// The same for work that can fail. Every item still has its turn.
    pub fn try_for_each<I: ExactSizeIterator + Send>(
        &self,
        items: I,
        work: impl Fn(I::Item) -> Result<()> + Sync,
    ) -> Result<()> {
        let failure = OnceLock::new();
        self.for_each(items, |item| _ = work(item).map_err(|error| failure.set(error)))?;
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Calls `work` on every item. Each thread first takes a value of its own from `scratch`, which has at
    /// least [`Self::count`] of them.
    pub fn for_each_with<S: Iterator + Send, I: ExactSizeIterator + Send>(
        &self,
        scratch: S,
        items: I,
        work: impl Fn(&mut S::Item, I::Item) + Sync,
    ) -> Result<()> {
        fn next<I: Iterator>(shared: &Mutex<I>) -> Option<I::Item> {
            shared.lock().ok()?.next()
        }
        let workers = self.count().min(items.len());
        let (scratch, items, failure) = (Mutex::new(scratch), Mutex::new(items), Mutex::new(None));
        self.run(workers, &|| {
            let drained = catch(|| {
                let mut own = next(&scratch).expect("scratch for every thread");
                while let Some(item) = next(&items) {
                    work(&mut own, item);
                }
                Ok(())
            });
            if let (Err(error), Ok(mut failure)) = (drained, failure.lock()) {
                failure.get_or_insert(error);
            }
        });
        match failure.into_inner().ok().flatten() {
            Some(error) => Err(error),
            None if next(&items).is_some() => {
                Err(Error::Invalid("exec.parallel_for returned without running its tasks".into()))
            }
            None => Ok(()),
        }
    }

    /// Runs `worker`, which never panics, at least once and at most `workers` times.
    fn run(&self, workers: usize, worker: &(dyn Fn() + Sync)) {
        unsafe extern "C" fn task(worker: *mut c_void, _index: i64) {
            // SAFETY: `worker` is the pointer passed below, and the callback returns only after its tasks.
            unsafe { (*worker.cast::<&(dyn Fn() + Sync)>())() }
        }
        match (workers, self.callback) {
            (0, _) => {}
            (1, _) => worker(),
            // SAFETY: whoever made the `Exec` promised a valid callback.
            (_, Some(callback)) => unsafe {
                callback(
                    self.callback_context as *mut c_void,
                    workers as i64,
                    Some(task),
                    &raw const worker as *mut c_void,
                )
            },
            (_, None) => pool::run(workers - 1, worker),
        }
    }
}

/// Read once, so that a workspace query and its call agree. An atomic cannot be left locked by a fork.
fn cores() -> usize {
    static CORES: AtomicUsize = AtomicUsize::new(0);
    if CORES.load(Relaxed) == 0 {
        let found = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        let _ = CORES.compare_exchange(0, found, Relaxed, Relaxed);
    }
    CORES.load(Relaxed)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::abi::{TENON_ERROR_INTERNAL, TENON_ERROR_INVALID_ARGUMENT, tenon_task};

    fn squares(threads: Threads) -> Result<bool> {
        let mut values = vec![0; 1000];
        threads.for_each(values.iter_mut().enumerate(), |(i, value)| *value += i * i)?;
        Ok(values.iter().enumerate().all(|(i, &value)| value == i * i))
    }

    #[test]
    fn callers_share_the_pool() {
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| (0..200).for_each(|_| assert!(squares(Threads::new(4, None, 0)).unwrap())));
            }
        });
    }

    #[test]
    fn a_callback_may_run_tasks_serially_and_backwards() {
        unsafe extern "C" fn backwards(_: *mut c_void, count: i64, task: tenon_task, context: *mut c_void) {
            // SAFETY: the callback's contract.
            (0..count).rev().for_each(|index| unsafe { task.unwrap()(context, index) });
        }
        assert!(squares(Threads::new(5, Some(backwards), 0)).unwrap());
    }

    #[test]
    fn a_callback_that_runs_nothing_is_reported() {
        unsafe extern "C" fn idle(_: *mut c_void, _: i64, _: tenon_task, _: *mut c_void) {}
        assert_eq!(squares(Threads::new(5, Some(idle), 0)).unwrap_err().status(), TENON_ERROR_INVALID_ARGUMENT);
    }

    #[test]
    fn a_panic_in_a_task_is_reported_and_the_pool_survives() {
        let threads = Threads::new(3, None, 0);
        assert_eq!(threads.for_each(0..100, |i| assert_ne!(i, 57)).unwrap_err().status(), TENON_ERROR_INTERNAL);
        assert!(squares(threads).unwrap());
    }

    #[test]
    fn a_forked_child_gets_threads_of_its_own() {
        let threads = Threads::new(2, None, 0);
        assert!(squares(threads).unwrap());
        // SAFETY: the child runs only the pool and then leaves through `_exit`.
        let status = unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(60);
                let both = std::sync::Barrier::new(2);
                libc::_exit(threads.for_each(0..2, |_| _ = both.wait()).is_err().into());
            }
            let mut status = -1;
            libc::waitpid(child, &mut status, 0);
            status
        };
        assert_eq!(status, 0);
    }
}
