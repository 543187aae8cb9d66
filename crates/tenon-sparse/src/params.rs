//! What the host and the sparse kernels share. Kernels see this file as `sparse_params.h`.
//!
//! Arrays over axes always have four entries. A grid of fewer dimensions has leading axes of size 1.

use tenon_cuda::params::{AnyFloats, Divisor, EpilogueParams, Strided, TileParams, WeightParams};

pub const MAX_TAPS: u32 = 8192;
/// The most taps and steps of a narrow layer; see `kernels/sparse/narrow.cu`.
pub const NARROW_TAPS: u32 = 32;
pub const NARROW_STEPS: u32 = 256;
/// Rows are sorted by which of this many taps they have. More would cost a pass and save 2% of the work.
pub const SORT_TAPS: u32 = 24;

/// The terms of a piece; see `kernels/sparse/runs.cuh`.
pub const RUN_PIECE: u32 = 64;

pub const FAULT_OUTSIDE: i64 = 1;
pub const FAULT_DUPLICATE: i64 = 2;
pub const FAULT_CAPACITY: i64 = 3;
pub const FAULT_RESULT_OUTSIDE: i64 = 4;
pub const FAULT_OFFSETS: i64 = 5;
/// With the column as `other`, and the bits of its value as the first coordinate.
pub const FAULT_POINT: i64 = 6;
pub const FAULT_SAMPLE: i64 = 7;
/// Like `FAULT_POINT`, for a point that no int32 cell holds.
pub const FAULT_FAR_POINT: i64 = 8;
/// With the cloud's extent in cells as the coordinates.
pub const FAULT_WIDE_CLOUD: i64 = 9;

/// How far from the origin a voxel may be without bounds.
pub const FARTHEST_CELL: i64 = 1073741824;

/// Where the batch index starts in an octree key.
pub const OCTREE_BATCH_SHIFT: u32 = 48;

pub const REDUCE_SUM: i32 = 1;
pub const REDUCE_MEAN: i32 = 2;
pub const REDUCE_MAX: i32 = 3;

/// The contents of a report. All zero means no fault.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Fault {
    pub kind: i64,
    /// Which list of which call; see `report::Source`.
    pub source: i64,
    /// The row at fault, or the number of rows needed.
    pub row: i64,
    /// The other row of a duplicate, or the capacity.
    pub other: i64,
    /// The batch index and the four coordinates.
    pub site: [i64; 5],
    pub dimensions: i64,
    pub batch_size: i64,
    pub lowest: i64,
    pub extent: [i64; 4],
}

/// A site's key is its row-major index in the grid, so no two sites share one.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grid {
    pub batch_size: i64,
    /// 0, or the negative limit of an unbounded grid.
    pub lower: [i64; 4],
    pub extent: [i64; 4],
    pub dimensions: i64,
}

/// Through tap k, a regular layer joins output o to input `o * stride - padding + k * dilation`. A transposed
/// one joins the same pairs with the roles swapped.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Window {
    pub kernel: [Divisor; 4],
    pub stride: [i32; 4],
    pub padding: [i32; 4],
    pub dilation: [i32; 4],
    /// The taps through which an input reaches an output are this far apart.
    pub period: [i32; 4],
    /// The most outputs that an input reaches along each axis.
    pub reach: [Divisor; 4],
    pub transposed: bool,
}

/// The coordinates of some sites, and where to report a bad one.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SiteList {
    pub coordinates: Strided,
    /// Whether the coordinates are four columns without gaps, and aligned.
    pub rows_are_chunks: bool,
    /// Null means that every row is a site.
    pub count: *mut i32,
    pub capacity: u32,
    pub grid: Grid,
    pub report: *mut Fault,
    pub source: i64,
}

/// Open addressing, from keys to the lowest row that gave each. Free slots are all ones.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct HashParams {
    pub keys: *mut u64,
    pub rows: *mut u32,
    pub slots: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct IndexParams {
    pub lists: [SiteList; 2],
    pub hashes: [HashParams; 2],
}

/// See `kernels/sparse/compact.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Compaction {
    pub marks: *mut u32,
    pub totals: *mut u32,
    pub items: i64,

    /// Items for each block.
    pub span: i64,
}

/// See `kernels/sparse/runs.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct RunParams {
    pub keys: *const u64,
    pub count: u32,
    pub columns: u32,
    /// Of the pieces that a launch totals.
    pub level: i32,
    /// [slot][column], for levels 1 and 2.
    pub pieces: [*mut std::ffi::c_void; 2],
}

