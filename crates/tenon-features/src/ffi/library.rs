use std::ffi::c_char;

use tenon_core::abi::{tenon_device, tenon_error, tenon_exec, tenon_status};
use tenon_runtime::export::prepare;
use tenon_runtime::self_test::self_test;

/// The library's version, such as "0.1.0". The string is static.
pub extern "C" fn tenon_features_version() -> *const c_char {
    tenon_core::version!()
}

/// The version, the CUDA release and the GPU architectures of this build. The string is static.
pub extern "C" fn tenon_features_build_info() -> *const c_char {
    tenon_core::build_info!()
}

/// Loads the models' own kernels on `device` now rather than at their first use. Optional; it may wait for the GPU.
pub unsafe extern "C" fn tenon_features_prepare(
    exec: *const tenon_exec,
    device: tenon_device,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        prepare(exec, device, error, |gpu| {
            [crate::kernels::ALL, tenon_dense::cuda::kernels::ALL]
                .into_iter()
                .try_for_each(|modules| gpu.load(modules))?;
            tenon_cuda::sort::load(gpu)
        })
    }
}

/// Checks a tiny LightGlue on `device` against known answers. Unlike other calls, it allocates and waits.
pub unsafe extern "C" fn tenon_features_self_test(
    exec: *const tenon_exec,
    device: tenon_device,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { self_test(exec, device, error, crate::self_test::run) }
}
