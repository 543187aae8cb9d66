//! An embedded kernel image, loaded when one of its kernels is first needed.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError, RwLock};

use cudarc::driver::sys::{CUfunction, CUfunction_attribute::*, CUlibrary};
use tenon_core::{Error, Result};

use crate::driver::call;
use crate::queue::Queue;

/// A fat binary, aligned as the driver reads it.
#[repr(C, align(16))]
pub struct Image<Bytes: ?Sized>(pub Bytes);

/// A loaded image, which serves every context.
#[derive(Clone, Copy)]
struct Library {
    handle: usize,
    in_use: bool,
}

pub struct Module {
    image: &'static Image<[u8]>,
    /// Sorted.
    kernels: &'static [&'static str],
    library: Mutex<Option<Library>>,
    /// The `CUfunction` of each context and kernel. The driver never reuses a context's id.
    functions: RwLock<BTreeMap<(u64, usize), usize>>,
}

impl Module {
    pub const fn new(image: &'static Image<[u8]>, kernels: &'static [&'static str]) -> Self {
        Self { image, kernels, library: Mutex::new(None), functions: RwLock::new(BTreeMap::new()) }
    }

    pub(crate) fn load_all(&self, queue: &Queue) -> Result<()> {
        (0..self.kernels.len()).try_for_each(|index| self.function(queue, index).map(drop))
    }

    pub(crate) fn index_of(&self, name: &str) -> Option<usize> {
        self.kernels.binary_search(&name).ok()
    }

    pub(crate) fn function(&self, queue: &Queue, index: usize) -> Result<CUfunction> {
        let key = (queue.context_id, index);
        if let Some(&function) = self.functions.read().unwrap_or_else(PoisonError::into_inner).get(&key) {
            return Ok(function as CUfunction);
        }
        let function = queue.driver.outside_capture_rules(|| self.load(queue, self.kernels[index]))?;
        self.functions.write().unwrap_or_else(PoisonError::into_inner).insert(key, function as usize);
        Ok(function)
    }

    fn load(&self, queue: &Queue, name: &str) -> Result<CUfunction> {
        let mut kept = self.library.lock().unwrap_or_else(PoisonError::into_inner);
        let library = kept.map_or_else(|| Library::load(queue, self.image), Ok)?;
        let function = library.function(queue, name);
        *kept = match &function {
            // The driver refuses a kernel for good once it has had no room for it, so the next try loads the image anew.
            Err(Error::OutOfMemory { .. }) => {
                library.unload_if_unused(queue);
                None
            }
            Err(_) => Some(library),
            Ok(_) => Some(Library { in_use: true, ..library }),
        };
        function
    }
}

impl Library {
    fn load(queue: &Queue, image: &'static Image<[u8]>) -> Result<Self> {
        let (mut library, image, none) = (null_mut(), image.0.as_ptr().cast(), null_mut());
        // SAFETY: the image is static, and there are no options.
        unsafe { call!(queue.driver, cuLibraryLoadData(&mut library, image, none, none, 0, none, none, 0)) }?;
        Ok(Self { handle: library as usize, in_use: false })
    }

    fn unload_if_unused(self, queue: &Queue) {
        if !self.in_use {
            // SAFETY: no function of it was handed out. The caller reports the error that led here.
            unsafe { (queue.driver.cuLibraryUnload)(self.handle as CUlibrary) };
        }
    }

    fn function(self, queue: &Queue, name: &str) -> Result<CUfunction> {
        let (driver, name) = (queue.driver, CString::new(name).map_err(|error| Error::Internal(error.to_string()))?);
        let (mut kernel, mut function, mut static_shared) = (null_mut(), null_mut(), 0);
        // SAFETY: the pointers are to locals, each handle comes from the call before, and `queue`'s context is current.
        unsafe {
            call!(driver, cuLibraryGetKernel(&mut kernel, self.handle as CUlibrary, name.as_ptr()))?;
            call!(driver, cuKernelGetFunction(&mut function, kernel))?;
            call!(driver, cuFuncGetAttribute(&mut static_shared, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))?;
            let dynamic_shared = queue.device.shared_bytes as i32 - static_shared;
            call!(
                driver,
                cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic_shared)
            )?;
        }
        Ok(function)
    }
}
