use std::ffi::c_char;

/// The library's version, such as "0.1.0". The string is static.
pub extern "C" fn tenon_features_version() -> *const c_char {
    tenon_core::version!()
}
