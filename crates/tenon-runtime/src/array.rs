//! A tensor that owns its memory.

use std::ops::Range;
use std::sync::Arc;

use tenon_core::abi::{tenon_array, tenon_tensor};
use tenon_core::allocator::Block;
use tenon_core::ffi::destroy_handle;
use tenon_core::tensor::MAX_BYTES;
use tenon_core::{DType, Device, Exec, Result, Tensor, supported};

/// Clones and views share the memory.
#[derive(Clone)]
pub struct Array(Arc<View>);

struct View {
    block: Arc<Block>,
    /// The bytes of `block` that may be viewed.
    memory: Range<usize>,
    tensor: Tensor,
    raw: tenon_tensor,
    /// What `raw` points at.
    _sizes: [Vec<i64>; 2],
}

// SAFETY: `raw` points only at the view's own sizes and block, and is never changed.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

impl Array {
    /// Row-major, with arbitrary contents.
    pub fn new(exec: &Exec, device: Device, dtype: DType, shape: &[usize]) -> Result<Self> {
        let most = shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size.max(1)));
        supported!(most < MAX_BYTES, "a result of shape {shape:?} would pass the limit of 2^48 bytes");
        let bytes = if shape.contains(&0) { 0 } else { most };
        let block = exec.allocate(device, bytes)?;
        let memory = block.address()..block.address() + bytes;
        Ok(Self::over(Arc::new(block), memory.clone(), memory.start, device, dtype, shape, &row_major(shape)))
    }

    fn over(
        block: Arc<Block>,
        memory: Range<usize>,
        address: usize,
        device: Device,
        dtype: DType,
        shape: &[usize],
        strides: &[isize],
    ) -> Self {
        let sizes: [Vec<i64>; 2] =
            [shape.iter().map(|&size| size as i64).collect(), strides.iter().map(|&stride| stride as i64).collect()];
        let raw = tenon_tensor {
            data: address as _,
            device: device.to_abi(),
            ndim: shape.len() as i32,
            dtype: dtype.to_abi(),
            shape: sizes[0].as_ptr(),
            strides: sizes[1].as_ptr(),
            byte_offset: 0,
        };
        // SAFETY: the elements are in the block, as the assertion shows, and the view keeps that.
        let tensor = unsafe { Tensor::read("an array", &raw) }.expect("a view is within the limits");
        let at = |offset: isize| address.wrapping_add_signed(offset * dtype.size() as isize);
        assert!(memory.start <= at(tensor.reach().start) && at(tensor.reach().end) <= memory.end);
        Self(Arc::new(View { block, memory, tensor, raw, _sizes: sizes }))
    }

    /// Other elements of the same memory, from `offset` bytes on.
    pub fn view(&self, dtype: DType, offset: usize, shape: &[usize], strides: &[isize]) -> Self {
        let View { block, memory, tensor, .. } = &*self.0;
        Self::over(block.clone(), memory.clone(), self.address() + offset, tensor.device, dtype, shape, strides)
    }

    /// A part of the first axis.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        let tensor = self.tensor();
        let shape = [&[rows.len()], &tensor.shape()[1..]].concat();
        let offset = if tensor.is_empty() { 0 } else { rows.start * shape[1..].iter().product::<usize>() };
        self.view(tensor.dtype, offset * tensor.dtype.size(), &shape, &row_major(&shape))
    }

    /// Another shape for a row-major array.
    pub fn reshaped(&self, shape: &[usize]) -> Self {
        self.view(self.tensor().dtype, 0, shape, &row_major(shape))
    }

    pub fn tensor(&self) -> &Tensor {
        &self.0.tensor
    }

    pub fn address(&self) -> usize {
        self.tensor().address()
    }

    /// Valid while any clone lives.
    pub fn raw(&self) -> *const tenon_tensor {
        &self.0.raw
    }

    pub fn raw_or_null(array: &Option<Self>) -> *const tenon_tensor {
        array.as_ref().map_or(std::ptr::null(), Self::raw)
    }

    /// Hands a reference to a C caller.
    pub fn export(&self) -> *mut tenon_array {
        #[repr(C)]
        struct Exported(tenon_array, Array);
        unsafe extern "C" fn release(array: *mut tenon_array) {
            // SAFETY: it is the first field of the box below, and is released once.
            unsafe { destroy_handle(array.cast::<Exported>()) }
        }
        let array = tenon_array { tensor: self.0.raw, owner: std::ptr::null_mut(), release: Some(release) };
        Box::into_raw(Box::new(Exported(array, self.clone()))).cast()
    }
}

fn row_major(shape: &[usize]) -> Vec<isize> {
    (1..=shape.len()).map(|next| shape[next..].iter().map(|&size| size.max(1) as isize).product()).collect()
}
