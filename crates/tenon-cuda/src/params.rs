//! Kernel parameters that the operators share. Kernels see this file as `common_params.h`.

use std::ffi::c_void;

use tenon_core::{DType, Epilogue, Tensor, Weights};

pub const BLOCK_THREADS: u32 = 256;

/// Output rows of a tile: sixteen for each warp of a block.
pub const TILE_ROWS: u32 = 128;
/// What one thread loads at a time.
pub const CHUNK_BYTES: u32 = 16;
/// Chunks of a row in one step of a tile's reduction: one for each lane of a quad.
pub const STEP_CHUNKS: u32 = 4;
/// Steps whose weights travel together, which halves the work of moving them.
pub const STAGE_STEPS: u32 = 2;
/// Output channels that the four lanes of a quad finish together.
pub const PATCH_COLUMNS: u32 = 32;
/// A block packs this many steps of this many weight columns.
pub const PACK_SPAN: u32 = 8;
/// Shared memory in front of the weight slots, for their barriers.
pub const PIPE_HEADER_BYTES: u32 = 128;
/// Enough slots to cover the latency of L2; any more would come out of the L1 cache that the gather needs.
pub const PIPE_SLOTS: u32 = 3;
pub const HOPPER_PIPE_SLOTS: u32 = 4;

/// A block of a staged product; see `kernels/common/stage.cuh`.
pub const STAGED_THREADS: u32 = 128;
/// Rows that the tensor cores take at a time, and that are skipped together.
pub const STRIP_ROWS: u32 = 16;

/// The side of the square tile of `kernels/common/small_tile.cuh`, and the shared memory of any of its tiles.
pub const SMALL_TILE: u32 = 64;
pub const SMALL_TILE_BYTES: u32 = 49152;

/// The side of the plain product's square tile.
pub const PLAIN_TILE: u32 = 64;

/// One operand's share of a stage of the weight gradient, before padding.
pub const OUTER_STAGE_BYTES: u32 = 8192;
/// Elements that pad each of its rows, against bank conflicts.
pub const OUTER_PADDING: u32 = 8;
/// The stages in shared memory, from sm_80 on and before it.
pub const OUTER_SLOTS: u32 = 3;
pub const OLD_OUTER_SLOTS: u32 = 2;

pub const RADIX_BITS: u32 = 8;
/// Items that a block ranks at a time while sorting.
pub const SORT_ROUND: u32 = 1024;
/// A sort has up to this many groups of this many blocks.
pub const SORT_GROUP: u32 = 20;

/// Divides numbers below 2^31 with one multiplication.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Divisor {
    pub value: u32,
    pub multiplier: u32,
    pub shift: u32,
}

impl Divisor {
    pub fn new(value: usize) -> Self {
        let value = value.max(1) as u64;
        assert!(value < 1 << 31);
        let shift = value.next_power_of_two().trailing_zeros();
        Self { value: value as u32, multiplier: ((((1 << shift) - value) << 32) / value + 1) as u32, shift }
    }
}

/// A tensor of up to four axes. Null `data` means that it is absent.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Strided {
    pub data: *mut c_void,
    /// In elements.
    pub strides: [i64; 4],
    /// Whether the elements are float32, for a tensor that may be so beside half features.
    pub float32: bool,
}

impl Strided {
    pub fn new(tensor: &Tensor) -> Self {
        let strides = tensor.stride_array().map(|stride| stride as i64);
        Self { data: tensor.address() as *mut c_void, strides, float32: tensor.dtype == DType::F32 }
    }

    /// Rows of `pitch` adjacent elements.
    pub fn rows(data: *mut c_void, pitch: usize) -> Self {
        Self { data, strides: [pitch as i64, 1, 0, 0], float32: false }
    }

    pub fn optional(tensor: &Option<Tensor>) -> Self {
        tensor.as_ref().map(Self::new).unwrap_or_default()
    }
}

/// A float tensor whose type is chosen at run time, for kernels that are bound by memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct AnyFloats {
    pub data: *mut c_void,
    pub strides: [i64; 6],
    pub bytes: u8,
    pub bfloat: bool,
}

impl AnyFloats {
    pub fn new(tensor: &Tensor) -> Self {
        let (data, strides) = (tensor.address() as _, tensor.stride_array().map(|stride| stride as i64));
        Self { data, strides, bytes: tensor.dtype.size() as u8, bfloat: tensor.dtype == DType::BF16 }
    }

    pub fn optional(tensor: &Option<Tensor>) -> Self {
        tensor.as_ref().map(Self::new).unwrap_or_default()
    }
}

/// A tensor's first element, or null if it is absent.
pub fn pointer<T>(tensor: &Option<Tensor>) -> *mut T {
    tensor.map_or(std::ptr::null_mut(), |tensor| tensor.address() as *mut T)
}

/// Channels are axis 1 of `output` and `residual`, and axis 0 of `scale` and `bias`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct EpilogueParams {
    pub output: Strided,
    pub residual: Strided,
    pub scale: Strided,
    pub bias: Strided,
    pub negative_slope: f64,
    pub activation: i32,
}

