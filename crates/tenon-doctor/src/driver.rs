//! The driver and the GPUs. They are asked directly, so that a Tenon that cannot use them still describes them.

use std::ffi::{CStr, c_int};

use tenon_cuda::loader::Library;
use tenon_cuda::{explain, function_table};

use crate::report::{Gpu, Report};

function_table!(Driver {
    cuDriverGetVersion(*mut c_int);
    cuInit(c_int);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetName(*mut u8, c_int, c_int);
    cuDeviceGetAttribute(*mut c_int, c_int, c_int);
});

const NO_DEVICE: i32 = 100;
const STUB: i32 = 34;
const CAPABILITY: [c_int; 2] = [75, 76];

pub fn examine(report: &mut Report) {
    let Ok(library) = Library::open(c"libcuda.so.1") else {
        return report.notes.push("there is no NVIDIA driver, so Tenon runs on the CPU".into());
    };
    match Driver::bind(&library).map(|driver| describe(&driver, report)) {
        Ok(Ok(())) => {}
        Ok(Err((_, NO_DEVICE))) => report.notes.push(
            "no GPU is visible; if there is one, check CUDA_VISIBLE_DEVICES and the container's GPU access".into(),
        ),
        Ok(Err((function, code))) => report.problems.push((
            if code == STUB { "stub" } else { "driver" },
            explain(function, code, "as the doctor asked").to_string(),
        )),
        Err(symbol) => {
            report.problems.push(("driver", format!("libcuda.so.1 lacks {symbol}; reinstall the NVIDIA driver")))
        }
    }
}

fn describe(driver: &Driver, report: &mut Report) -> Result<(), (&'static str, i32)> {
    macro_rules! ask {
        ($name:ident($($argument:expr),*)) => {
            // SAFETY: every pointer is to a local of the size that the function writes.
            match unsafe { (driver.$name)($($argument),*) } {
                0 => {}
                code => return Err((stringify!($name), code)),
            }
        };
    }
    let (mut version, mut count, (cuda, targets)) = (0, 0, tenon_cuda::build());
    ask!(cuDriverGetVersion(&mut version));
    report.driver = Some(version);
    ask!(cuInit(0));
    ask!(cuDeviceGetCount(&mut count));
    for ordinal in 0..count {
        let (mut device, mut name, mut capability) = (0, [0; 256], [0; 2]);
        ask!(cuDeviceGet(&mut device, ordinal));
        ask!(cuDeviceGetName(name.as_mut_ptr(), 255, device));
        ask!(cuDeviceGetAttribute(&mut capability[0], CAPABILITY[0], device));
        ask!(cuDeviceGetAttribute(&mut capability[1], CAPABILITY[1], device));
        let (name, image) = (
            CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            tenon_cuda::best_image(ordinal),
        );
        report.gpus.push(Gpu {
            name,
            capability: 10 * capability[0] + capability[1],
            kernels: image.as_ref().ok().copied(),
        });
        match image {
            Ok(_) => {}
            Err(cause) if targets.is_empty() => report.notes.push(cause.to_string()),
            Err(cause) => report.problems.push((
                if version < 1000 * cuda {
                    "old-driver"
                } else if cause.driver_code() == 0 {
                    "no-kernels"
                } else {
                    "driver"
                },
                cause.to_string(),
            )),
        }
        report.notes.dedup();
        report.problems.dedup();
    }
    Ok(())
}
