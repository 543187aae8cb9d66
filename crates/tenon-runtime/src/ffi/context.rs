use std::ffi::c_void;
use std::sync::Arc;

use tenon_core::abi::*;
use tenon_core::ffi::{Growable, destroy_handle, guard, new_handle, read_handle, read_struct, write_result};
use tenon_core::{Device, growable, require, supported};

use crate::Context;

/// A device, a stream, and a pool whose memory is reused in that stream's order.
pub struct tenon_runtime_context(pub(super) Arc<Context>);

/// The context runs on `stream` instead of making its own.
pub const TENON_RUNTIME_USE_STREAM: u64 = 1;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_runtime_context_args {
    /// `sizeof(tenon_runtime_context_args)`.
    pub struct_size: usize,
    pub device: tenon_device,
    /// A `cudaStream_t` or `CUstream` that outlives the context and its graphs. Null is the legacy default stream.
    pub stream: *mut c_void,
    /// `TENON_RUNTIME_USE_STREAM`, or 0.
    pub flags: u64,
}

growable!(tenon_runtime_context_args => 32);

/// Makes a context. On a GPU it lives in the stream's CUDA context, else the thread's, else the primary one.
pub unsafe extern "C" fn tenon_runtime_context_create(
    args: *const tenon_runtime_context_args,
    context: *mut *mut tenon_runtime_context,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        guard("runtime_context_create", error, || {
            let args = read_struct("args", args)?;
            supported!(
                args.flags <= TENON_RUNTIME_USE_STREAM,
                "args.flags is {:#x}, which has unknown bits",
                args.flags
            );
            require!(args.flags != 0 || args.stream.is_null(), "args.stream is given without TENON_RUNTIME_USE_STREAM");
            require!(!context.is_null(), "context is null");
            let stream = (args.flags != 0).then_some(args.stream as usize);
            let made = Context::new(Device::from_abi("args.device", args.device)?, stream)?;
            write_result("context", context, new_handle(tenon_runtime_context(made)))
        })
    }
}

/// Its memory and its graphs stay valid until they too are let go. Null is ignored.
pub unsafe extern "C" fn tenon_runtime_context_destroy(context: *mut tenon_runtime_context) {
    // SAFETY: the C caller's promise.
    unsafe { destroy_handle(context) }
}

/// Sets the `stream` and the `allocator` of `exec`, so that calls run in this context for as long as it lives.
pub unsafe extern "C" fn tenon_runtime_context_lend(
    context: *const tenon_runtime_context,
    exec: *mut tenon_exec,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise. Only fields within the caller's struct are written.
    unsafe {
        guard("runtime_context_lend", error, || {
            let lent = read_handle("context", context)?.0.lend_to(Growable::new());
            read_struct("exec", exec)?;
            let size = exec.cast::<usize>().read_unaligned();
            let needed = std::mem::offset_of!(tenon_exec, allocator) + size_of::<usize>();
            require!(size >= needed, "exec.struct_size is {size}, which has no room for an allocator");
            write_result("exec", &raw mut (*exec).stream, lent.stream)?;
            write_result("exec", &raw mut (*exec).allocator, lent.allocator)
        })
    }
}

/// Memory on the context's device. What is allocated during a capture belongs to that graph, whose replays write it.
pub unsafe extern "C" fn tenon_runtime_allocate(
    context: *const tenon_runtime_context,
    bytes: usize,
    memory: *mut tenon_memory,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        guard("runtime_allocate", error, || {
            require!(!memory.is_null(), "memory is null");
            write_result("memory", memory, read_handle("context", context)?.0.allocate(bytes)?.export())
        })
    }
}

/// Frees the memory that is kept for reuse.
pub unsafe extern "C" fn tenon_runtime_trim(
    context: *const tenon_runtime_context,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { guard("runtime_trim", error, || read_handle("context", context).map(|context| context.0.trim())) }
}

/// The call returns when the copy, and all work before it, is done. It cannot be captured.
pub const TENON_RUNTIME_COPY_WAIT: u64 = 1;

/// Copies in the stream's order, between any of the host and the context's device. `flags` is
/// `TENON_RUNTIME_COPY_WAIT` or 0.
pub unsafe extern "C" fn tenon_runtime_copy(
    context: *const tenon_runtime_context,
    target: *mut c_void,
    source: *const c_void,
    bytes: usize,
    flags: u64,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        guard("runtime_copy", error, || {
            supported!(flags <= TENON_RUNTIME_COPY_WAIT, "flags is {flags:#x}, which has unknown bits");
            require!(bytes == 0 || !target.is_null(), "target is null");
            require!(bytes == 0 || !source.is_null(), "source is null");
            read_handle("context", context)?.0.copy(target as usize, source as usize, bytes, flags != 0)
        })
    }
}

/// Waits for the work queued so far.
pub unsafe extern "C" fn tenon_runtime_synchronize(
    context: *const tenon_runtime_context,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { guard("runtime_synchronize", error, || read_handle("context", context)?.0.synchronize()) }
}
