//! The plain layers' kernel parameters. Kernels see this file as `dense_params.h`.

use std::ffi::c_void;

use tenon_cuda::params::Divisor;

/// Of a warp on the direct route.
pub const DIRECT_ROWS: u32 = 32;
/// What every card from sm_80 on has.
pub const LINEAR_RING_BYTES: u32 = 98304;
/// The batches of keys that a block holds at a time.
pub const ATTENTION_SLOTS: u32 = 3;

/// See `cuda::Rows`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct RowsParams {
    pub data: *mut c_void,
    pub pitch: i64,
    pub count: u32,
    /// The rows of a segment, or the pixels of an image's line.
    pub span: Divisor,
    /// Null, or for each segment how many of its rows are in use, in units of `each`.
    pub counts: *const i32,
    pub each: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct LayerParams {
    pub input: RowsParams,
    /// [output][tap][channel].
    pub weights: *const c_void,
    pub bias: *const f32,
    pub outputs: u32,
    pub taps: u32,
    pub tap_chunks: Divisor,
    pub limit: f32,
    /// See `cuda::Rotation`.
    pub turns: *const f32,
    pub origins: *const i32,
    pub head_width: u32,
    pub turned_outputs: u32,
    /// Null data means none.
    pub residual: RowsParams,
    pub applies_selu: bool,
    pub output: RowsParams,
    /// Whether the output is float32.
    pub is_wide: bool,
    /// On the direct route, whether a block has one tile.
    pub shares_steps: bool,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct AttentionParams {
    pub queries: RowsParams,
    pub keys: RowsParams,
    pub values: RowsParams,
    pub output: RowsParams,
    /// Whether each of two segments attends to the other.
    pub crosses: bool,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct NormParams {
    pub rows: RowsParams,
    pub channels: u32,
    pub scale: *const f32,
    pub shift: *const f32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PoolParams {
    pub input: RowsParams,
    pub output: RowsParams,
    pub channels: u32,
    pub side: u32,
}
