//! Which route a convolution takes on a GPU, how it is tiled, and its workspace. Needs no GPU.

use tenon_core::{DType, Layout, Region, Result};
use tenon_cuda::Limits;
use tenon_cuda::params::{CHUNK_BYTES, STEP_CHUNKS};
use tenon_cuda::product::Product;
use tenon_cuda::tiles::{MAX_BLOCK_STEPS, Math, Split, TileRegions, Tiling};

use super::fused::{fused_cycles, fused_widths};
use crate::check::Shape;
use crate::params::{BORDER_TOP, MAX_PACKED_EXTENT, RESIDENT_CHUNKS};

/// Scratch that grows with the batch is cut into pieces of about this size.
const PIECE_BYTES: usize = 128 << 20;

/// The packed kernels index with 32 bits, and need room to round up.
const MAX_PACKED_INDEX: usize = 1 << 29;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Sampling and product in one kernel, with tiles `width` channels wide.
    Fused {
        width: usize,
        split: Split,
    },
    Depthwise,
    /// Depthwise with one output a channel, from planes that fit in shared memory.
    Resident,
    /// Bounded column buffers and a plain product: for float64, and for sizes beyond the packed kernels.
    Columns,
}

impl Route {
    pub fn choose(shape: &Shape, dtype: DType, allow_tf32: bool, limits: &Limits) -> Self {
        let Some(math) = Math::of(dtype, allow_tf32) else { return Self::Columns };
        // Past a few outputs for each input channel, tensor cores beat packing that channel again for each.
        if shape.is_depthwise() && shape.group_output_channels() <= 8 && Planes::depthwise(shape, math).fit(shape) {
            return if gains_from_residence(shape, math, limits) { Self::Resident } else { Self::Depthwise };
        }
        let planes = Planes::fused(shape, math);
        if !planes.fit(shape) || planes.steps(shape) > MAX_BLOCK_STEPS {
            return Self::Columns;
        }
        let pixels = planes.images_at_once(shape) * shape.image_pixels();
        let whole = planes.tiling(shape, math, 32, Split::WHOLE);
        let tilings = whole.candidates(fused_widths(math, limits), pixels, [1, whole.steps / planes.repeat], limits);
        let best = tilings.min_by_key(|tiling| fused_cycles(tiling, planes.slab_chunks, pixels, limits));
        best.map_or(Self::Columns, |Tiling { width, split, .. }| Self::Fused { width, split })
    }
}

/// Whether the resident route can run a depthwise layer, and has a plane for each multiprocessor.
fn gains_from_residence(shape: &Shape, math: Math, limits: &Limits) -> bool {
    let planes = Planes::resident(shape, math);
    shape.group_output_channels() == 1
        && planes.segment_channels > math.chunk_elements()
        && planes.shared_bytes(shape) <= limits.shared_bytes
        && shape.batch.saturating_mul(planes.slabs) >= limits.multiprocessors
}

/// The packed copy of the input; see `kernels/deform/planes.cuh`.
#[derive(Clone, Copy, Debug)]
pub struct Planes {
    pub segment_channels: usize,
    pub segment_slabs: usize,
    pub slab_chunks: usize,
    /// In an image.
    pub slabs: usize,
    pub repeat: usize,
    pub multiplier: usize,
    pub rows: usize,
    pub pitch: usize,
}

impl Planes {
    fn fused(shape: &Shape, math: Math) -> Self {
        let planes = Self::new(shape, math, shape.segment_channels(), 1);
        // Two slabs to a run halve the samples to locate; more would push the run's pixels out of L1.
        let paired = planes.slab_chunks == STEP_CHUNKS as usize && planes.segment_slabs.is_multiple_of(2);
        Self { repeat: if paired { 2 } else { 1 }, ..planes }
    }

    fn depthwise(shape: &Shape, math: Math) -> Self {
        let multiplier = shape.group_output_channels().max(1);
        Self::new(shape, math, shape.offset_group_channels() * multiplier, multiplier)
    }

    fn resident(shape: &Shape, math: Math) -> Self {
        Self::with_slabs(shape, math, [shape.offset_group_channels(), RESIDENT_CHUNKS], 1)
    }

    fn new(shape: &Shape, math: Math, segment_channels: usize, multiplier: usize) -> Self {
        let chunks = segment_channels.div_ceil(math.chunk_elements());
        // Wide slabs gather faster, and are worth a third more chunks of padding.
        let slab_chunks = [4, 2].into_iter().find(|&slab| 3 * chunks.next_multiple_of(slab) <= 4 * chunks).unwrap_or(1);
        Self::with_slabs(shape, math, [segment_channels, slab_chunks], multiplier)
    }

    fn with_slabs(shape: &Shape, math: Math, [segment_channels, slab_chunks]: [usize; 2], multiplier: usize) -> Self {
        let segment_slabs = segment_channels.div_ceil(math.chunk_elements() * slab_chunks);
        Self {
            segment_channels,
            segment_slabs,
            slab_chunks,
            slabs: shape.channels * multiplier / segment_channels * segment_slabs,
            repeat: 1,
            multiplier,
            rows: shape.input[0] + BORDER_TOP as usize + 1,
            pitch: shape.input[1].next_multiple_of(4) + 2,
        }
    }

    /// The order of the channels, which the weights follow.
    fn order(&self) -> usize {
        self.segment_channels
    }

    pub fn plane_pixels(&self) -> usize {
        self.rows * self.pitch
    }

