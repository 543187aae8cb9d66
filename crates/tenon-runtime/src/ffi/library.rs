use std::ffi::c_char;

/// The library's version, such as "0.1.0". The string is static.
pub extern "C" fn tenon_runtime_version() -> *const c_char {
    tenon_core::version!()
}

/// How many GPUs the process can use: 0 without a working driver, or in a build without nvcc.
pub extern "C" fn tenon_runtime_device_count() -> i32 {
    tenon_core::ffi::catch(tenon_cuda::count).unwrap_or(0)
}
