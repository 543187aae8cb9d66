//! The gradients, a piece of the batch at a time; see `kernels/deform/backward.cu`.

use std::ptr::{null, null_mut};

use tenon_core::{DType, Exec, Layout, Region, Result, Workspace};
use tenon_cuda::OnGpu;
use tenon_cuda::params::*;
use tenon_cuda::product::Product;
use tenon_cuda::tiles::{Math, Split, TileRegions, Tiling};
use tenon_cuda::weight_gradient::{Batch, Request, WeightGradient};
use tenon_cuda::{Family, Gpu, Launch, Limits};

use super::kernels;
use super::ordered::Ordered;
use super::scales::searches;
use super::spread::{Spread, SpreadRoute, slot_chunks, unlink_blocks};
use crate::check::{Backward, Bands};
use crate::params::{
    AMPERE_BACKWARD_WIDTH, BACKWARD_WIDTH, BackwardParams, ColumnParams, ColumnScales, NARROW_BACKWARD_WIDTH, TURN_SIDE,
};

/// About how much a piece's images and columns take. Each piece costs an H100 some 25 µs in launches that start and drain.
pub(super) const PIECE_BYTES: usize = 288 << 20;

/// What the columns get of a piece however large an image is.
pub(super) const fn least_column_bytes(piece_bytes: usize) -> usize {
    piece_bytes / 8 * 3
}

fn product_width(limits: &Limits) -> u32 {
    match limits.image_arch {
        _ if limits.is_ampere_class() => AMPERE_BACKWARD_WIDTH,
        90 => BACKWARD_WIDTH,
        _ => NARROW_BACKWARD_WIDTH,
    }
}

#[derive(Clone, Copy, Debug)]
enum ColumnProduct {
    Tiled(Tiling, TileRegions),
    /// With the weights, and cuBLAS's scratch.
    Plain(Region, Region),
}

#[derive(Clone, Copy, Debug)]
pub struct BackwardWork {
    bands: Bands,
    images: usize,
    pixels: usize,
    spread: Spread,
    ordered: Option<Ordered>,
    image_rows: Region,
    sums: Region,
    scales: Region,
    incoming_rows: Region,
    columns: Region,
    product: Option<ColumnProduct>,
    weights: WeightGradient,
}

impl BackwardWork {
    pub fn new(
        problem: &Backward,
        exec: &Exec,
        limits: &Limits,
        piece_bytes: usize,
        layout: &mut Layout,
    ) -> Result<Self> {
        let (shape, dtype, bands) = (&problem.conv.shape, problem.conv.input.dtype, problem.bands(32));
        let ordered = exec.deterministic && problem.input.is_some();
        let evenly = |count: usize, most: usize| count.div_ceil(count.div_ceil(most.max(1)).max(1));
        let spread = Spread::choose(problem, &bands, ordered, limits);
        let (image_values, sum_bytes) =
            (spread.image_values(shape), usize::from(problem.input.is_some()) * dtype.sum_type().size());
        let shifts = shape.offset_groups * shape.taps();
        let [spread_image_bytes, sample_bytes] =
            [0, 1].map(|part| spread.bytes()[part] + usize::from(ordered) * Ordered::bytes(&problem.conv)[part]);

        let pixel_values = [shape.channels * shape.taps(), shape.output_channels];
        let pixel_bytes = (pixel_values[0] + pixel_values[1]) * dtype.size() + shifts * sample_bytes;
        let image_bytes = image_values * (dtype.size() + sum_bytes) + spread_image_bytes;
        let images = evenly(
            shape.batch,
            piece_bytes / pixel_bytes.saturating_mul(shape.image_pixels()).saturating_add(image_bytes),
        );
        let column_bytes = piece_bytes.saturating_sub(images * image_bytes).max(least_column_bytes(piece_bytes));
        let pixels = evenly(images * shape.image_pixels(), column_bytes / pixel_bytes);

        let columns = bands.channels * shape.taps();
        let product = match Math::of(dtype, exec.allow_tf32) {
            _ if !problem.reaches_samples() => None,
            Some(math) => {
                let stages =
                    bands.outputs.div_ceil(math.chunk_elements() * (STAGE_STEPS * STEP_CHUNKS) as usize).max(1);
                let steps = stages * STAGE_STEPS as usize;
                let tiling = Tiling {
                    math,
                    groups: bands.count,
                    group_columns: columns,
                    steps,
                    width: product_width(limits) as usize,
                    split: Split::WHOLE,
                };
                Some(ColumnProduct::Tiled(tiling, tiling.reserve(layout, pixels)?))
            }
            None => Some(ColumnProduct::Plain(
                layout.reserve(&[shape.output_channels, columns, dtype.size()])?,
                layout.reserve(&[Product::SCRATCH_BYTES])?,
            )),
        };
        let request = Request {
            layer: problem.conv.weights(),
            weight: problem.weight_view(),
            bias: problem.bias,
            band_groups: bands.groups,
            run_channels: Some(spread.run_channels),
            rows: pixels,
            allow_tf32: exec.allow_tf32,
        };
        Ok(Self {
            bands,
            images,
            pixels,
            spread: spread.reserve(problem, images, pixels * shifts, layout)?,
            ordered: ordered.then(|| Ordered::reserve(&problem.conv, images, pixels * shifts, layout)).transpose()?,
            image_rows: layout.reserve(&[images, image_values, dtype.size()])?,
            sums: layout.reserve(&[images, image_values, sum_bytes])?,
            scales: layout.reserve(&[(dtype == DType::F16).into(), size_of::<ColumnScales>()])?,
            incoming_rows: layout.reserve(&[pixels, pixel_values[1], dtype.size()])?,
            columns: layout.reserve(&[pixels, pixel_values[0], dtype.size()])?,
            product,
            weights: WeightGradient::plan(request, limits, layout)?,
        })
    }

