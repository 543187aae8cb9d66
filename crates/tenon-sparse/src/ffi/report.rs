use tenon_core::abi::*;
use tenon_core::ffi::guard;
use tenon_core::memory::Operands;
use tenon_core::{Exec, Result, Tensor};
use tenon_runtime::Queue;

use crate::report::{self, Report, Words, fault_in};

/// A report is a contiguous int64 tensor of this size, in which calls record faults that only show in the
/// data: a duplicated or out-of-range coordinate, or too small a capacity. The first fault wins. After one, every
/// access stays in bounds but the outputs are unspecified. All zeros means no fault; the layout is private.
pub const TENON_SPARSE_REPORT_SIZE: usize = 16;

/// Zeroes a report, in stream order.
pub unsafe extern "C" fn tenon_sparse_report_clear(
    exec: *const tenon_exec,
    report: *const tenon_tensor,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        guard("sparse_report_clear", error, || {
            admitted(exec, report).and_then(|(exec, report)| report::clear(&exec, &report))
        })
    }
}

/// Waits for the stream, and returns the report's fault as a status and a message. It does not clear the report.
pub unsafe extern "C" fn tenon_sparse_report_check(
    exec: *const tenon_exec,
    report: *const tenon_tensor,
    error: *mut tenon_error,
) -> tenon_status {
    let mut words = Words::default();
    // SAFETY: the C caller's promise.
    unsafe {
        let status = guard("sparse_report_check", error, || {
            let (exec, report) = admitted(exec, report)?;
            Queue::new(&exec, report.device)?.download(&report, &mut words)
        });
        fault_in(words).filter(|_| status == TENON_OK).map_or(status, |(call, fault)| guard(call, error, || Err(fault)))
    }
}

unsafe fn admitted(exec: *const tenon_exec, report: *const tenon_tensor) -> Result<(Exec, Tensor)> {
    // SAFETY: the C caller's promise.
    let (exec, report) = unsafe { (Exec::read(exec)?, Tensor::read("report", report)?) };
    Report::check_tensor(&report)?;
    Operands::default().writing([&report]).admit(&exec, 0).map(|_| (exec, report))
}
