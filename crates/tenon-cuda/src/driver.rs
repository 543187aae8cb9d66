//! The CUDA driver, opened at first use, and what its codes mean to a user.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUfunction, CUfunction_attribute, CUgraph, CUgraphExec,
    CUkernel, CUlaunchConfig, CUlibrary, CUpointer_attribute, CUresult, CUstream,
};
use once_cell::sync::OnceCell;
use tenon_core::{Error, Result};

use crate::function_table;
use crate::kernels::BUILD;
use crate::loader::Library;

function_table!(Probe {
    cuDriverGetVersion(*mut c_int);
});

function_table!(Driver {
    cuDriverGetVersion(*mut c_int);
    cuInit(c_uint);
    cuGetErrorString(c_int, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetName(*mut u8, c_int, CUdevice);
    cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxGetState(CUdevice, *mut c_uint, *mut c_int);
    cuCtxGetCurrent(*mut CUcontext);
    cuCtxGetDevice(*mut CUdevice);
    cuCtxGetId(CUcontext, *mut u64);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuStreamGetCtx(CUstream, *mut CUcontext);
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamDestroy_v2(CUstream);
    cuStreamGetId(CUstream, *mut u64);
    cuStreamSynchronize(CUstream);
    cuStreamBeginCapture_v2(CUstream, c_int);
    cuStreamEndCapture(CUstream, *mut CUgraph);
    cuStreamGetCaptureInfo_v2(CUstream, *mut c_int, *mut u64, *mut c_void, *mut *const usize, *mut usize);
    cuStreamUpdateCaptureDependencies(CUstream, *const usize, usize, c_uint);
    cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
    cuGraphLaunch(CUgraphExec, CUstream);
    cuGraphDestroy(CUgraph);
    cuGraphExecDestroy(CUgraphExec);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemcpyAsync(CUdeviceptr, CUdeviceptr, usize, CUstream);
    cuStreamIsCapturing(CUstream, *mut c_int);
    cuThreadExchangeStreamCaptureMode(*mut c_int);
    cuPointerGetAttributes(c_uint, *const CUpointer_attribute, *const *mut c_void, CUdeviceptr);
    cuLibraryLoadData(*mut CUlibrary, *const c_void, *mut c_void, *mut c_void, c_uint, *mut c_void, *mut c_void, c_uint);
    cuLibraryUnload(CUlibrary);
    cuLibraryGetKernel(*mut CUkernel, CUlibrary, *const c_char);
    cuKernelGetFunction(*mut CUfunction, CUkernel);
    cuFuncGetAttribute(*mut c_int, CUfunction_attribute, CUfunction);
    cuFuncSetAttribute(CUfunction, CUfunction_attribute, c_int);
    cuLaunchKernelEx(*const CUlaunchConfig, CUfunction, *const *const c_void, *mut c_void);
});

/// Calls a driver function and turns its code into a [`Result`].
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $driver.check(stringify!($name), ($driver.$name)($($argument),*))
    };
}
pub(crate) use call;

impl Driver {
    /// A failure is not remembered, so a later call tries again.
    pub fn get() -> Result<&'static Self> {
        static DRIVER: OnceCell<Driver> = OnceCell::new();
        DRIVER.get_or_try_init(Self::open)
    }

    fn open() -> Result<Self> {
        let unavailable = |message| Error::CudaUnavailable { message, driver_code: 0 };
        if BUILD.targets.is_empty() {
            return Err(unavailable(
                "this Tenon was built without nvcc and runs on the CPU only; rebuild it with TENON_NVCC set".into(),
            ));
        }
        let library = Library::open(c"libcuda.so.1").map_err(|reason| {
            unavailable(format!("no NVIDIA driver ({reason}); install one, or pass tensors that are on the CPU"))
        })?;
        let broken = |symbol| unavailable(format!("libcuda.so.1 lacks {symbol}; reinstall the NVIDIA driver"));
        let mut version = 0;
        // SAFETY: the pointer is to a local.
        let code = unsafe { (Probe::bind(&library).map_err(broken)?.cuDriverGetVersion)(&mut version) };
        if code != 0 {
            return Err(explain("cuDriverGetVersion", code, "the driver does not answer"));
        }
        if version < 1000 * BUILD.cuda_major {
            return Err(unavailable(format!(
                "the NVIDIA driver is too old: it supports CUDA {}.{} and this Tenon was built with CUDA {}; \
                 update the driver, or rebuild Tenon with an older nvcc (12 at least)",
                version / 1000,
                version % 1000 / 10,
                BUILD.cuda_major
            )));
        }
        let driver = Self::bind(&library).map_err(broken)?;
        // SAFETY: takes no pointers.
        unsafe { call!(driver, cuInit(0)) }?;
        Ok(driver)
    }

    pub fn check(&self, function: &str, code: i32) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let mut text = std::ptr::null();
        // SAFETY: the driver leaves `text` null or points it at a static C string.
        let text = unsafe {
            (self.cuGetErrorString)(code, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        Err(explain(function, code, &text.to_string_lossy()))
    }

    /// Runs first-use work that a graph capture on this or another thread would otherwise forbid.
    pub fn outside_capture_rules<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut mode = cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as c_int;
        // SAFETY: the pointer is to a local.
        let mut exchange = || unsafe { call!(self, cuThreadExchangeStreamCaptureMode(&mut mode)) };
        exchange()?;
        let result = tenon_core::ffi::catch(work);
        let restored = exchange();
        result.and_then(|value| restored.map(|()| value))
    }
}

