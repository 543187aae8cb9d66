//! The `tenon-doctor` program.

use std::ffi::CString;
use std::io::Write;
use std::os::unix::ffi::OsStringExt;
use std::process::ExitCode;

use tenon_cuda::loader::Library;

const USAGE: &str = "usage: tenon-doctor [--json] [--no-self-test] [LIBRARY...]
Loads each LIBRARY, such as libtorch_cuda.so, and then reports on CUDA in this process.
The exit code is 1 if it finds a problem, and 2 if it cannot run.
";

fn run() -> Result<(String, bool), String> {
    let (mut json, mut self_test) = (false, true);
    for argument in std::env::args_os().skip(1) {
        match argument.to_str() {
            Some("--json") => json = true,
            Some("--no-self-test") => self_test = false,
            Some("--help" | "-h") => return Ok((USAGE.into(), false)),
            Some(option) if option.starts_with('-') => return Err(format!("unknown option {option}\n{USAGE}")),
            _ => _ = Library::open(&CString::new(argument.into_vec()).unwrap_or_default())?,
        }
    }
    let report = tenon_doctor::examine(self_test);
    Ok((if json { report.json() } else { report.text() }, !report.problems.is_empty()))
}

fn main() -> ExitCode {
    let printed = |(text, failed): (String, bool)| {
        std::io::stdout().write_all(text.as_bytes()).map(|()| failed).map_err(|cause| cause.to_string())
    };
    match run().and_then(printed) {
        Ok(failed) => u8::from(failed).into(),
        Err(message) => {
            eprintln!("error: {message}");
            2.into()
        }
    }
}
