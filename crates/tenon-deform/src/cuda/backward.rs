//! The gradients, a piece of the batch at a time; see `kernels/deform/backward.cu`.

use std::ptr::{null, null_mut};

use tenon_core::{DType, Exec, Layout, Region, Result, Workspace, gcd};
use tenon_cuda::operation::OnGpu;
use tenon_cuda::params::*;
use tenon_cuda::product::Product;
use tenon_cuda::tiles::{Math, TileRegions, Tiling};
use tenon_cuda::weight_gradient::{Batch, Request, WeightGradient};
use tenon_cuda::{Gpu, Launch, Limits};

use super::kernels::{BACKWARD, BACKWARD_CELLS, BACKWARD_PRODUCT};
use super::params::{BACKWARD_WIDTH, BackwardParams, ColumnParams, NARROW_BACKWARD_WIDTH, TURN_SIDE};
use crate::check::{Backward, Bands};

/// About how much the images of a piece take, and then its columns.
const PIECE_BYTES: [usize; 2] = [64 << 20, 112 << 20];

#[derive(Clone, Copy, Debug)]
enum ColumnProduct {
    Tiled(Tiling, TileRegions),
    /// With the weights, and cuBLAS's scratch.
    Plain(Region, Region),
}

/// For spreading cell by cell.
#[derive(Clone, Copy, Debug)]
struct Cells {
    /// In an image.
    lists: usize,
    slices: usize,
    heads: Region,
    links: Region,
    slopes: Region,
}

#[derive(Clone, Copy, Debug)]
pub struct BackwardWork {
    bands: Bands,
    images: usize,
    pixels: usize,
    limbs: usize,
    /// Channels that a lane takes at a time, and the lanes that share a sample.
    vector: usize,
    team: usize,
    cells: Option<Cells>,
    /// Whether the sums of the input's gradient are float32, and added to four at a time.
    in_fours: bool,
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
        let vector = if gcd(bands.channels, shape.offset_group_channels()).is_multiple_of(4) { 4 } else { 1 };
        let (shifts, lists) =
            (shape.offset_groups * shape.taps(), (shape.input[0] + 1) * (shape.input[1] + 1) * shape.offset_groups);
        let in_fours = vector == 4 && limbs == 0 && dtype != DType::F64 && image_values > 0;
        // For narrow offset groups the lists cost more than the atomics that they save. Every piece walks all the lists
        // of its image, so an image of many pieces would take quadratic time.
        let by_cells = in_fours
            && shape.image_pixels().saturating_mul(shape.channels * shape.taps() * dtype.size()) <= 16 * PIECE_BYTES[1]
            && shape.offset_group_channels() >= 32
            && lists.saturating_mul(shape.offset_group_channels()) < 1 << 31;
        let team =
            (shape.offset_group_channels() / vector).next_power_of_two().min(if by_cells { 16 } else { 32 / vector });
        let slices = shape.offset_group_channels().div_ceil(vector * team);