impl EpilogueParams {
    pub fn new(epilogue: &Epilogue, output: &Tensor) -> Self {
        let (activation, negative_slope) = epilogue.activation.to_abi();
        let [residual, scale, bias] = [&epilogue.residual, &epilogue.scale, &epilogue.bias].map(Strided::optional);
        Self { output: Strided::new(output), residual, scale, bias, negative_slope, activation }
    }
}

/// How a gathered product is cut into tiles, and where its packed weights and partial sums are.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct TileParams {
    pub weights: *mut c_void,
    /// Null unless a second kernel merges the splits.
    pub partial_sums: *mut c_void,
    pub groups: u32,
    pub group_columns: u32,
    /// Output channels of a tile.
    pub width: u32,
    /// Tiles across one group's output channels.
    pub column_tiles: Divisor,
    /// Tiles across all output channels.
    pub all_column_tiles: Divisor,
    pub steps: u32,
    pub splits: u32,
}

/// A batch of row-major matrices.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Matrix {
    pub data: *mut c_void,
    pub batch_stride: i64,
    pub row_stride: i64,
}

impl Matrix {
    /// Without gaps.
    pub fn dense(address: usize, rows: usize, columns: usize) -> Self {
        Self { data: address as *mut c_void, batch_stride: (rows * columns) as i64, row_stride: columns as i64 }
    }
}

/// `result = left · right`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ProductParams {
    pub left: Matrix,
    pub right: Matrix,
    pub result: Matrix,
    pub batch: i64,
    pub rows: i64,
    pub columns: i64,
    pub depth: i64,
}

/// See `tenon_core::Weights`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct WeightParams {
    /// From the first weight on. Its strides are those of the groups, a group's outputs and its channels.
    pub values: AnyFloats,
    pub tap_strides: [i64; 4],
    pub kernel: [Divisor; 4],
    pub groups: u32,
    pub group_outputs: u32,
    pub group_channels: u32,
    pub taps: u32,
}

impl WeightParams {
    pub fn new(weights: &Weights) -> Self {
        let mut values = AnyFloats::new(&weights.tensor);
        values.data = values.data.wrapping_byte_offset(weights.origin * isize::from(values.bytes));
        values.strides =
            [weights.group_stride, weights.output_stride, weights.channel_stride, 0, 0, 0].map(|stride| stride as i64);
        Self {
            values,
            tap_strides: weights.tap_strides.map(|stride| stride as i64),
            kernel: weights.kernel.map(Divisor::new),
            groups: weights.groups as u32,
            group_outputs: weights.group_outputs as u32,
            group_channels: weights.group_channels as u32,
            taps: weights.taps() as u32,
        }
    }
}

/// Rows [row][channel] on one side of a weight gradient.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct OuterSide {
    pub values: Strided,
    pub rows: u32,
    pub channels: u32,
    /// The channels of one band, and the tiles across them.
    pub span: u32,
    pub tiles: u32,
    /// Whether every chunk is whole, adjacent and aligned.
    pub whole_chunks: bool,
}

/// See `kernels/common/weight_gradient.cu`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct OuterParams {
    /// The output's gradient, and then the input.
    pub sides: [OuterSide; 2],
    /// [output row][tap]: the input row. Null joins rows of the same number, which then hold all their taps.
    pub table: *const i32,
    pub count: *const i32,
    pub table_taps: u32,
    pub bands: u32,
    pub band_groups: u32,
    /// Without a table, an input row is [run][tap][channel of the run].
    pub run_channels: Divisor,
    pub side: u32,
    pub splits: u32,
    /// [split][table tap][band][tile down][tile across][output][channel].
    pub partial: *mut c_void,
    /// Whether the partial sums already hold earlier rows.
    pub accumulate: bool,
    pub weight: WeightParams,
    /// Null, or what multiplies the weight's gradient.
    pub weight_factor: *const f32,
    pub bias: AnyFloats,
    /// [part][output].
    pub bias_partial: *mut f64,
    pub bias_parts: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct FillParams {
    pub words: *mut u32,
    pub count: i64,
    pub value: u32,
}

/// One pass of the radix sort.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SortParams {
    pub keys: *const u64,
    /// Null in the first pass, where an item's value is its index.
    pub values: *const u32,
    /// May be null.
    pub sorted_keys: *mut u64,
    pub sorted_values: *mut u32,
    pub histograms: *mut u32,
    /// Zero before the pass.
    pub group_histograms: *mut u32,
    pub items: u32,
    pub span: u32,
    pub shift: u32,
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_divisor_is_exact() {
        for value in (1..300).chain([65535, 65536, 1_000_003, (1 << 31) - 1]) {
            let divisor = super::Divisor::new(value as usize);
            for n in (0..2000).chain([value - 1, value, (1 << 31) - 1, ((1 << 31) - 1) / value * value - 1]) {
                assert_eq!((((n * u64::from(divisor.multiplier)) >> 32) + n) >> divisor.shift, n / value);
            }
        }
    }
}
