//! The deformable kernels' parameters. Kernels see this file as `deform_params.h`. Pairs are (height, width).

use std::ffi::c_void;

use tenon_cuda::params::{AnyFloats, Divisor, EpilogueParams, Strided, TileParams, WeightParams};

/// Rows of zeros above a plane: two, so that there is a whole 2x2 block of them.
pub const BORDER_TOP: u32 = 2;
/// Of a plane in shared memory: the chunks of a pixel, and the most threads. With one chunk there is no gain.
pub const RESIDENT_CHUNKS: usize = 2;
pub const RESIDENT_THREADS: u32 = 448;
/// The packed routes keep every row and column below this, to split offsets without conversion instructions.
pub const MAX_PACKED_EXTENT: u32 = 1048576;
/// Channels that one thread of the columns route samples at one position.
pub const COLUMN_CHANNELS: u32 = 16;

/// See `kernels/deform/planes.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct PlaneParams {
    pub data: *mut c_void,
    /// Of the input, without the border.
    pub height: u32,
    pub width: u32,
    /// Pixels in a row, border included.
    pub pitch: Divisor,
    pub plane_pixels: u32,
    pub pixel_bytes: u32,
    /// A slab has `1 << slab_shift` chunks.
    pub slab_shift: u32,
    /// In an image.
    pub slabs: Divisor,
    pub segment_channels: u32,
    pub segment_slabs: Divisor,
}

/// The output pixels of one launch, and the window that each reads.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct WindowParams {
    pub pixels: u32,
    pub image_pixels: Divisor,
    /// In front of an image's last strip, which has all the columns that they leave.
    pub full_strips: u32,
    pub strip_pixels: Divisor,
    pub full_strip: Divisor,
    pub last_strip: Divisor,
    pub taps: Divisor,
    pub kernel_width: Divisor,
    pub stride: [u32; 2],
    pub pad: [u32; 2],
    pub dilation: [u32; 2],
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ConvParams {
    pub planes: PlaneParams,
    pub window: WindowParams,
    pub offset: Strided,
    pub mask: Strided,
    /// From one of their channels to the next.
    pub offset_bytes: i64,
    pub mask_bytes: i64,
    /// Whether either is float32 beside a half type.
    pub mixed_types: bool,
    /// The depthwise kernel uses only `weights`.
    pub tiles: TileParams,
    /// Slabs in a run.
    pub repeat: Divisor,
    /// From a run's first slab to its last.
    pub repeat_chunks: u32,
    /// The steps that four units take, and the units that each step of a stage finishes.
    pub table_steps: u32,
    pub step_units: [u32; 2],
    /// Runs in a weight group.
    pub runs: u32,
    pub offset_group_runs: Divisor,
    pub epilogue: EpilogueParams,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ResidentParams {
    pub conv: ConvParams,
    pub input: Strided,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct PackParams {
    pub conv: ConvParams,
    pub input: Strided,
    pub weight: Strided,
    /// Each input channel is packed this many times, once for each output of a depthwise layer.
    pub multiplier: Divisor,
    pub weight_blocks: u32,
    pub planes: u32,
    pub plane_blocks: Divisor,
}

/// See `kernels/deform/columns.cu`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ColumnParams {
    pub input: Strided,
    pub weight: Strided,
    pub offset: Strided,
    pub mask: Strided,
    pub epilogue: EpilogueParams,
    pub columns: *mut c_void,
    pub weights: *mut c_void,
    pub sums: *mut c_void,
    pub first_pixel: i64,
    pub pixels: i64,
    pub output_channels: i64,
    pub group_channels: i64,
    pub offset_groups: i64,
    pub offset_group_channels: i64,
    pub input_size: [i64; 2],
    pub output_size: [i64; 2],
    pub kernel: [i64; 2],
    pub stride: [i64; 2],
    pub pad: [i64; 2],
    pub dilation: [i64; 2],
}

/// Columns of a tile of the samples' gradient, on Hopper.
pub const BACKWARD_WIDTH: u32 = 128;
/// On the Ampere-class path, where three blocks of two strips a warp beat two wider ones by a fifth.
pub const AMPERE_BACKWARD_WIDTH: u32 = 64;
/// Before sm_80, where a block has too little shared memory for more.
pub const NARROW_BACKWARD_WIDTH: u32 = 32;
/// Pixels and channels of a tile that changes layout.
pub const TURN_SIDE: u32 = 64;
/// The most taps whose samples a block sorts, and its shared memory beside their gradients.
pub const SPREAD_TAPS: u32 = 9;
pub const SPREAD_FIXED_BYTES: u32 = 25088;
/// The samples of a cell that lie side by side. A 3×3 kernel has nine to a cell on average, and rarely more than this.
pub const CELL_SLOTS: u32 = 16;
/// The samples that a thread enters in their cells.
pub const LINK_BATCH: u32 = 3;
/// Of a block that walks cells. They differ in length, and a block lasts as long as its longest.
pub const WALK_THREADS: u32 = 64;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct SpreadParams {
    /// The lanes that share a sample.
    pub team: u32,
    /// The images and their sums are [plane][pixel][channel], and the columns [pixel][run][tap][channel].
    pub plane_channels: Divisor,
    pub run_channels: Divisor,
    /// From one pixel of a plane to the next.
    pub plane_pitch: u32,
    /// Whether a pixel's sums are [element of a vector][vector], which makes scalar atomics adjacent.
    pub interleaved: bool,
    /// How a launch's cells or tiles are numbered. A part is a slice of a cell's channels, or some of a tile's taps.
    pub parts: Divisor,
    pub offset_groups: Divisor,
    pub columns: Divisor,
    /// Of cells, or of output pixels.
    pub image_rows: Divisor,
    /// See `kernels/deform/backward_tiles.cu`: the first output pixel's place in the piece.
    pub first_row: u32,
    pub first_column: u32,
    /// See `kernels/deform/cell_lists.cuh`. Heads and slots are [image][cell][offset group], and products [part][link].
    pub heads: *mut c_void,
    pub slots: *mut u32,
    pub lists: u32,
    pub links: *mut c_void,
    pub products: *mut c_void,
    /// The links that each warp of the walk looks through.
    pub warp_links: u32,
}

/// Images that lie this far apart in the batch share a scale, so that the workspace does not grow with it.
pub const SCALED_IMAGES: u32 = 1024;
/// What a block searches at a time.
pub const SEARCH_VALUES: u32 = 16384;

/// See `kernels/deform/backward_scales.cuh`. Sizes are float32 bits.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ColumnScales {
    pub weight_factor: f32,
    pub largest_weight: u32,
    pub largest_mask: u32,
    pub largest_incoming: [u32; SCALED_IMAGES as usize],
}

