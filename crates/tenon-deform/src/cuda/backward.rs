//! The gradients, a piece of the batch at a time; see `kernels/deform/backward.cu`.

use std::ptr::null;

use tenon_core::{DType, Exec, Layout, Region, Result, Workspace};
use tenon_cuda::operation::OnGpu;
use tenon_cuda::params::*;
use tenon_cuda::product::Product;
use tenon_cuda::tiles::{Math, TileRegions, Tiling};
use tenon_cuda::weight_gradient::{Batch, Request, WeightGradient};
use tenon_cuda::{Gpu, Launch, Limits};

use super::kernels::{BACKWARD, BACKWARD_PRODUCT};
use super::params::{BACKWARD_WIDTH, BackwardParams, ColumnParams, NARROW_BACKWARD_WIDTH, TURN_SIDE};
use super::spread::{Spread, SpreadRoute};
use crate::check::{Backward, Bands};

/// About how much the images of a piece take, and then its columns.
pub(super) const PIECE_BYTES: [usize; 2] = [64 << 20, 112 << 20];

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
    limbs: usize,
    spread: Spread,
    term_bits: u32,
    image_rows: Region,
    sums: Region,
    fixed_sums: Region,
    largest: Region,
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
        piece_bytes: [usize; 2],
        layout: &mut Layout,
    ) -> Result<Self> {
        let (shape, dtype, bands) = (&problem.conv.shape, problem.conv.input.dtype, problem.bands(32));
        // Every tap of every pixel may land on one corner.
        let term_bits = 61u32.saturating_sub(shape.image_pixels().saturating_mul(shape.taps()).ilog2()).min(52);
        let precise = dtype == DType::F64 || term_bits < 37;
        let limbs = usize::from(exec.deterministic && problem.input.is_some()) * (1 + usize::from(precise));
        let (image_values, sum_bytes) = (
            shape.input[0] * shape.input[1] * shape.channels,
            usize::from(problem.input.is_some()) * dtype.sum_type().size(),
        );
        let evenly = |count: usize, most: usize| count.div_ceil(count.div_ceil(most.max(1)).max(1));
        let spread = Spread::choose(problem, &bands, limbs > 0, limits);
        let (shifts, [spread_image_bytes, sample_bytes]) = (shape.offset_groups * shape.taps(), spread.bytes());

        let pixel_values = [shape.channels * shape.taps(), shape.output_channels];
        let most_pixels = piece_bytes[1] / ((pixel_values[0] + pixel_values[1]) * dtype.size() + shifts * sample_bytes);
        let image_bytes = (image_values * (dtype.size() + sum_bytes + 8 * limbs) + spread_image_bytes).max(1);
        let images = evenly(shape.batch, (piece_bytes[0] / image_bytes).min(most_pixels / shape.image_pixels()));
        let pixels = evenly(images * shape.image_pixels(), most_pixels);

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
                    width: if limits.image_arch >= 80 { BACKWARD_WIDTH } else { NARROW_BACKWARD_WIDTH } as usize,
                    splits: 1,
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
            limbs,
            spread: spread.reserve(problem, images, pixels * shifts, layout)?,
            term_bits,
            image_rows: layout.reserve(&[images, image_values, dtype.size()])?,
            sums: layout.reserve(&[images, image_values, sum_bytes])?,
            fixed_sums: layout.reserve(&[images, image_values, limbs, size_of::<u64>()])?,
            largest: layout.reserve(&[3, size_of::<u64>()])?,
            incoming_rows: layout.reserve(&[pixels, pixel_values[1], dtype.size()])?,
            columns: layout.reserve(&[pixels, pixel_values[0], dtype.size()])?,
            product,
            weights: WeightGradient::plan(request, limits, layout)?,
        })
    }

    pub fn spread_route(&self) -> SpreadRoute {
        self.spread.route
    }

    fn params(&self, problem: &Backward, gpu: &Gpu, workspace: &Workspace) -> BackwardParams {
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
            fixed_sums: workspace.pointer(self.fixed_sums),
            limbs: self.limbs as u32,
            term_bits: self.term_bits as i32,
            largest: workspace.pointer(self.largest),
            spread: self.spread.params(&gpu.limits(), workspace),
            has_column_gradient: self.product.is_some(),
            keeps_samples: problem.weight.is_some(),
            taps: Divisor::new(shape.taps()),
            tiles,
        }
    }

    fn pack_weights(&self, gpu: &Gpu, params: &BackwardParams) -> Result<()> {
        let (tag, launch) = match &self.product {
            Some(ColumnProduct::Tiled(tiling, _)) => (
                tiling.math.tag(),
                Launch::striding(tiling.all_column_tiles() * tiling.width * tiling.steps * STEP_CHUNKS as usize),
            ),
            Some(ColumnProduct::Plain(weights, _)) => ("f64", Launch::striding(weights.bytes / size_of::<f64>())),
            None => return Ok(()),
        };
        gpu.launch(&BACKWARD_PRODUCT, &format!("deform_pack_bands_{tag}"), launch, params)
    }

    fn multiply(&self, gpu: &Gpu, workspace: &Workspace, params: &BackwardParams) -> Result<()> {
        let pixels = params.conv.pixels as usize;
        match &self.product {
            Some(ColumnProduct::Tiled(tiling, _)) => {
                let name = format!("deform_column_gradient_{}", tiling.math.tag());
                // As many blocks as are resident at once.
                let mut launch = tiling.product_launch(&gpu.limits(), pixels);
                launch.blocks[0] = launch.blocks[0].min(gpu.limits().multiprocessors * 2 / tiling.math.passes());
                gpu.launch(&BACKWARD_PRODUCT, &name, launch, params)
            }
            Some(ColumnProduct::Plain(weights, scratch)) => {
                let (Bands { count, outputs, .. }, columns) =
                    (self.bands, self.bands.channels * params.weight.taps as usize);
                let banded = |data, width: usize| Matrix {
                    data,
                    batch_stride: width as i64,
                    row_stride: (count * width) as i64,
                    column_stride: 1,
                };
                let params = ProductParams {
                    left: banded(params.incoming_rows, outputs),
                    right: Matrix::dense(workspace.address(*weights), outputs, columns),
                    result: banded(params.conv.columns, columns),
                    batch: count as i64,
                    rows: pixels as i64,
                    columns: columns as i64,
                    depth: outputs as i64,
                    accumulate: 0,
                };
                Product { params, dtype: DType::F64, allow_tf32: false, scratch: workspace.address(*scratch) }.run(gpu)
            }
            None => Ok(()),
        }
    }
}

