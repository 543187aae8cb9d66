//! Runs the self-test of each of Tenon's libraries that this process has or can find.

use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use tenon_core::abi::{tenon_device, tenon_error, tenon_exec, tenon_status};
use tenon_core::ffi::{Growable, outcome};
use tenon_core::{Device, Error};
use tenon_cuda::loader::Library;

use crate::report::{Report, SelfTest};

type Export = unsafe extern "C" fn(*const tenon_exec, tenon_device, *mut tenon_error) -> tenon_status;

/// That of the library or the program which this code is in.
fn own_folder() -> Option<PathBuf> {
    // SAFETY: `info` is a local, whose file name is a C string after a success.
    let file = unsafe {
        let mut info = std::mem::zeroed();
        (libc::dladdr(own_folder as *const _, &mut info) != 0)
            .then(|| Path::new(OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes())))?
    };
    let file = if file.file_name()?.as_bytes().starts_with(b"libtenon_doctor") {
        file.into()
    } else {
        std::env::current_exe().ok()?
    };
    file.parent().map(PathBuf::from)
}

fn find(library: &str) -> Result<Export, String> {
    let file = format!("libtenon_{library}.so.{}", env!("TENON_SO_VERSION"));
    let c_string = |path: &Path| CString::new(path.as_os_str().as_bytes()).unwrap_or_default();
    let (folder, multiarch) =
        (own_folder().unwrap_or_default(), format!("../lib/{}-linux-gnu", std::env::consts::ARCH));
    let near = [".", "../lib", "../lib64", &multiarch]
        .into_iter()
        .map(|step| folder.join(step).join(&file))
        .find(|path| path.exists());
    let opened = Library::already_mapped(&c_string(file.as_ref()))
        .or_else(|_| Library::open(&c_string(&near.unwrap_or(file.into()))))?;
    // SAFETY: that is the export's signature.
    unsafe { opened.function(&format!("tenon_{library}_self_test\0")) }
}

pub fn run(report: &mut Report) {
    let gpus =
        (0..).zip(&report.gpus).filter(|(_, gpu)| gpu.kernels.is_some()).map(|(ordinal, _)| Device::Cuda(ordinal));
    let devices: Vec<_> = [Device::Cpu].into_iter().chain(gpus).collect();
    for library in ["deform", "sparse", "distance", "network", "features"] {
        // A program may ship only the libraries that it uses.
        let Ok(export) =
            find(library).map_err(|reason| report.notes.push(format!("{library} is not tested: {reason}")))
        else {
            continue;
        };
        for device in &devices {
            // SAFETY: the pointers are to locals.
            let result = outcome(|error| unsafe { export(&tenon_exec::new(), device.to_abi(), error) });
            report.self_tests.push(SelfTest { library, device: device.to_string(), passed: result.is_ok() });
            if let Err(cause) = result {
                // The message already says that an internal fault is one.
                let message = if let Error::Internal(message) = cause { message } else { cause.to_string() };
                report.problems.push(("self-test", format!("{library} fails on {device}: {message}")));
            }
        }
    }
    if report.self_tests.is_empty() {
        report
            .problems
            .push(("self-test", "none of Tenon's libraries can be loaded; put their folder on LD_LIBRARY_PATH".into()));
    }
}