/// A tensor as slices, whose other axes are in the order of memory and merged where they can be.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SearchParams {
    pub values: Strided,
    pub sizes: [i64; 4],
    pub blocks: u32,
}

/// See `kernels/deform/backward_ordered.cu`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct OrderedParams {
    /// [image][cell][offset group].
    pub heads: *mut u32,
    pub lists: i64,
    pub links: *mut c_void,
    pub pixel_samples: Divisor,
}

/// See `kernels/deform/backward.cu`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BackwardParams {
    pub conv: ColumnParams,
    pub weight: WeightParams,
    pub incoming: Strided,
    pub grad_input: Strided,
    pub grad_offset: Strided,
    pub grad_mask: Strided,
    pub first_image: i64,
    pub images: i64,
    pub channels: u32,
    pub band_groups: u32,
    pub band_channels: Divisor,
    pub band_outputs: u32,
    /// The images, and the pixels' incoming gradient, with the channels last.
    pub image_rows: *mut c_void,
    pub incoming_rows: *mut c_void,
    /// The images' gradient, in the type of the sums.
    pub sums: *mut c_void,
    /// Null unless the columns are float16.
    pub scales: *mut ColumnScales,
    /// Of the incoming gradient, the weight and the mask.
    pub searches: [SearchParams; 3],
    pub ordered: OrderedParams,
    pub spread: SpreadParams,
    /// See `kernels/deform/backward_pieces.cu`: the blocks for the cells' lists, the searches and the images.
    pub list_blocks: u32,
    pub search_blocks: u32,
    pub image_blocks: u32,
    /// Whether the images' channels can be taken four at a time.
    pub channels_in_fours: bool,
    pub has_column_gradient: bool,
    pub keeps_samples: bool,
    pub taps: Divisor,
    pub tiles: TileParams,
}

/// Channels that one thread reads at one point.
pub const POINT_CHANNELS: u32 = 4;
/// Channels of one pixel of the input's gradient that one thread stores.
pub const POINT_RUN: u32 = 8;

/// See `kernels/deform/points_ordered.cu`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PointBins {
    /// Each point's bin, and once they are sorted, its number as well.
    pub keys: *mut u64,
    pub order: *const u32,
    pub starts: *mut u32,
    pub points: u32,
    /// A bin is `1 << shift` pixels high or wide.
    pub shifts: [u32; 2],
    /// Down and across an image, and in all.
    pub counts: [u32; 2],
    pub total: u32,
}

/// See `kernels/deform/points.cu`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PointParams {
    pub input: Strided,
    pub points: Strided,
    /// In a backward call, the incoming gradient.
    pub output: AnyFloats,
    pub grad_input: Strided,
    pub grad_points: Strided,
    /// Of the input's gradient: `grad_input` itself, unless that has a half type.
    pub sums: Strided,
    pub batch: i64,
    pub size: [i64; 2],
    pub bins: PointBins,
    pub channels: u32,
    pub count: u32,
    pub patch: [u32; 2],
    /// The size of a whole-number coordinate, or 0 for a float.
    pub whole_bytes: u32,
}