fn turn_launch(pixels: usize, channels: usize) -> Launch {
    Launch::blocks((pixels.div_ceil(TURN_SIDE as usize) * channels.div_ceil(TURN_SIDE as usize)).min(1 << 30))
}

impl OnGpu for Backward {
    type Plan = BackwardWork;

    fn plan(&self, exec: &Exec, limits: &Limits, layout: &mut Layout) -> Result<BackwardWork> {
        BackwardWork::new(self, exec, limits, PIECE_BYTES, layout)
    }

    fn run(&self, gpu: &Gpu, _: &Exec, work: &BackwardWork, workspace: &Workspace) -> Result<()> {
        let (shape, mut params) = (&self.conv.shape, work.params(self, gpu, workspace));
        let launch = |stage: &str, launch, params: &BackwardParams| {
            gpu.launch(&BACKWARD, &format!("deform_{stage}_{}", self.conv.input.dtype.tag()), launch, params)
        };
        let values = [
            Strided::rows(params.incoming_rows, shape.output_channels),
            Strided::rows(params.conv.columns, shape.channels * shape.taps()),
        ];
        let all_pixels = shape.batch * shape.image_pixels();
        let add_to_weights = |first: usize, pixels: usize| {
            let batch = Batch { values, rows: [pixels; 2], table: null(), count: null() };
            work.weights.add(gpu, workspace, &batch, first == 0, first + pixels == all_pixels)
        };
        if all_pixels == 0 {
            return add_to_weights(0, 0);
        }
        work.pack_weights(gpu, &params)?;
        if work.limbs > 0 {
            params.conv.pixels = all_pixels as i64;
            gpu.launch(&BACKWARD, "deform_clear_largest", Launch::blocks(1), &params)?;
            launch("find_largest", Launch::blocks(4 * gpu.limits().multiprocessors), &params)?;
        }

        for first_image in (0..shape.batch).step_by(work.images) {
            let images = work.images.min(shape.batch - first_image);
            let of_images = turn_launch(images * shape.input[0] * shape.input[1], shape.channels);
            (params.first_image, params.images) = (first_image as i64, images as i64);
            launch(if work.spread.vector == 4 { "turn_images_4" } else { "turn_images_1" }, of_images, &params)?;
            let end = (first_image + images) * shape.image_pixels();
            for first in (first_image * shape.image_pixels()..end).step_by(work.pixels) {
                let pixels = work.pixels.min(end - first);
                (params.conv.first_pixel, params.conv.pixels) = (first as i64, pixels as i64);
                launch(
                    if shape.output_channels.is_multiple_of(4) { "turn_incoming_4" } else { "turn_incoming_1" },
                    turn_launch(pixels, shape.output_channels),
                    &params,
                )?;
                work.multiply(gpu, workspace, &params)?;
                if self.reaches_samples() || self.weight.is_some() {
                    work.spread.run(self, gpu, &params)?;
                }
                add_to_weights(first, pixels)?;
            }
            if self.input.is_some() {
                launch(
                    if work.spread.vector == 4 && !params.spread.interleaved {
                        "finish_images_4"
                    } else {
                        "finish_images_1"
                    },
                    of_images,
                    &params,
                )?;
            }
        }
        Ok(())
    }
}