    pub fn spread_route(&self) -> SpreadRoute {
        self.spread.route
    }

    fn params(&self, problem: &Backward, workspace: &Workspace) -> BackwardParams {
        let (conv, shape) = (&problem.conv, &problem.conv.shape);

        let mut columns = ColumnParams { columns: workspace.pointer(self.columns), ..ColumnParams::new(conv) };
        let mut tiles = TileParams::default();
        match &self.product {
            Some(ColumnProduct::Tiled(tiling, regions)) => tiles = tiling.params(workspace, regions),
            Some(ColumnProduct::Plain(weights, _)) => columns.weights = workspace.pointer(*weights),
            None => {}
        }
        BackwardParams {
            conv: columns,
            weight: WeightParams::new(&conv.weights()),
            incoming: Strided::new(&conv.output),
            grad_input: Strided::optional(&problem.input),
            grad_offset: Strided::optional(&problem.offset),
            grad_mask: Strided::optional(&problem.mask),
            first_image: 0,
            images: 0,
            channels: shape.channels as u32,
            band_groups: self.bands.groups as u32,
            band_channels: Divisor::new(self.bands.channels),
            band_outputs: self.bands.outputs as u32,
            image_rows: workspace.pointer(self.image_rows),
            incoming_rows: workspace.pointer(self.incoming_rows),
            sums: workspace.pointer(self.sums),
            scales: workspace.pointer(self.scales),
            searches: if self.scales.bytes > 0 { searches(problem) } else { Default::default() },
            ordered: Default::default(),
            spread: self.spread.params(shape, workspace),
            list_blocks: 0,
            search_blocks: 0,
            image_blocks: 0,
            channels_in_fours: self.spread.vector == 4,
            has_column_gradient: self.product.is_some(),
            keeps_samples: problem.weight.is_some(),
            taps: Divisor::new(shape.taps()),
            tiles,
        }
    }

    /// Packs the weights, empties the cells' lists and clears the scales.
    fn start(&self, gpu: &Gpu, params: &BackwardParams) -> Result<()> {
        let (tag, items) = match &self.product {
            Some(ColumnProduct::Tiled(tiling, _)) => (tiling.math.tag(), tiling.weight_chunks()),
            Some(ColumnProduct::Plain(weights, _)) => ("f64", weights.bytes / size_of::<f64>()),
            None => ("f32", 0),
        };
        let launch = Launch::striding(items.max(slot_chunks(&params.spread)).max(self.scales.bytes / 4));
        gpu.launch(&kernels::BAND_WEIGHTS.of(tag), launch, params)
    }

    fn multiply(&self, gpu: &Gpu, workspace: &Workspace, params: &BackwardParams) -> Result<()> {
        let pixels = params.conv.pixels as usize;
        match &self.product {
            Some(ColumnProduct::Tiled(tiling, _)) => {
                // As many blocks as are resident at once.
                let limits = &gpu.limits();
                let (mut launch, strips) =
                    (tiling.product_launch(limits, pixels), tiling.math.warp_strips(tiling.width, limits));
                let resident = 2 + strips as usize - tiling.math.passes();
                launch.blocks[0] = launch.blocks[0].min(limits.multiprocessors * resident);
                launch.threads /= strips;
                gpu.launch(&kernels::COLUMN_GRADIENT.of(tiling.math.tag()), launch, params)
            }
            Some(ColumnProduct::Plain(weights, scratch)) => {
                let (Bands { count, outputs, .. }, columns) =
                    (self.bands, self.bands.channels * params.weight.taps as usize);
                let banded = |data, width: usize| Matrix {
                    data,
                    batch_stride: width as i64,
                    row_stride: (count * width) as i64,
                };
                let params = ProductParams {
                    left: banded(params.incoming_rows, outputs),
                    right: Matrix::dense(workspace.address(*weights), outputs, columns),
                    result: banded(params.conv.columns, columns),
                    batch: count as i64,
                    rows: pixels as i64,
                    columns: columns as i64,
                    depth: outputs as i64,
                };
                Product { params, dtype: DType::F64, allow_tf32: false, scratch: workspace.address(*scratch) }.run(gpu)
            }
            None => Ok(()),
        }
    }
}

