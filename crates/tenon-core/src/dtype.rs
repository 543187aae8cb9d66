//! Element types and devices.

use std::fmt;

use crate::abi::*;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DType {
    F16,
    BF16,
    F32,
    F64,
    U8,
    I32,
    I64,
}

impl DType {
    pub const FLOATS: [Self; 4] = [Self::F32, Self::F16, Self::BF16, Self::F64];

    pub fn from_abi(name: &str, raw: tenon_dtype) -> Result<Self> {
        let tenon_dtype { code, bits, lanes } = raw;
        let all = [Self::F32, Self::F16, Self::BF16, Self::F64, Self::I32, Self::I64, Self::U8];
        let found = all.into_iter().find(|dtype| (dtype.to_abi().code, dtype.to_abi().bits, 1) == (code, bits, lanes));
        found.ok_or_else(|| {
            Error::Unsupported(format!(
                "{name} has type code {code} with {bits} bits and {lanes} lanes; \
                 Tenon knows float16, bfloat16, float32, float64, uint8, int32 and int64, with 1 lane"
            ))
        })
    }

    pub fn to_abi(self) -> tenon_dtype {
        let code = match self {
            Self::F16 | Self::F32 | Self::F64 => TENON_DTYPE_FLOAT,
            Self::BF16 => TENON_DTYPE_BFLOAT,
            Self::U8 => TENON_DTYPE_UINT,
            Self::I32 | Self::I64 => TENON_DTYPE_INT,
        };
        tenon_dtype { code, bits: 8 * self.size() as u8, lanes: 1 }
    }

    pub fn size(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::F16 | Self::BF16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }

    pub fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// The type in which values of this type are summed.
    pub fn sum_type(self) -> Self {
        if self.is_half() { Self::F32 } else { self }
    }

    /// The type's part in a kernel's name.
    pub fn tag(self) -> &'static str {
        ["f16", "bf16", "f32", "f64", "u8", "i32", "i64"][self as usize]
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["float16", "bfloat16", "float32", "float64", "uint8", "int32", "int64"][*self as usize])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    Cpu,
    Cuda(i32),
}

impl Device {
    pub fn from_abi(name: &str, raw: tenon_device) -> Result<Self> {
        match (raw.device_type, raw.device_id) {
            (TENON_DEVICE_CPU | TENON_DEVICE_CUDA_HOST, _) => Ok(Self::Cpu),
            (TENON_DEVICE_CUDA | TENON_DEVICE_CUDA_MANAGED, id @ 0..) => Ok(Self::Cuda(id)),
            (TENON_DEVICE_CUDA | TENON_DEVICE_CUDA_MANAGED, id) => {
                Err(Error::Invalid(format!("{name} has device_id {id}; GPUs are numbered from 0")))
            }
            (other, _) => Err(Error::Unsupported(format!(
                "{name} has device_type {other}; Tenon runs on TENON_DEVICE_CPU (1) and TENON_DEVICE_CUDA (2)"
            ))),
        }
    }

    pub fn to_abi(self) -> tenon_device {
        match self {
            Self::Cpu => tenon_device { device_type: TENON_DEVICE_CPU, device_id: 0 },
            Self::Cuda(device_id) => tenon_device { device_type: TENON_DEVICE_CUDA, device_id },
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("the CPU"),
            Self::Cuda(id) => write!(f, "GPU {id}"),
        }
    }
}
