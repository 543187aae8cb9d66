//! What the host and the network's kernels share. Kernels see this file as `network_params.h`.

use tenon_cuda::params::AnyFloats;

pub const FUNCTION_NONE: i32 = 0;
pub const FUNCTION_RELU: i32 = 1;
pub const FUNCTION_LEAKY_RELU: i32 = 2;
pub const FUNCTION_SELU: i32 = 3;
pub const FUNCTION_SILU: i32 = 4;
pub const FUNCTION_SIGMOID: i32 = 5;
pub const FUNCTION_TANH: i32 = 6;
pub const FUNCTION_GELU: i32 = 7;
pub const FUNCTION_GELU_BY_TANH: i32 = 8;
pub const FUNCTION_ELU: i32 = 9;
pub const FUNCTION_CLIP: i32 = 10;
pub const FUNCTION_HARD_SWISH: i32 = 11;
pub const FUNCTION_SOFTPLUS: i32 = 12;
pub const FUNCTION_MISH: i32 = 13;

/// An activation: a `FUNCTION_*` value, with its slope or its bounds.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Function {
    pub code: i32,
    pub constants: [f32; 2],
}

/// See `kernels/network/pointwise.cu`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct PointwiseParams {
    pub input: AnyFloats,
    pub residual: AnyFloats,
    pub output: AnyFloats,
    pub scale: *const f32,
    pub bias: *const f32,
    pub count: i64,
    pub sizes: [u32; 6],
    pub rank: u32,
    pub function: Function,
}
