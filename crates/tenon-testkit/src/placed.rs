//! An array stored on a device in some layout, with poison in every gap.

use half::{bf16, f16};
use tenon_core::abi::tenon_tensor;
use tenon_core::{DType, Device};

use crate::buffer::POISON;
use crate::{Array, Buffer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrangement {
    Contiguous,
    /// Axis 1 is the fastest.
    ChannelsLast,
    /// Cut from a larger tensor: odd strides, and aligned only to an element.
    Sliced,
    /// Column-major with negative strides.
    Reversed,
}

impl Arrangement {
    pub const ALL: [Self; 4] = [Self::Contiguous, Self::ChannelsLast, Self::Sliced, Self::Reversed];

    /// The strides, the first element's index and the number of elements stored.
    fn lay_out(self, shape: &[usize]) -> (Vec<i64>, usize, usize) {
        let mut fastest_first: Vec<usize> = (0..shape.len()).rev().collect();
        match self {
            Self::ChannelsLast => fastest_first.sort_by_key(|&axis| axis != 1),
            Self::Reversed => fastest_first.reverse(),
            _ => {}
        }
        let (mut strides, mut stored) = (vec![0; shape.len()], 1);
        for axis in fastest_first {
            strides[axis] = if self == Self::Reversed { -(stored as i64) } else { stored as i64 };
            stored = stored * shape[axis] + usize::from(self == Self::Sliced);
        }
        match self {
            Self::Sliced => (strides, 1, stored + 1),
            Self::Reversed => (strides, stored.saturating_sub(1), stored),
            _ => (strides, 0, stored),
        }
    }
}

pub struct Placed {
    /// Boxed, so that its address survives a move. Tests may spoil it.
    pub raw: Box<tenon_tensor>,
    pub shape: Vec<i64>,
    pub strides: Vec<i64>,
    dtype: DType,
    first: usize,
    buffer: Buffer,
}

impl Placed {
    pub fn poisoned(shape: &[usize], dtype: DType, device: Device, arrangement: Arrangement) -> Self {
        let (strides, first, stored) = arrangement.lay_out(shape);
        let (shape, buffer) =
            (shape.iter().map(|&size| size as i64).collect::<Vec<_>>(), Buffer::new(device, stored * dtype.size()));
        let raw = Box::new(tenon_tensor {
            data: buffer.address() as _,
            device: device.to_abi(),
            ndim: shape.len() as i32,
            dtype: dtype.to_abi(),
            shape: shape.as_ptr(),
            strides: if arrangement == Arrangement::Contiguous { std::ptr::null() } else { strides.as_ptr() },
            byte_offset: (first * dtype.size()) as u64,
        });
        Self { raw, shape, strides, dtype, first, buffer }
    }

    pub fn new(array: &Array, dtype: DType, device: Device, arrangement: Arrangement) -> Self {
        let placed = Self::poisoned(&array.shape, dtype, device, arrangement);
        placed.write(array);
        placed
    }

    pub fn pointer(&self) -> *const tenon_tensor {
        &*self.raw
    }

    pub fn optional(placed: &Option<Self>) -> *const tenon_tensor {
        placed.as_ref().map_or(std::ptr::null(), Self::pointer)
    }

    /// The bytes of each element, in row-major order.
    fn places(&self) -> impl Iterator<Item = std::ops::Range<usize>> {
        (0..self.shape.iter().product::<i64>()).map(|mut flat| {
            let mut at = self.first as i64;
            for (size, stride) in self.shape.iter().zip(&self.strides).rev() {
                at += flat % size * stride;
                flat /= size;
            }
            at as usize * self.dtype.size()..(at as usize + 1) * self.dtype.size()
        })
    }

    pub fn write(&self, array: &Array) {
        let mut bytes = vec![POISON; self.buffer.bytes()];
        for (place, &value) in self.places().zip(&array.values) {
            bytes[place].copy_from_slice(&encode(self.dtype, value)[..self.dtype.size()]);
        }
        self.buffer.write(&bytes);
    }

    /// The elements, once every other byte has been found untouched.
    pub fn read(&self) -> Array {
        let mut bytes = self.buffer.read();
        let take = |place: std::ops::Range<usize>| {
            let value = decode(self.dtype, &bytes[place.clone()]);
            bytes[place].fill(POISON);
            value
        };
        let values = self.places().map(take).collect();
        assert!(bytes.iter().all(|&byte| byte == POISON), "a write landed between a tensor's elements");
        Array { shape: self.shape.iter().map(|&size| size as usize).collect(), values }
    }

    pub fn is_untouched(&self) -> bool {
        self.buffer.read().iter().all(|&byte| byte == POISON)
    }
}

/// `value` as it is stored, in the first bytes.
pub fn encode(dtype: DType, value: f64) -> [u8; 8] {
    let bits = match dtype {
        DType::F16 => f16::from_f64(value).to_bits().into(),
        DType::BF16 => bf16::from_f64(value).to_bits().into(),
        DType::F32 => (value as f32).to_bits().into(),
        DType::F64 => value.to_bits(),
        DType::U8 | DType::I32 | DType::I64 => value as i64 as u64,
    };
    u64::to_le_bytes(bits)
}

pub(crate) fn decode(dtype: DType, bytes: &[u8]) -> f64 {
    let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    match dtype {
        DType::F16 => f16::from_bits(bits as u16).to_f64(),
        DType::BF16 => bf16::from_bits(bits as u16).to_f64(),
        DType::F32 => f32::from_bits(bits as u32).into(),
        DType::F64 => f64::from_bits(bits),
        DType::I32 => (bits as i32).into(),
        DType::U8 | DType::I64 => bits as i64 as f64,
    }
}
