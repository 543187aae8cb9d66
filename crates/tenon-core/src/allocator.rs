//! Memory from the caller's `tenon_allocator`.

use std::ffi::c_void;
use std::ptr::null_mut;

use crate::abi::*;
use crate::ffi::{outcome, read_struct};
use crate::tensor::MAX_BYTES;
use crate::{Device, Error, Result, require, supported};

type Allocate =
    unsafe extern "C" fn(*mut c_void, tenon_device, *mut c_void, usize, *mut tenon_memory, *mut tenon_error) -> i32;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Allocator {
    allocate: Allocate,
    context: usize,
}

impl Allocator {
    /// # Safety
    /// `raw` is readable, and keeps the promises of its header while the result is used.
    pub unsafe fn read(raw: *const tenon_allocator) -> Result<Self> {
        // SAFETY: the caller's promise.
        let raw = unsafe { read_struct("exec.allocator", raw) }?;
        let allocate = raw.allocate.ok_or_else(|| Error::Invalid("exec.allocator.allocate is null".into()))?;
        Ok(Self { allocate, context: raw.context as usize })
    }

    pub fn allocate(&self, device: Device, stream: usize, bytes: usize) -> Result<Block> {
        supported!(bytes <= MAX_BYTES, "the call needs {bytes} bytes at once; the limit is 2^48");
        let mut memory = tenon_memory { data: null_mut(), owner: null_mut(), release: None };
        // SAFETY: the promise made to `read`; the pointers are to locals.
        outcome(|error| unsafe {
            (self.allocate)(self.context as _, device.to_abi(), stream as _, bytes.max(1), &mut memory, error)
        })?;
        let block = Block { address: memory.data as usize, owner: memory.owner as usize, release: memory.release };
        require!(
            block.address != 0 && block.address.is_multiple_of(TENON_WORKSPACE_ALIGNMENT),
            "exec.allocator gave {:#x}; it must give memory aligned to {TENON_WORKSPACE_ALIGNMENT} bytes",
            block.address
        );
        Ok(block)
    }
}

/// Goes back to its allocator when it is dropped.
#[derive(Debug)]
pub struct Block {
    address: usize,
    owner: usize,
    release: Option<unsafe extern "C" fn(*mut c_void)>,
}

impl Block {
    pub fn address(&self) -> usize {
        self.address
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            // SAFETY: the allocator asked for this one call, from any thread.
            unsafe { release(self.owner as _) }
        }
    }
}
