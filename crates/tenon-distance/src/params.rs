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

/// A float32 sum of this many terms of one sign is within 1.6e-5; a longer one is compensated.
pub const MAX_PLAIN_TERMS: u32 = 256;
/// The neighbours that one round of a tiled search finds.
pub const ROUND_NEIGHBOURS: u32 = 128;
/// The points of a leaf and the children of a node, and the levels of nodes over 2^31 points.
pub const TREE_FAN: u32 = 32;
pub const TREE_LEVELS: u32 = 6;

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
    /// From one batch entry's count to the next.
    pub count_stride: i64,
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
    /// How many neighbours earlier rounds found, and for each query the key and the index of the last.
    pub found: i64,
    pub last_found: *mut u64,
}

/// For kernels that read the rows where they lie.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct InPlaceParams {
    pub pairs: PairParams,
    pub sources: [Matrices; 2],
    /// How many lanes share a pair of a small matrix.
    pub team_lanes: u32,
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

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SmallGradientParams {
    pub gradient: GradientParams,
    pub sources: [Matrices; 2],
}

/// See `kernels/distance/tree.cuh`. The counts are those of one cloud.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct TreeParams {
    pub leaves: *mut c_void,
    pub nodes: *mut c_void,
    pub leaf_count: u32,
    pub node_count: u32,
    pub levels: u32,
    /// Each level's first node, and then their number.
    pub starts: [u32; 7],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct BuildParams {
    pub source: Matrices,
    pub side: Side,
    pub clouds: i64,
    pub grids: *mut c_void,
    /// A grid has two to this power of cells along an axis.
    pub axis_bits: u32,
    pub keys: *mut u64,
    /// The rows of all clouds, by their keys.
    pub order: *const u32,
    pub tree: TreeParams,
    pub level: u32,
}

/// See `kernels/distance/search.cu`. Every result is optional, the lists of `rows.pairs` too.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SearchParams {
    pub rows: InPlaceParams,
    pub tree: TreeParams,
    pub distances: Matrices,
    pub indices: Matrices,
    pub k: i64,
    /// That, or fewer where there are fewer points.
    pub kept: u32,
    /// A long list's places for each warp of the launch.
    pub list_keys: *mut c_void,
    pub list_numbers: *mut u32,
    pub room: u64,
    /// Whether the rest applies.
    pub is_index: bool,
    pub radius: f64,
    pub labels: *const i64,
    /// Of each query's results, or first their number.
    pub offsets: *mut u64,
}

/// An index's points; see `kernels/distance/index.cu`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Store {
    /// [cloud][row][dimension].
    pub points: *mut c_void,
    /// [cloud][row]: the index that the caller knows it by.
    pub labels: *mut u64,
    pub next_labels: *mut u64,
    pub rows: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct IndexParams {
    pub clouds: i64,
    pub dimensions: u32,
    pub old: Store,
    /// What is written.
    pub store: Store,
    pub source: Matrices,
    pub added: Side,
    /// A removal's box, and its range of clouds.
    pub corners: [[f64; 3]; 2],
    pub removes_inside: bool,
    pub chosen: [i64; 2],
    /// For each cloud, how many points stay and how many go.
    pub tallies: *mut u32,
    pub keys: *mut u64,
    pub order: *const u32,
    /// The labels to look up.
    pub wanted: *const u64,
    pub wanted_each: i64,
}