/// What a code that `function` returned means to a user.
pub fn explain(function: &str, driver_code: i32, text: &str) -> Error {
    use CUresult::*;
    let is = |codes: &[CUresult]| codes.iter().any(|&code| code as i32 == driver_code);
    let failure = format!("{function} failed with CUDA error {driver_code}, {text}");
    let unavailable = |advice: &str| Error::CudaUnavailable { message: format!("{advice} ({failure})"), driver_code };
    let faults = [
        CUDA_ERROR_ECC_UNCORRECTABLE,
        CUDA_ERROR_NVLINK_UNCORRECTABLE,
        CUDA_ERROR_ILLEGAL_ADDRESS,
        CUDA_ERROR_LAUNCH_TIMEOUT,
        CUDA_ERROR_ASSERT,
        CUDA_ERROR_HARDWARE_STACK_ERROR,
        CUDA_ERROR_ILLEGAL_INSTRUCTION,
        CUDA_ERROR_MISALIGNED_ADDRESS,
        CUDA_ERROR_INVALID_ADDRESS_SPACE,
        CUDA_ERROR_INVALID_PC,
        CUDA_ERROR_LAUNCH_FAILED,
    ];
    if is(&faults) {
        let message = format!(
            "the CUDA context was ruined by a fault in earlier work, not by this call; restart the process ({failure})"
        );
        Error::ContextRuined { message, driver_code }
    } else if is(&[CUDA_ERROR_OUT_OF_MEMORY]) {
        Error::OutOfMemory {
            message: format!("the GPU is out of memory; free some and retry ({failure})"),
            driver_code,
        }
    } else if is(&[CUDA_ERROR_STUB_LIBRARY]) {
        unavailable("libcuda.so.1 is a toolkit's stub, not the driver; take the stubs folder off the library path")
    } else if is(&[CUDA_ERROR_NO_DEVICE, CUDA_ERROR_DEVICE_UNAVAILABLE]) {
        unavailable("no GPU is available; check CUDA_VISIBLE_DEVICES and the container's GPU access")
    } else if is(&[
        CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,
        CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE,
        CUDA_ERROR_SYSTEM_NOT_READY,
    ]) {
        unavailable(
            "libcuda.so.1 does not match the kernel's NVIDIA driver, or that is not ready; reboot or reinstall it",
        )
    } else if is(&[CUDA_ERROR_NO_BINARY_FOR_GPU, CUDA_ERROR_UNSUPPORTED_PTX_VERSION, CUDA_ERROR_JIT_COMPILER_NOT_FOUND])
    {
        unavailable(&format!(
            "the driver can load none of Tenon's kernels ({}); add this GPU to TENON_CUDA_ARCHS",
            BUILD.targets
        ))
    } else if is(&[CUDA_ERROR_DEINITIALIZED]) {
        unavailable("the CUDA driver has shut down because the process is exiting")
    } else if is(&[CUDA_ERROR_NOT_INITIALIZED]) {
        unavailable("the CUDA driver is not initialised; it cannot be used in a forked child")
    } else if function == "cuInit" {
        unavailable("the CUDA driver does not start; check that nvidia-smi works")
    } else {
        Error::Cuda { message: failure, driver_code }
    }
}
