//! Checked tensor descriptors. Nothing here looks at a tensor's address; `memory` does.

use std::ops::Range;

use crate::abi::tenon_tensor;
use crate::{DType, Device, Error, Result, require, supported};

pub const MAX_RANK: usize = 8;

/// No machine addresses more, and staying below it keeps all later size arithmetic from overflowing.
pub const MAX_BYTES: usize = 1 << 48;

/// A tensor whose sizes and strides are known not to overflow.
#[derive(Clone, Copy, Debug)]
pub struct Tensor {
    pub name: &'static str,
    pub dtype: DType,
    pub device: Device,
    /// Zero when the caller's `data` is null.
    address: usize,
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [isize; MAX_RANK],
}

impl Tensor {
    /// # Safety
    /// `raw` is null or a readable descriptor. If the tensor is used for more than a workspace query, its
    /// elements stay valid for as long as the result is used.
    pub unsafe fn read(name: &'static str, raw: *const tenon_tensor) -> Result<Self> {
        require!(!raw.is_null(), "{name} is null");
        // SAFETY: the caller's promise.
        let raw = unsafe { raw.read_unaligned() };
        require!(raw.ndim >= 0, "{name} has ndim {}; it cannot be negative", raw.ndim);
        let rank = raw.ndim as usize;
        supported!(rank <= MAX_RANK, "{name} has {rank} dimensions; the limit is {MAX_RANK}");
        require!(rank == 0 || !raw.shape.is_null(), "{name} has {rank} dimensions but its shape is null");
        let address = (raw.data as usize).checked_add(raw.byte_offset as usize);
        require!(address.is_some(), "{name} has byte_offset {}, which passes the end of memory", raw.byte_offset);

        let mut tensor = Self {
            name,
            dtype: DType::from_abi(name, raw.dtype)?,
            device: Device::from_abi(name, raw.device)?,
            address: address.filter(|_| !raw.data.is_null()).unwrap_or(0),
            rank,
            shape: [1; MAX_RANK],
            strides: [0; MAX_RANK],
        };
        let limit = MAX_BYTES / tensor.dtype.size();
        let (mut dense_stride, mut reach) = (1usize, 0usize);
        for axis in (0..rank).rev() {
            // SAFETY: `shape`, and `strides` unless null, have `ndim` entries.
            let (size, stride) = unsafe {
                let stride = (!raw.strides.is_null()).then(|| raw.strides.add(axis).read_unaligned() as isize);
                (raw.shape.add(axis).read_unaligned(), stride.unwrap_or(dense_stride as isize))
            };
            require!(size >= 0, "{name} has size {size} on axis {axis}; sizes cannot be negative");
            let size = size as usize;
            dense_stride = dense_stride.saturating_mul(size.max(1));
            reach = reach.saturating_add(stride.unsigned_abs().saturating_mul(size.saturating_sub(1)));
            supported!(
                dense_stride <= limit && reach < limit,
                "{name} has size {size} and stride {stride} on axis {axis}, which takes it past the limit of 2^48 bytes"
            );
            tensor.shape[axis] = size;
            // The stride of a single element is arbitrary; zero makes equal layouts compare equal.
            tensor.strides[axis] = if size > 1 { stride } else { 0 };
        }
        Ok(tensor)
    }

    /// Like [`Self::read`], with null meaning absent.
    ///
    /// # Safety
    /// As for [`Self::read`].
    pub unsafe fn read_optional(name: &'static str, raw: *const tenon_tensor) -> Result<Option<Self>> {
        // SAFETY: the caller's promise.
        (!raw.is_null()).then(|| unsafe { Self::read(name, raw) }).transpose()
    }

    /// `count` adjacent int32 values that are not described by a `tenon_tensor`.
    ///
    /// # Safety
    /// As for [`Self::read`].
    pub unsafe fn words(name: &'static str, address: usize, count: usize, device: Device) -> Result<Self> {
        let (shape, strides, dtype) = ([count as i64], std::ptr::null(), DType::I32.to_abi());
        let raw = tenon_tensor {
            data: address as _,
            device: device.to_abi(),
            ndim: 1,
            dtype,
            shape: shape.as_ptr(),
            strides,
            byte_offset: 0,
        };
        // SAFETY: the caller's promise.
        unsafe { Self::read(name, &raw) }
    }

    pub fn address(&self) -> usize {
        self.address
    }

    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    #[inline]
    pub fn strides(&self) -> &[isize] {
        &self.strides[..self.rank]
    }

    /// The first `N` strides; missing axes have stride 0.
    pub fn stride_array<const N: usize>(&self) -> [isize; N] {
        std::array::from_fn(|axis| self.strides[axis])
    }

    /// The element offset of an index into the first `N` axes.
    #[inline(always)]
    pub fn offset<const N: usize>(&self, index: [usize; N]) -> isize {
        index.iter().zip(&self.strides).map(|(&index, stride)| index as isize * stride).sum()
    }

    pub fn count(&self) -> usize {
        self.shape().iter().product()
    }