    /// For one plane and its widened weights.
    pub fn shared_bytes(&self, shape: &Shape) -> usize {
        (self.plane_pixels() + 2 * shape.taps()).saturating_mul(self.slab_chunks * CHUNK_BYTES as usize)
    }

    fn image_chunks(&self) -> usize {
        self.plane_pixels().saturating_mul(self.slabs * self.slab_chunks)
    }

    /// An upper bound on the blocks of one image, and on its pixels.
    fn image_items(&self, shape: &Shape) -> usize {
        let blocks_across = self.slabs.max(shape.output_channels.div_ceil(32) + shape.groups);
        shape.image_pixels().saturating_mul(blocks_across.div_ceil(64))
    }

    /// Whether one image is within the packed kernels' indices.
    fn fit(&self, shape: &Shape) -> bool {
        let weights = (shape.output_channels + 256 * shape.groups).saturating_mul(self.steps(shape)) / 64;
        let indices =
            [self.image_chunks() / 4, self.image_items(shape), weights, (self.slabs * 4).saturating_mul(shape.taps())];
        shape.largest_extent() < MAX_PACKED_EXTENT as usize && indices.iter().all(|&index| index < MAX_PACKED_INDEX)
    }

    /// Evenly sized pieces of the batch.
    fn images_at_once(&self, shape: &Shape) -> usize {
        let most =
            (PIECE_BYTES / CHUNK_BYTES as usize / self.image_chunks()).min(MAX_PACKED_INDEX / self.image_items(shape));
        shape.batch.div_ceil(shape.batch.div_ceil(most.max(1)).max(1))
    }

    fn steps(&self, shape: &Shape) -> usize {
        (self.slabs / shape.groups * self.slab_chunks).saturating_mul(shape.taps()).div_ceil(STEP_CHUNKS as usize)
    }

    fn tiling(&self, shape: &Shape, math: Math, width: usize, split: Split) -> Tiling {
        let steps = self.steps(shape);
        let split = split.at_most(steps / self.repeat);
        Tiling { math, groups: shape.groups, group_columns: shape.group_output_channels(), steps, width, split }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum PackedKernel {
    Fused(Tiling, TileRegions),
    /// These two have their packed weights.
    Depthwise(Region),
    Resident(Region),
}

#[derive(Clone, Copy, Debug)]
pub struct PackedWork {
    pub planes: Planes,
    pub region: Region,
    /// How many images are packed at a time.
    pub images: usize,
    pub kernel: PackedKernel,
}

#[derive(Clone, Copy, Debug)]
pub struct ColumnWork {
    /// How many pixels are sampled at a time.
    pub pixels: usize,
    pub weights: Region,
    pub columns: Region,
    pub sums: Region,
    pub product_scratch: Region,
}

#[derive(Clone, Copy, Debug)]
pub enum Work {
    /// The output is empty.
    Nothing,
    Packed(PackedWork),
    Columns(ColumnWork),
}

impl Work {
    pub fn new(shape: &Shape, dtype: DType, allow_tf32: bool, route: Route, layout: &mut Layout) -> Result<Self> {
        Ok(match (route, Math::of(dtype, allow_tf32)) {
            _ if shape.batch == 0 || shape.output_channels == 0 => Self::Nothing,
            (Route::Columns, _) | (_, None) => Self::Columns(column_work(shape, dtype, layout)?),
            (_, Some(math)) => Self::Packed(packed_work(shape, math, route, layout)?),
        })
    }
}

fn packed_work(shape: &Shape, math: Math, route: Route, layout: &mut Layout) -> Result<PackedWork> {
    let (planes, is_resident) = match route {
        Route::Depthwise => (Planes::depthwise(shape, math), false),
        Route::Resident => (Planes::resident(shape, math), true),
        _ => (Planes::fused(shape, math), false),
    };
    let images = planes.images_at_once(shape);
    let region = layout.reserve(&[(!is_resident).into(), images, planes.image_chunks(), CHUNK_BYTES as usize])?;
    let kernel = if let Route::Fused { width, split } = route {
        let tiling = planes.tiling(shape, math, width, split);
        PackedKernel::Fused(tiling, tiling.keep(layout, images * shape.image_pixels(), planes.order())?)
    } else {
        let chunks = [planes.slabs, shape.taps(), planes.slab_chunks, CHUNK_BYTES as usize];
        let weights =
            layout.keep(&chunks, [math.dtype() as usize, planes.slabs, planes.slab_chunks, 0, 0, planes.order()])?;
        if is_resident { PackedKernel::Resident(weights) } else { PackedKernel::Depthwise(weights) }
    };
    Ok(PackedWork { planes, region, images, kernel })
}

fn column_work(shape: &Shape, dtype: DType, layout: &mut Layout) -> Result<ColumnWork> {
    let size = dtype.sum_type().size();
    let weights =
        layout.keep(&[shape.output_channels, shape.group_channels(), shape.taps(), size], [size, 0, 0, 0, 0, 0])?;
    let pixel_values = shape.channels.saturating_mul(shape.taps()).saturating_add(shape.output_channels);
    // cuBLAS is fastest on rows that are a multiple of 16 bytes long.
    let pixels = (PIECE_BYTES / size / pixel_values / 8 * 8).clamp(1, shape.batch * shape.image_pixels());
    Ok(ColumnWork {
        pixels,
        weights,
        columns: layout.reserve(&[shape.channels, shape.taps(), pixels, size])?,
        sums: layout.reserve(&[shape.output_channels, pixels, size])?,
        product_scratch: layout.reserve(&[Product::SCRATCH_BYTES])?,
    })
}
