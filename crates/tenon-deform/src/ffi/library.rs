use std::ffi::c_char;

use tenon_core::abi::{tenon_device, tenon_error, tenon_exec, tenon_status};
use tenon_runtime::export::prepare;
use tenon_runtime::self_test::self_test;

/// The library's version, such as "0.1.0". The string is static.
pub extern "C" fn tenon_deform_version() -> *const c_char {
    tenon_core::version!()
}

/// The version, the CUDA release and the GPU architectures of this build. The string is static.
pub extern "C" fn tenon_deform_build_info() -> *const c_char {
    tenon_core::build_info!()
}

/// Does now what first calls on `device` would do: loads every kernel, and makes this thread's cuBLAS handle
/// if the process has cuBLAS and `exec`'s flags allow it. Optional; it may wait for the GPU.
pub unsafe extern "C" fn tenon_deform_prepare(
    exec: *const tenon_exec,
    device: tenon_device,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        prepare(exec, device, error, |gpu| {
            gpu.load(crate::cuda::kernels::ALL)?;
            tenon_cuda::sort::load(gpu)?;
            gpu.prepare_products()
        })
    }
}

/// Checks this library's operators on `device` against known answers. Unlike other calls, it allocates and waits.
pub unsafe extern "C" fn tenon_deform_self_test(
    exec: *const tenon_exec,
    device: tenon_device,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { self_test(exec, device, error, crate::self_test::run) }
}