    /// The same under the name that messages should give it.
    pub fn named(&self, name: &'static str) -> Self {
        Self { name, ..*self }
    }

    pub fn is_row_major(&self) -> bool {
        let mut axes = self.shape().iter().zip(self.strides()).rev().filter(|&(&size, _)| size > 1);
        self.is_empty()
            || axes.try_fold(1, |next, (&size, &stride)| (stride == next).then(|| next * size as isize)).is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.shape().contains(&0)
    }

    /// The same tensor without the first `count` entries of axis 0.
    pub fn skip(&self, count: usize) -> Self {
        assert!(count < self.shape[0]);
        let mut rest = *self;
        rest.shape[0] -= count;
        rest.address = self.address.wrapping_add_signed(count as isize * self.strides[0] * self.dtype.size() as isize);
        rest
    }

    /// Whether the elements fill their span of memory, in whatever order of the axes.
    pub fn is_gapless(&self) -> bool {
        self.reach().len() == self.count()
    }

    /// The element offsets that the tensor reaches, relative to its first element.
    pub fn reach(&self) -> Range<isize> {
        if self.is_empty() {
            return 0..0;
        }
        let extremes = self.shape().iter().zip(self.strides()).map(|(&size, &stride)| (size as isize - 1) * stride);
        extremes.fold(0..1, |reach, extreme| reach.start + extreme.min(0)..reach.end + extreme.max(0))
    }

    /// The sizes of a tensor that must have the `N` axes spelled out in `axes`.
    pub fn sizes<const N: usize>(&self, axes: &str) -> Result<[usize; N]> {
        self.shape()
            .try_into()
            .map_err(|_| Error::Invalid(format!("{} has shape {:?}; it must be {axes}", self.name, self.shape())))
    }

    pub fn expect_shape(&self, expected: &[usize], reason: &str) -> Result<()> {
        require!(
            self.shape() == expected,
            "{} has shape {:?}; it must be {expected:?}, {reason}",
            self.name,
            self.shape()
        );
        Ok(())
    }

    pub fn expect_float(&self) -> Result<()> {
        require!(
            DType::FLOATS.contains(&self.dtype),
            "{} is {}; it must be float32, float16, bfloat16 or float64",
            self.name,
            self.dtype
        );
        Ok(())
    }

    pub fn expect_dtype(&self, dtype: DType) -> Result<()> {
        require!(self.dtype == dtype, "{} is {}; it must be {dtype}", self.name, self.dtype);
        Ok(())
    }

    /// Requires one int32, as a count that lives on `other`'s device.
    pub fn expect_count_beside(&self, other: &Self) -> Result<()> {
        require!(self.count() == 1, "{} has shape {:?}; it must be one number", self.name, self.shape());
        self.expect_dtype(DType::I32)?;
        self.expect_on_device_of(other)
    }

    pub fn expect_on_device_of(&self, other: &Self) -> Result<()> {
        require!(
            self.device == other.device,
            "{} is on {} but {} is on {}; all tensors must be on one device",
            self.name,
            self.device,
            other.name,
            other.device
        );
        Ok(())
    }

    /// Requires `other`'s type and device.
    pub fn expect_like(&self, other: &Self) -> Result<()> {
        require!(
            self.dtype == other.dtype,
            "{} is {}; it must be {}, like {}",
            self.name,
            self.dtype,
            other.dtype,
            other.name
        );
        self.expect_on_device_of(other)
    }

    /// Requires what a bias is to an output whose channels are its axis 1.
    pub fn expect_per_channel(&self, output: &Self) -> Result<()> {
        self.expect_shape(&[output.shape()[1]], "one value for each output channel")?;
        self.expect_like_or_float32(output)
    }

    /// Requires a shape and a type that follow from `other`, and its device.
    pub fn expect_beside(&self, shape: &[usize], dtype: DType, other: &Self) -> Result<()> {
        self.expect_shape(shape, &format!("to go with {}", other.name))?;
        self.expect_dtype(dtype)?;
        self.expect_on_device_of(other)
    }

    /// Requires `of`'s shape, type and device.
    pub fn expect_gradient_of(&self, of: &Self) -> Result<()> {
        self.expect_shape(of.shape(), &format!("like {}", of.name))?;
        self.expect_like(of)
    }

    /// The same, or float32 beside a half type: a weight's gradient is a long sum, which a half type may not hold.
    pub fn expect_gradient_of_weight(&self, of: &Self) -> Result<()> {
        self.expect_shape(of.shape(), &format!("like {}", of.name))?;
        self.expect_like_or_float32(of)
    }

    /// Requires `other`'s device, and its type or float32 beside a half type.
    pub fn expect_like_or_float32(&self, other: &Self) -> Result<()> {
        if !other.dtype.is_half() {
            return self.expect_like(other);
        }
        require!(
            self.dtype == other.dtype || self.dtype == DType::F32,
            "{} is {}; it must be {}, like {}, or float32",
            self.name,
            self.dtype,
            other.dtype,
            other.name
        );
        self.expect_on_device_of(other)
    }
}
