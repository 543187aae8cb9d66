//! The distance kernels' parameters. Kernels see this file as `distance_params.h`.

use std::ffi::c_void;

use tenon_cuda::params::{AnyFloats, TileParams};

/// The side of a tile of distances. Packed rows are padded to it.
pub const PAIR_TILE: u32 = 128;
/// Rows that a block packs, and that share one flag for extreme values.
pub const PACK_ROWS: u32 = 32;
/// A tile of a gradient, and how many rows of the other side it takes at a time.
pub const GRADIENT_ROWS: u32 = 64;
pub const GRADIENT_COLUMNS: u32 = 128;
pub const GRADIENT_DEPTH: u32 = 32;
/// Rows up to this wide take the gradient kernel whose threads each hold a whole row.
pub const NARROW_WIDTH: u32 = 4;

/// The most queries, and the widest rows, of the search that packs nothing.
pub const FEW_QUERIES: u32 = 8;
pub const FEW_WIDTH: u32 = 256;
/// The most tiles of points in one share of a screened search.
pub const SCREEN_SHARE_TILES: u32 = 32;
/// What a query keeps of one share: three bounds for each lane of a quad.
pub const SCREEN_BOUNDS: u32 = 12;

pub const METRIC_MANHATTAN: i32 = 1;
pub const METRIC_EUCLIDEAN: i32 = 2;
pub const METRIC_SQUARED: i32 = 3;
pub const METRIC_CHEBYSHEV: i32 = 4;
pub const METRIC_COSINE: i32 = 5;
pub const METRIC_HAMMING: i32 = 6;
pub const METRIC_NON_ZERO: i32 = 7;
pub const METRIC_POWER: i32 = 8;

/// See `check::Axes`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct BatchAxes {
    pub sizes: [i64; 6],
    pub strides: [[i64; 3]; 6],
    pub rank: i32,
    pub count: i64,
}

/// One of the caller's tensors [..., rows, columns]. The strides in `values` are those of its last two axes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Matrices {
    pub values: AnyFloats,
    pub axes: BatchAxes,
}

/// One side, packed as [batch][column][row] for distances and as [batch][row][column] for gradients.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Side {
    pub packed: *mut c_void,
    /// For each `PACK_ROWS` rows: whether a difference could overflow or underflow when squared, or is not finite.
    pub extreme: *mut u8,
    /// For cosine: each row's length.
    pub lengths: *mut f64,
    pub count: *const i32,
    pub rows: u32,
    pub padded_rows: u32,
    pub width: u32,
    pub positions: AnyFloats,
    /// For the tensor cores, each if needed: rows `pitch` apart, the same as weights, and their squared lengths.
    pub straight: *mut f32,
    pub weights: *mut c_void,
    pub squares: *mut f32,
    pub pitch: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PackParams {
    pub sources: [Matrices; 2],
    pub sides: [Side; 2],
    pub source_width: u32,
    pub row_major: bool,
    /// Whether weights have the second pass of a float32 product.
    pub split_weights: bool,
    pub metric: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PairParams {
    pub sides: [Side; 2],
    /// The arrays are the two sides' batch entries and the output.
    pub axes: BatchAxes,
    pub metric: i32,
    pub p: f64,
    pub output: AnyFloats,
    /// A search keeps [batch][query][share][k] keys and indices.
    pub keys: *mut c_void,
    pub indices: *mut u32,
    pub k: u32,
    pub shares: u32,
    pub radius: f32,
    /// Null, or for each tile whether the tensor cores left it to the direct kernel.
    pub redo: *mut u8,
    /// [batch][query][screen share][lane of a quad][3]; see `kernels/distance/screen.cu`.
    pub bounds: *mut u32,
    pub screen_shares: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct FewParams {
    pub search: PairParams,
    pub sources: [Matrices; 2],
}

/// Merges each query's lists into its first, and stores the results that were asked for.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct MergeParams {
    pub search: PairParams,
    pub distances: Matrices,
    pub indices: Matrices,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct MatchParams {
    pub forward: PairParams,
    /// Without the mutual check, its `k` is 0.
    pub reverse: PairParams,
    pub matches: AnyFloats,
    pub ratio: f64,
    pub max_distance: f64,
}

/// See `check::Gradient`. The first side is the gradient's own.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct GradientParams {
    pub sides: [Side; 2],
    pub kept: BatchAxes,
    pub summed: BatchAxes,
    pub distances: AnyFloats,
    pub incoming: AnyFloats,
    pub metric: i32,
    pub p: f64,
    /// [part][batch][row][column].
    pub partial: *mut c_void,
    pub shares: u32,
    pub parts: u32,
    pub result: Matrices,
    pub result_width: u32,
    pub tiles: TileParams,
}
