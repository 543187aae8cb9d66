use tenon_core::abi::*;
use tenon_core::cpu::Cells;
use tenon_core::ffi::guard;
use tenon_core::memory::Operands;
use tenon_core::{Device, Exec, Result, Tensor};
use tenon_cuda::Gpu;

use crate::params::Fault;
use crate::report::{Report, Words};

/// A report is a contiguous int64 tensor of this size, in which calls record faults that only show in the
/// data: a duplicated or out-of-range coordinate, or too small a capacity. The first fault wins. After one, every
/// access stays in bounds but the outputs are unspecified. All zeros means no fault; the layout is private.
pub const TENON_SPARSE_REPORT_SIZE: usize = 16;

/// Zeroes a report, in stream order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenon_sparse_report_clear(
    exec: *const tenon_exec,
    report: *const tenon_tensor,
    error: *mut tenon_error,
) -> tenon_status {
    let on_cpu = |cells: Cells<i64>| cells.write(0, 1, &Words::default(), |word| word);
    let on_gpu = |gpu: &Gpu, report: &Tensor| crate::cuda::fill(gpu, report.address(), size_of::<Words>(), 0);
    // SAFETY: the C caller's promise.
    unsafe { guard("sparse_report_clear", error, || with_report(exec, report, on_cpu, on_gpu)) }
}

/// Waits for the stream, and returns the report's fault as a status and a message. It does not clear the report.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenon_sparse_report_check(
    exec: *const tenon_exec,
    report: *const tenon_tensor,
    error: *mut tenon_error,
) -> tenon_status {
    let (on_cpu, mut words) = (|cells: Cells<i64>| std::array::from_fn(|i| cells.get(i as isize)), Words::default());
    // SAFETY: the C caller's promise.
    unsafe {
        let status = guard("sparse_report_check", error, || {
            with_report(exec, report, on_cpu, Gpu::download).map(|read| words = read)
        });
        if status != TENON_OK || words[0] == 0 {
            return status;
        }
        let (call, fault) = bytemuck::cast::<Words, Fault>(words).explain();
        guard(call, error, || Err(fault))
    }
}

unsafe fn with_report<T>(
    exec: *const tenon_exec,
    report: *const tenon_tensor,
    on_cpu: impl FnOnce(Cells<i64>) -> T,
    on_gpu: impl FnOnce(&Gpu, &Tensor) -> Result<T>,
) -> Result<T> {
    // SAFETY: the C caller's promise.
    let (exec, report) = unsafe { (Exec::read(exec)?, Tensor::read("report", report)?) };
    Report::check_tensor(&report)?;
    Operands::default().writing([&report]).admit(&exec, 0)?;
    match report.device {
        Device::Cpu => Ok(on_cpu(Cells::new(&report))),
        Device::Cuda(ordinal) => Gpu::with(ordinal, &exec, |gpu| {
            gpu.expect_reachable([&report].into_iter(), None)?;
            on_gpu(gpu, &report)
        }),
    }
}
