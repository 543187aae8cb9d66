//! Host memory from a call's allocator, as a slice.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use tenon_core::tensor::MAX_BYTES;
use tenon_core::{DType, Device, Exec, Result, supported};

use crate::Array;

pub struct Buffer<T = f32> {
    array: Array,
    length: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    /// Of as many values as the product of `factors`, with arbitrary contents.
    pub fn new(exec: &Exec, factors: &[usize]) -> Result<Self> {
        let most = factors.iter().fold(size_of::<T>(), |bytes, &factor| bytes.saturating_mul(factor.max(1)));
        supported!(most < MAX_BYTES, "a result of shape {factors:?} would pass the limit of 2^48 bytes");
        let length = factors.iter().product();
        let array = Array::new(exec, Device::Cpu, DType::U8, &[length * size_of::<T>()])?;
        Ok(Self { array, length, element: PhantomData })
    }

    /// Its first values, as a row-major result.
    pub fn into_array(self, dtype: DType, shape: &[usize]) -> Array {
        self.array.view(dtype, 0, &[shape.iter().product()], &[1]).reshaped(shape)
    }

    /// Its values from `first` on, as an operator's argument.
    ///
    /// # Safety
    /// Nothing is written through the result while a slice of the buffer is in use, nor the other way round.
    pub unsafe fn view(&self, dtype: DType, first: usize, shape: &[usize], strides: &[isize]) -> Array {
        self.array.view(dtype, first * size_of::<T>(), shape, strides)
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the array is aligned host memory of this size, and any bytes are a `T`.
        unsafe { std::slice::from_raw_parts(self.array.address() as *const T, self.length) }
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above, and only `view` shares it.
        unsafe { std::slice::from_raw_parts_mut(self.array.address() as *mut T, self.length) }
    }
}