        let pixel_values = [shape.channels * shape.taps(), shape.output_channels];
        let pixel_bytes = (pixel_values[0] + pixel_values[1]) * dtype.size()
            + usize::from(by_cells) * shifts * (1 + slices) * CHUNK_BYTES as usize;
        let (most_pixels, image_bytes) =
            (piece_bytes[1] / pixel_bytes, image_values * (dtype.size() + sum_bytes + 8 * limbs) + 4 * lists);
        let images = evenly(shape.batch, (piece_bytes[0] / image_bytes).min(most_pixels / shape.image_pixels()));
        let pixels = evenly(images * shape.image_pixels(), most_pixels);
        let has_slopes = problem.offset.is_some() || problem.mask.is_some();
        let mut reserve_cells = || -> Result<_> {
            let (heads, links) = (
                layout.reserve(&[images, lists, size_of::<u32>()])?,
                layout.reserve(&[pixels, shifts, CHUNK_BYTES as usize])?,
            );
            Ok(Cells {
                lists,
                slices,
                heads,
                links,
                slopes: layout.reserve(&[has_slopes.into(), slices, links.bytes])?,
            })
        };
        let cells = by_cells.then(&mut reserve_cells).transpose()?;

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
            gathers: false,
            rows: pixels,
            allow_tf32: exec.allow_tf32,
        };
        Ok(Self {
            bands,
            images,
            pixels,
            limbs,
            vector,
            team,
            cells,
            in_fours,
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

    fn params(&self, problem: &Backward, gpu: &Gpu, workspace: &Workspace) -> BackwardParams {
        let (conv, shape) = (&problem.conv, &problem.conv.shape);
        let [heads, links, slopes] =
            self.cells.map(|cells| [cells.heads, cells.links, cells.slopes]).unwrap_or_default();
        let output = Strided::rows(workspace.pointer(self.columns), shape.channels * shape.taps());
        let mut columns = ColumnParams {
            columns: output.data,
            epilogue: EpilogueParams { output, ..EpilogueParams::default() },
            ..ColumnParams::new(conv)
        };
        let mut tiles = TileParams::default();
        match &self.product {
            Some(ColumnProduct::Tiled(tiling, regions)) => tiles = tiling.params(&gpu.limits(), workspace, regions),
            Some(ColumnProduct::Plain(weights, _)) => columns.weights = workspace.pointer(*weights),
            None => {}
        }
        let vector_atomics = gpu.limits().image_arch >= 90 && self.in_fours;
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
            team: self.team as u32,
            interleaved: self.vector == 4 && !vector_atomics,
            has_column_gradient: self.product.is_some(),
            keeps_samples: problem.weight.is_some(),
            heads: workspace.pointer(heads),
            lists: (heads.bytes / size_of::<u32>()) as u32,
            links: workspace.pointer(links),
            slopes: workspace.pointer(slopes),
            slices: self.cells.map_or(0, |cells| cells.slices as u32),
            taps: Divisor::new(shape.taps()),
            tiles,
        }
    }

    fn pack_weights(&self, gpu: &Gpu, params: &BackwardParams) -> Result<()> {
        let (tag, launch) = match &self.product {
            Some(ColumnProduct::Tiled(tiling, _)) => (tiling.math.tag(), Launch::blocks(tiling.weight_pack_blocks())),
            Some(ColumnProduct::Plain(weights, _)) => ("f64", Launch::striding(weights.bytes / size_of::<f64>())),
            None => return Ok(()),
        };
        gpu.launch(&BACKWARD_PRODUCT, &format!("deform_pack_bands_{tag}"), launch, params)
    }

    /// From the samples' gradient to those of the input, the offset and the mask; and the samples, for the weight's.
    fn spread(&self, problem: &Backward, gpu: &Gpu, params: &BackwardParams) -> Result<()> {
        let (shape, tag, pixels) = (&problem.conv.shape, problem.conv.input.dtype.tag(), params.conv.pixels as usize);
        let (shifts, blocks) =
            (shape.offset_groups * shape.taps(), |teams: usize| (teams * self.team).div_ceil(Launch::THREADS as usize));
        let Some(cells) = self.cells else {
            return gpu.launch(
                &BACKWARD,
                &format!("deform_spread_{}_{tag}", self.vector),
                Launch::blocks(blocks(pixels) * shifts),
                params,
            );
        };
        let launch = |stage: &str, launch, params: &BackwardParams| {
            gpu.launch(&BACKWARD_CELLS, &format!("deform_{stage}_{tag}"), launch, params)
        };
        if params.conv.first_pixel == 0 {
            launch(
                "unlink_samples",
                Launch::striding(params.lists as usize),
                &BackwardParams { slopes: null_mut(), ..*params },
            )?;
        }
        launch("link_samples", Launch::striding(pixels * shifts), params)?;
        launch("walk_cell", Launch::blocks(blocks(params.images as usize * cells.lists * cells.slices)), params)?;
        launch("unlink_samples", Launch::striding(pixels * shifts), params)
    }

    fn multiply(&self, gpu: &Gpu, workspace: &Workspace, params: &BackwardParams) -> Result<()> {
        let pixels = params.conv.pixels as usize;
        match &self.product {
            Some(ColumnProduct::Tiled(tiling, _)) => {
                let name = format!("deform_column_gradient_{}", tiling.math.tag());
                gpu.launch(&BACKWARD_PRODUCT, &name, tiling.product_launch(&gpu.limits(), pixels), params)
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
        let values = [Strided::rows(params.incoming_rows, shape.output_channels), params.conv.epilogue.output];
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
            launch("turn_images", of_images, &params)?;
            let end = (first_image + images) * shape.image_pixels();
            for first in (first_image * shape.image_pixels()..end).step_by(work.pixels) {
                let pixels = work.pixels.min(end - first);
                (params.conv.first_pixel, params.conv.pixels) = (first as i64, pixels as i64);
                launch("turn_incoming", turn_launch(pixels, shape.output_channels), &params)?;
                work.multiply(gpu, workspace, &params)?;
                if self.reaches_samples() || self.weight.is_some() {
                    work.spread(self, gpu, &params)?;
                }
                add_to_weights(first, pixels)?;
            }
            if self.input.is_some() {
                launch("finish_images", of_images, &params)?;
            }
        }
        Ok(())
    }
}
