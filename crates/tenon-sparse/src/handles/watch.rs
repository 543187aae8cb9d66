//! The report of one call, and the counts that come back with it in a single wait.

use tenon_core::abi::{tenon_error, tenon_exec, tenon_status, tenon_tensor};
use tenon_core::ffi::{Growable, guard, read_struct};
use tenon_core::{DType, Device, Error, Exec, Problem, Result, require};
use tenon_runtime::{Array, Queue};

use super::Frame;
use super::frame::Room;
use super::tally::Tally;

pub struct Watch {
    pub report: Array,
    /// int32, for the call to write.
    pub counts: Array,
    /// Both of them, if the call is to be waited for.
    awaited: Option<Tally>,
}

impl Watch {
    pub fn new(frame: &Frame, queue: &Queue, counts: usize) -> Result<Self> {
        if let Some(report) = frame.report() {
            return Ok(Self { report: report.clone(), counts: queue.empty(DType::I32, &[counts])?, awaited: None });
        }
        let tally = Tally::cleared(queue, counts)?;
        let watch = Self::in_tally(&tally, counts);
        Ok(Self { awaited: Some(tally), ..watch })
    }

    /// For a call that makes one list.
    pub fn for_list(frame: &Frame, queue: &Queue, room: &Room) -> Result<Self> {
        match frame.report().cloned().zip(frame.count_of(room)) {
            Some((report, counts)) => Ok(Self { report, counts, awaited: None }),
            None => Self::new(frame, queue, 1),
        }
    }

    /// For a call on sites that are known to be sound, which saves a wait and the launch that clears a report.
    pub fn unless(sound: bool, frame: &Frame, queue: &Queue, counts: usize) -> Result<Self> {
        if sound && frame.report().is_none() {
            Ok(Self::in_tally(&Tally::new(queue, counts)?, counts))
        } else {
            Self::new(frame, queue, counts)
        }
    }

    fn in_tally(tally: &Tally, counts: usize) -> Self {
        Self { report: tally.report.clone(), counts: tally.counts(0..counts), awaited: None }
    }

    /// If the call is to be waited for, returns its fault or else its counts.
    pub fn finish(&self, queue: &Queue) -> Result<Option<Vec<usize>>> {
        self.awaited.as_ref().map(|tally| Ok(tally.fetch(queue)?.of(&self.counts).collect())).transpose()
    }
}

/// The body of an export whose arguments have a report. It makes one for a GPU call that comes without.
///
/// # Safety
/// The pointers are a C caller's.
pub unsafe fn reporting<P: Problem<Args: Growable>>(
    exec: *const tenon_exec,
    args: *const P::Args,
    error: *mut tenon_error,
    report: fn(&mut P::Args) -> &mut *const tenon_tensor,
    run: impl FnOnce(P, &Exec) -> Result<()>,
) -> tenon_status {
    // SAFETY: the caller's promise.
    unsafe { reporting_or(exec, args, error, report, run, |_, _, fault| Err(fault)) }
}

/// The same, and a call that came without a report may `recover` from its fault.
///
/// # Safety
/// The pointers are a C caller's.
pub unsafe fn reporting_or<P: Problem<Args: Growable>>(
    exec: *const tenon_exec,
    args: *const P::Args,
    error: *mut tenon_error,
    report: fn(&mut P::Args) -> &mut *const tenon_tensor,
    run: impl FnOnce(P, &Exec) -> Result<()>,
    recover: fn(P, &Exec, Error) -> Result<()>,
) -> tenon_status {
    // SAFETY: the caller's promise, and the watch outlives the call.
    unsafe {
        guard(P::NAME, error, || {
            let (exec, mut args) = (Exec::read(exec)?, read_struct("args", args)?);
            let problem = P::check(&args)?;
            if !report(&mut args).is_null() {
                return run(problem, &exec);
            }
            if problem.device() == Device::Cpu {
                return run(problem, &exec).or_else(|fault| recover(P::check(&args)?, &exec, fault));
            }
            require!(exec.can_allocate(), "report is null; a GPU call needs one to record faults in, or an allocator");
            let queue = Queue::new(&exec, problem.device())?;
            let watch = Watch::new(&Frame::default(), &queue, 0)?;
            *report(&mut args) = watch.report.raw();
            run(P::check(&args)?, &exec)?;
            watch.finish(&queue).map(drop).or_else(|fault| recover(problem, &exec, fault))
        })
    }
}