fn turn_blocks(pixels: usize, channels: usize) -> usize {
    (pixels.div_ceil(TURN_SIDE as usize) * channels.div_ceil(TURN_SIDE as usize)).min(1 << 29)
}

impl OnGpu for Backward {
    type Plan = BackwardWork;

    fn plan(&self, exec: &Exec, limits: &Limits, layout: &mut Layout) -> Result<BackwardWork> {
        BackwardWork::new(self, exec, limits, PIECE_BYTES, layout)
    }

    fn run(&self, gpu: &Gpu, _: &Exec, work: &BackwardWork, workspace: &Workspace) -> Result<()> {
        let (shape, mut params) = (&self.conv.shape, work.params(self, workspace));
        let launch = |family: &Family<BackwardParams>, blocks: usize, params: &BackwardParams| {
            gpu.launch(&family.of(self.conv.input.dtype.tag()), Launch::blocks(blocks), params)
        };
        let values = [
            Strided::rows(params.incoming_rows, shape.output_channels),
            Strided::rows(params.conv.columns, shape.channels * shape.taps()),
        ];
        let all_pixels = shape.batch * shape.image_pixels();
        let scales = params.scales;
        let add_to_weights = |first: usize, pixels: usize| {
            // It is the scales' first field.
            let weight_factor = if pixels > 0 { scales.cast_const().cast() } else { null() };
            let batch = Batch { values, rows: [pixels; 2], table: null(), count: null(), weight_factor };
            work.weights.add(gpu, workspace, &batch, first == 0, first + pixels == all_pixels)
        };
        if all_pixels == 0 {
            return add_to_weights(0, 0);
        }
        work.start(gpu, &params)?;

        let spreads = self.reaches_samples() || self.weight.is_some();
        for first_image in (0..shape.batch).step_by(work.images) {
            let images = work.images.min(shape.batch - first_image);
            let of_images = turn_blocks(images * shape.input[0] * shape.input[1], shape.channels);
            (params.first_image, params.images) = (first_image as i64, images as i64);
            let (start, end) = (first_image * shape.image_pixels(), (first_image + images) * shape.image_pixels());
            for first in (start..end).step_by(work.pixels) {
                let pixels = work.pixels.min(end - first);
                let lists = if spreads { work.spread.link_blocks(shape, pixels) } else { 0 };
                let opened = if first == start && spreads { of_images } else { 0 };
                let closed = if first + pixels == end && self.input.is_some() { of_images } else { 0 };
                (params.conv.first_pixel, params.conv.pixels) = (first as i64, pixels as i64);
                let searched = if first == 0 { params.searches.iter().map(|search| search.blocks).sum() } else { 0 };
                [params.list_blocks, params.search_blocks, params.image_blocks] =
                    [lists as u32, searched, opened as u32];
                let blocks = lists + searched as usize + opened + turn_blocks(pixels, shape.output_channels);
                launch(&kernels::OPEN_PIECE, blocks, &params)?;
                work.multiply(gpu, workspace, &params)?;
                if work.product.is_some() && work.bands.groups > 1 {
                    let blocks = Launch::striding(pixels * work.bands.count).blocks[0];
                    launch(&kernels::SEPARATE_GROUPS, blocks, &params)?;
                }
                if let Some(ordered) = &work.ordered {
                    ordered.run(&self.conv, work.spread.vector, gpu, workspace, &params)?;
                }
                if spreads {
                    let sums = if work.ordered.is_some() { null_mut() } else { params.sums };
                    work.spread.run(self, gpu, &BackwardParams { sums, ..params })?;
                }
                if first + pixels == all_pixels {
                    // No piece follows that would need them emptied.
                    params.spread.lists = 0;
                }
                let lists = unlink_blocks(lists, &params.spread);
                [params.list_blocks, params.image_blocks] = [lists as u32, closed as u32];
                let publishes_factor = first == 0 && !scales.is_null();
                launch(&kernels::CLOSE_PIECE, (lists + closed).max(publishes_factor.into()), &params)?;
                add_to_weights(first, pixels)?;
            }
        }
        Ok(())
    }
}