/// The parts of a kernel map's bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct MapView {
    pub count: *mut i32,
    /// [output row][tap]: the input row, or -1.
    pub table: *mut i32,
    /// The output rows, with those that use the same taps together. May be null.
    pub order: *mut u32,
    /// The table tile by tile, or null; see `kernels/sparse/tile_lists.cuh`.
    pub tile_taps: *mut u32,
    pub tile_rows: *mut u32,
    pub rows: u32,
    pub input_rows: u32,
    pub taps: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct MapParams {
    pub input: SiteList,
    pub output: SiteList,
    pub window: Window,
    pub hash: HashParams,
    pub map: MapView,
    pub compaction: Compaction,
    /// The most outputs that an input reaches.
    pub row_claims: u32,
    pub sort_keys: *mut u64,
    pub sort_taps: [u16; SORT_TAPS as usize],
    pub sort_tap_count: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ConvParams {
    pub map: MapView,
    pub features: Strided,
    pub epilogue: EpilogueParams,
    /// The direct kernels use only `weights`, `groups` and `group_columns`.
    pub tiles: TileParams,
    pub group_channels: u32,
    /// Chunks of a group's channels: input channels when tiled, output channels when direct.
    pub group_chunks: Divisor,
    /// When tiled, the rows of `features` are whole, adjacent and aligned chunks, this far apart.
    pub row_bytes: u32,
    /// When staged, whether `finish_by_chunks` serves.
    pub writes_chunks: bool,
    pub reduction: i32,
    pub winners: Strided,
    pub selects: bool,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PackParams {
    pub conv: ConvParams,
    pub weight: WeightParams,
    pub weight_blocks: u32,
    /// The caller's features, when the blocks after `weight_blocks` copy them to `conv.features`.
    pub loose_features: Strided,
}

/// See `kernels/sparse/voxelize.cu`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct VoxelParams {
    pub points: AnyFloats,
    pub point_rows: u32,
    pub columns: u32,
    pub offsets: Strided,
    pub origin: [f64; 4],
    pub size: [f64; 4],
    pub end: [f64; 4],
    pub has_end: bool,
    pub output: SiteList,
    /// Null for a bounded grid. Otherwise `FARTHEST_CELL` plus each axis' least cell, and then minus each one's greatest.
    pub corners: *mut u32,
    pub dropped_key: u64,
    pub keys: *mut u64,
    pub sorted_keys: *const u64,
    pub sorted_points: *const u32,
    pub start_of_point: *mut i32,
    pub rank_of_point: *mut u32,
    pub voxel_of_start: *mut i32,
    pub start_of_voxel: *mut u32,
    pub runs: RunParams,
    pub compaction: Compaction,
    pub hard: bool,
    pub max_points: u32,
    pub max_voxels: u32,
    pub reduction: i32,
    pub features: AnyFloats,
    pub voxels: AnyFloats,
    pub point_counts: Strided,
    pub point_voxels: Strided,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct DenseParams {
    pub sites: SiteList,
    pub features: AnyFloats,
    /// Strides of the batch, the channels and the four axes.
    pub dense: AnyFloats,
    pub channels: i64,
    /// Its items are the cells of the grid.
    pub compaction: Compaction,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct GlobalPoolParams {
    pub sites: SiteList,
    pub features: AnyFloats,
    pub output: AnyFloats,
    pub channels: i64,
    pub keys: *mut u64,
    pub sorted_keys: *const u64,
    pub sorted_rows: *const u32,
    /// [sample][part][channel].
    pub partial: *mut f64,
    pub parts: i64,
    pub reduction: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct MergeParams {
    pub rows: AnyFloats,
    pub sums: AnyFloats,
    /// The rows site by site, and where each site's end.
    pub order: *const u32,
    pub ends: *const u32,
    pub row_count: u32,
    pub site_count: u32,
    pub channels: u32,
    pub most_rows: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ReverseParams {
    pub map: MapView,
    pub reversed: MapView,
    /// Null, or for how many inputs each output has.
    pub input_counts: *mut u32,
}

/// The gradient of pooling through a map, or of reducing rows to their owners.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SpreadParams {
    pub reversed: MapView,
    pub owners: Strided,
    pub count: *const i32,
    pub rows: u32,
    pub outputs: u32,
    pub channels: u32,
    pub reduction: i32,
    /// See `ReduceBackward::tallies`.
    pub tallies: *mut u32,
    pub winners: Strided,
    pub features: AnyFloats,
    pub output: AnyFloats,
    pub incoming: AnyFloats,
    pub result: AnyFloats,
}

/// See `kernels/sparse/octree.cu`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct OctreeParams {
    /// For the grid of the leaves, their capacity and the report.
    pub list: SiteList,
    pub points: AnyFloats,
    pub batch_indices: Strided,
    pub point_count: *const i32,
    pub point_rows: u32,
    pub columns: u32,
    pub depth: u32,
    pub keys: *mut u64,
    pub sorted_keys: *const u64,
    pub sorted_points: *const u32,
    /// That of depth 0; each further depth has marks and totals of its own behind it.
    pub compaction: Compaction,
    pub start_of_leaf: *mut u32,
    pub runs: RunParams,
    pub occupied: Strided,
    pub counts: Strided,
    pub leaves: AnyFloats,
    pub point_leaves: Strided,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct KeyList {
    pub keys: Strided,
    pub count: *const i32,
    pub capacity: u32,
}

/// The rows are every cell, or `1 << shift` for each key of `source`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct LevelParams {
    pub sites: SiteList,
    pub source: KeyList,
    pub occupied: KeyList,
    pub every_cell: bool,
    pub all_non_empty: bool,
    pub shift: u32,
    pub depth: u32,
    pub keys: Strided,
    pub children: Strided,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct NeighborParams {
    pub map: MapView,
    pub table: Strided,
}

/// See `kernels/sparse/interpolate.cu`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct InterpolateParams {
    pub sites: SiteList,
    pub hash: HashParams,
    pub points: AnyFloats,
    pub batch_indices: Strided,
    pub point_rows: u32,
    pub channels: u32,
    /// A point has `1 << shift` corners.
    pub shift: u32,
    pub origin: f64,
    pub scale: f64,
    /// [point][corner]: the site's row, or the capacity; and its weight.
    pub rows: *mut u64,
    pub weights: *mut f64,
    /// Of the corners, sorted by those rows.
    pub runs: RunParams,
    pub sorted_corners: *const u32,
    pub features: AnyFloats,
    pub output: AnyFloats,
}
