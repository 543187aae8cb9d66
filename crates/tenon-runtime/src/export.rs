//! The bodies that the libraries' exports share.

use tenon_core::abi::{tenon_device, tenon_error, tenon_exec, tenon_status};
use tenon_core::ffi::{Growable, guard, read_struct, write_result};
use tenon_core::{Device, Exec, Result};
use tenon_cuda::Gpu;

use crate::plan::{Operator, Plan, run};

/// The body of a `_workspace` export.
///
/// # Safety
/// The pointers are a C caller's.
pub unsafe fn query<P: Operator>(
    exec: *const tenon_exec,
    args: *const P::Args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the caller's promise.
    unsafe {
        guard(P::NAME, error, || {
            let (exec, problem) = (Exec::read(exec)?.for_query(), P::check(args)?);
            write_result("bytes", bytes, Plan::new(problem, &exec)?.workspace().bytes())
        })
    }
}

/// The body of a compute export.
///
/// # Safety
/// The pointers are a C caller's.
pub unsafe fn execute<P: Operator>(
    exec: *const tenon_exec,
    args: *const P::Args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the caller's promise.
    unsafe { guard(P::NAME, error, || Exec::read(exec).and_then(|exec| run(P::check(args)?, &exec))) }
}

/// The body of a `_prepare` export.
///
/// # Safety
/// The pointers are a C caller's.
pub unsafe fn prepare(
    exec: *const tenon_exec,
    device: tenon_device,
    error: *mut tenon_error,
    load: fn(&Gpu) -> Result<()>,
) -> tenon_status {
    // SAFETY: the caller's promise.
    unsafe {
        guard("prepare", error, || match (Exec::read(exec)?, Device::from_abi("device", device)?) {
            (_, Device::Cpu) => Ok(()),
            (exec, Device::Cuda(ordinal)) => Gpu::with(ordinal, &exec, load),
        })
    }
}

/// The body of an export that works on handles. It is made of several calls, so it allocates its own workspaces.
///
/// # Safety
/// The pointers are a C caller's.
pub unsafe fn with_handles<Args: Growable>(
    name: &str,
    exec: *const tenon_exec,
    args: *const Args,
    error: *mut tenon_error,
    body: impl FnOnce(&Exec, Args) -> Result<()>,
) -> tenon_status {
    // SAFETY: the caller's promise.
    unsafe { guard(name, error, || body(&Exec::read(exec)?.without_workspace(), read_struct("args", args)?)) }
}
