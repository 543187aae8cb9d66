//! The exports of `<tenon/doctor.h>`. Their documentation becomes the header's; pointer rules are in docs/c-abi.md.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::OnceLock;

use tenon_core::abi::{tenon_error, tenon_status};
use tenon_core::ffi::{guard, read_struct, write_result};
use tenon_core::{Error, growable, require, supported};

/// The report is JSON rather than text.
pub const TENON_DOCTOR_JSON: u64 = 1;
/// Leaves out the self-tests, which make a context on every GPU, allocate and wait.
pub const TENON_DOCTOR_NO_SELF_TEST: u64 = 2;

/// For `tenon_doctor_report`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_doctor_args {
    /// `sizeof(tenon_doctor_args)`.
    pub struct_size: usize,
    /// Called once, with the whole report as a C string that lasts until it returns.
    pub receive: Option<unsafe extern "C" fn(context: *mut c_void, report: *const c_char)>,
    pub context: *mut c_void,
    /// `TENON_DOCTOR_*` bits.
    pub flags: u64,
}

growable!(tenon_doctor_args => 32);

/// Describes the driver, the GPUs and the CUDA libraries of this process, and counts the problems with them. A machine
/// without a GPU has none. The status says only whether the report could be made.
pub unsafe extern "C" fn tenon_doctor_report(
    args: *const tenon_doctor_args,
    problems: *mut i32,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        guard("doctor", error, || {
            let tenon_doctor_args { receive, context, flags, .. } = read_struct("args", args)?;
            let receive = receive.ok_or(Error::Invalid("args.receive is null".into()))?;
            require!(!problems.is_null(), "problems is null");
            supported!(
                flags & !(TENON_DOCTOR_JSON | TENON_DOCTOR_NO_SELF_TEST) == 0,
                "args.flags is {flags:#x}, which has unknown bits"
            );
            let report = crate::examine(flags & TENON_DOCTOR_NO_SELF_TEST == 0);
            let text = if flags & TENON_DOCTOR_JSON != 0 { report.json() } else { report.text() };
            receive(context, CString::new(text).unwrap_or_default().as_ptr());
            write_result("problems", problems, report.problems.len() as i32)
        })
    }
}

/// The library's version, such as "0.1.0". The string is static.
pub extern "C" fn tenon_doctor_version() -> *const c_char {
    tenon_core::version!()
}

/// The version, the CUDA release and the GPU architectures of this build. The string is static.
pub extern "C" fn tenon_doctor_build_info() -> *const c_char {
    build_info().as_ptr()
}

pub(crate) fn build_info() -> &'static CStr {
    static TEXT: OnceLock<CString> = OnceLock::new();
    let (cuda, targets) = tenon_cuda::build();
    let kernels = if targets.is_empty() { "CPU only".into() } else { format!("CUDA {cuda}: {targets}") };
    TEXT.get_or_init(|| {
        CString::new(format!("tenon-doctor {} ({kernels})", env!("CARGO_PKG_VERSION"))).unwrap_or_default()
    })
}
