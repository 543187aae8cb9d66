//! Tenon's own threads. Unlike rayon's pool, this one works in a forked child, which starts a new one.
//!
//! A caller posts a job, works on it too, withdraws it, and waits for the helpers that joined. It never
//! depends on a helper turning up, so a busy pool or a failure to start threads only costs time.

use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::Thread;
use std::time::{Duration, Instant};

/// Parallel loops come in bursts, and waking a sleeping thread takes about this long.
const SPIN: Duration = Duration::from_micros(50);

struct Job {
    work: &'static (dyn Fn() + Sync),
    helpers_inside: AtomicUsize,
    owner: Thread,
}

#[derive(Default)]
struct State {
    /// One entry for each helper that a job can still use.
    seats: Vec<Arc<Job>>,
    threads: usize,
}

#[derive(Default)]
struct Pool {
    process: u32,
    state: Mutex<State>,
    /// Counts posted jobs, for helpers to spin on.
    posts: AtomicUsize,
    wake: Condvar,
}

/// Runs `work`, which must not panic, on this thread and on up to `helpers` others.
pub fn run(helpers: usize, work: &(dyn Fn() + Sync)) {
    let pool = Pool::of_this_process();
    // SAFETY: helpers take a seat only under the lock, and this function returns only after it has removed
    // the free seats and seen every seated helper leave.
    let borrowed = unsafe { std::mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(work) };
    let job = Arc::new(Job { work: borrowed, helpers_inside: AtomicUsize::new(0), owner: std::thread::current() });
    {
        let mut state = pool.lock();
        while state.threads < helpers && pool.start_helper() {
            state.threads += 1;
        }
        state.seats.extend(std::iter::repeat_n(job.clone(), helpers));
        pool.posts.fetch_add(1, Ordering::Relaxed);
    }
    (0..helpers).for_each(|_| pool.wake.notify_one());
    work();
    pool.lock().seats.retain(|seat| !Arc::ptr_eq(seat, &job));
    let finished = || job.helpers_inside.load(Ordering::Acquire) == 0;
    spin_until(finished);
    while !finished() {
        std::thread::park();
    }
}

fn spin_until(done: impl Fn() -> bool) {
    let start = Instant::now();
    while !done() && start.elapsed() < SPIN {
        std::hint::spin_loop();
    }
}

impl Pool {
    /// Pools are leaked: a parent's may be locked for good in the child, and helpers outlive every call.
    fn of_this_process() -> &'static Self {
        static CURRENT: AtomicPtr<Pool> = AtomicPtr::new(std::ptr::null_mut());
        let process = std::process::id();
        loop {
            let seen = CURRENT.load(Ordering::Acquire);
            // SAFETY: only leaked boxes are stored.
            if let Some(pool) = unsafe { seen.as_ref() }.filter(|pool| pool.process == process) {
                return pool;
            }
            let fresh = Box::leak(Box::new(Self { process, ..Self::default() }));
            let _ = CURRENT.compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire);
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn start_helper(&'static self) -> bool {
        let helper = std::thread::Builder::new().name("tenon".into());
        helper
            .spawn(|| {
                leave_signals_to_the_host();
                loop {
                    let job = self.take_seat();
                    (job.work)();
                    job.helpers_inside.fetch_sub(1, Ordering::Release);
                    job.owner.unpark();
                }
            })
            .is_ok()
    }

    fn take_seat(&self) -> Arc<Job> {
        let mut state = self.lock();
        loop {
            if let Some(job) = state.seats.pop() {
                job.helpers_inside.fetch_add(1, Ordering::Relaxed);
                return job;
            }
            let seen = self.posts.load(Ordering::Relaxed);
            let posted = || self.posts.load(Ordering::Relaxed) != seen;
            drop(state);
            spin_until(posted);
            state = self.wake.wait_while(self.lock(), |_| !posted()).unwrap_or_else(PoisonError::into_inner);
        }
    }
}

/// Keeps process-wide signals such as SIGINT off a helper. Faults stay deliverable for the host's crash handler.
fn leave_signals_to_the_host() {
    // SAFETY: the set is a local that `sigfillset` initialises, and only this thread's mask changes.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigfillset(&mut signals);
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGPROF] {
            libc::sigdelset(&mut signals, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
    }
}
