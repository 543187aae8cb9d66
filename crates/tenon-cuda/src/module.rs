//! An embedded kernel image, loaded when one of its kernels is first needed.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::{PoisonError, RwLock};

use cudarc::driver::sys::{CUfunction, CUfunction_attribute::*, CUlibrary};
use once_cell::sync::OnceCell;
use tenon_core::{Error, Result};

use crate::Gpu;
use crate::driver::call;

/// A fat binary, aligned as the driver reads it.
#[repr(C, align(16))]
pub struct Image<Bytes: ?Sized>(pub Bytes);

pub struct Module {
    image: &'static Image<[u8]>,
    /// Sorted.
    kernels: &'static [&'static str],
    /// A `CUlibrary`, which serves every context.
    library: OnceCell<usize>,
    /// The `CUfunction` of each context and kernel. The driver never reuses a context's id.
    functions: RwLock<BTreeMap<(u64, usize), usize>>,
}

impl Module {
    pub const fn new(image: &'static Image<[u8]>, kernels: &'static [&'static str]) -> Self {
        Self { image, kernels, library: OnceCell::new(), functions: RwLock::new(BTreeMap::new()) }
    }

    pub(crate) fn load_all(&self, gpu: &Gpu) -> Result<()> {
        self.kernels.iter().try_for_each(|name| self.function(gpu, name).map(drop))
    }

    pub(crate) fn function(&self, gpu: &Gpu, name: &str) -> Result<CUfunction> {
        let index =
            self.kernels.binary_search(&name).map_err(|_| Error::Internal(format!("there is no kernel {name}")))?;
        let key = (gpu.context_id, index);
        if let Some(&function) = self.functions.read().unwrap_or_else(PoisonError::into_inner).get(&key) {
            return Ok(function as CUfunction);
        }
        let function = gpu.driver.outside_capture_rules(|| self.load(gpu, name))?;
        self.functions.write().unwrap_or_else(PoisonError::into_inner).insert(key, function as usize);
        Ok(function)
    }

    fn load(&self, gpu: &Gpu, name: &str) -> Result<CUfunction> {
        let driver = gpu.driver;
        let library = self.library.get_or_try_init(|| {
            let (mut library, image, none) = (null_mut(), self.image.0.as_ptr().cast(), null_mut());
            // SAFETY: the image is static, and there are no options.
            unsafe { call!(driver, cuLibraryLoadData(&mut library, image, none, none, 0, none, none, 0)) }
                .map(|()| library as usize)
        })?;
        let name = CString::new(name).map_err(|error| Error::Internal(error.to_string()))?;
        let (mut kernel, mut function, mut static_shared) = (null_mut(), null_mut(), 0);
        // SAFETY: the pointers are to locals, each handle comes from the call before, and `gpu`'s context is current.
        unsafe {
            call!(driver, cuLibraryGetKernel(&mut kernel, *library as CUlibrary, name.as_ptr()))?;
            call!(driver, cuKernelGetFunction(&mut function, kernel))?;
            call!(driver, cuFuncGetAttribute(&mut static_shared, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))?;
            let dynamic_shared = gpu.limits().shared_bytes as i32 - static_shared;
            call!(
                driver,
                cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic_shared)
            )?;
        }
        Ok(function)
    }
}
