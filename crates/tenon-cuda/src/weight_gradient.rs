//! The host's side of `kernels/common/weight_gradient.cu`.

use tenon_core::{DType, Layout, Region, Result, Tensor, Weights, Workspace, supported};

use crate::kernels;
use crate::params::*;
use crate::tiles::Math;
use crate::{Gpu, Kernel, Launch, Limits};

/// Splitting the rows is for small weights, so its partial sums never need more.
const MAX_PARTIAL_BYTES: usize = 48 << 20;

const HALF_TILE: usize = TILE_ROWS as usize / 2;

/// What is asked for, of a layer with these weights.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// The layer's own, which give the sizes.
    pub layer: Weights,
    pub weight: Option<Weights>,
    pub bias: Option<Tensor>,
    /// How many groups make a band.
    pub band_groups: usize,
    /// An input row is [run][tap][channel], with runs of this length that divide a band. Without them, a table joins the rows.
    pub run_channels: Option<usize>,
    /// About how many come at a time.
    pub rows: usize,
    pub allow_tf32: bool,
}

/// Some rows of the output's gradient, and of the input.
pub struct Batch {
    pub values: [Strided; 2],
    pub rows: [usize; 2],
    pub table: *const i32,
    pub count: *const i32,
    /// Null, or what undoes a scaling of the input.
    pub weight_factor: *const f32,
}

#[derive(Clone, Copy, Debug)]
pub struct WeightGradient {
    request: Request,
    side: usize,
    splits: usize,
    bias_parts: usize,
    partial: Region,
    bias_partial: Region,
}

impl Request {
    fn bands(&self) -> usize {
        self.layer.groups.div_ceil(self.band_groups)
    }

    fn table_taps(&self) -> usize {
        if self.run_channels.is_none() { self.layer.taps() } else { 1 }
    }

    /// Of one group, on each side.
    fn group_widths(&self) -> [usize; 2] {
        [self.layer.group_outputs, self.layer.group_channels * (self.layer.taps() / self.table_taps())]
    }

    fn tiles(&self, side: usize) -> [usize; 2] {
        self.group_widths().map(|width| (width * self.band_groups).div_ceil(side))
    }

    /// Whether Hopper's wide kernel takes it with half a tile of outputs. TF32 is no faster there.
    fn suits_half_tiles(&self, limits: &Limits) -> bool {
        let [outputs, inputs] = self.group_widths();
        limits.is_hopper()
            && Math::of(self.layer.tensor.dtype, self.allow_tf32) == Some(Math::F32)
            && self.run_channels.is_some()
            && [outputs, inputs].iter().all(|width| width.is_multiple_of(4))
            && (33..=HALF_TILE).contains(&(outputs * self.band_groups))
            && inputs * self.band_groups > 4 * HALF_TILE
    }

    fn blocks(&self, side: usize) -> usize {
        self.table_taps() * self.bands() * self.tiles(side).iter().product::<usize>()
    }
}

impl WeightGradient {
    /// The kernels for rows that a table joins.
    pub fn load(gpu: &Gpu) -> Result<()> {
        gpu.load(kernels::WEIGHT_GRADIENT.modules())
    }

    pub fn plan(request: Request, limits: &Limits, layout: &mut Layout) -> Result<Self> {
        let (dtype, outputs) = (request.layer.tensor.dtype, request.layer.groups * request.layer.group_outputs);
        // A tile costs its loads, which grow with its side, and its products.
        let sides = [32, 64, 128].into_iter().filter(|&side| dtype != DType::F64 || side < 128);
        let side = sides.min_by_key(|&side| request.blocks(side).saturating_mul(side * (side + 192))).unwrap_or(32);
        let is_half_tile = request.suits_half_tiles(limits);
        let side = if is_half_tile { TILE_ROWS as usize } else { side };
        let blocks = if request.weight.is_some() { request.blocks(side) } else { 0 };
        supported!(blocks < 1 << 30, "the weight's gradient would take {blocks} tiles; the limit is 2^30");
        let split_bytes = blocks * side * side * dtype.sum_type().size();
        let resident = if side == 128 { 2 } else { 3 }
            - usize::from(!is_half_tile && matches!(Math::of(dtype, request.allow_tf32), Some(Math::F32) | None));
        let most = (request.rows / (16384 / side)).min(MAX_PARTIAL_BYTES / split_bytes.max(1)).max(1);
        let wanted = |waves: usize| (limits.multiprocessors * resident * waves / blocks.max(1)).clamp(1, most);
        // In cycles: the busiest multiprocessor's stages, and the partial sums' way to memory and back.
        let cost = |&splits: &usize| {
            let block = request.rows / splits * side * dtype.size() / 12 + 3000;
            (blocks * splits).div_ceil(limits.multiprocessors).max(resident) * block + splits * split_bytes / 800
        };
        // Taps differ in how many rows have them, so a table needs several waves of blocks to even out.
        let splits = if request.run_channels.is_none() {
            wanted(3)
        } else {
            (wanted(1)..=wanted(5)).min_by_key(cost).unwrap_or(1)
        };
        let bias_parts = (request.rows / 32).min((1 << 17) / outputs.max(1)).clamp(1, 1024);
        Ok(Self {
            request,
            side,
            splits,
            bias_parts,
            partial: layout.reserve(&[splits, split_bytes])?,
            bias_partial: layout.reserve(&[request.bias.is_some().into(), bias_parts, outputs, size_of::<f64>()])?,
        })
    }

    fn params(&self, workspace: &Workspace, batch: &Batch) -> OuterParams {
        let request = &self.request;
        let chunk = CHUNK_BYTES as usize / request.layer.tensor.dtype.size();
        let side = |index: usize| {
            let (values, width) = (batch.values[index], request.group_widths()[index]);
            let (channels, span) = (width * request.layer.groups, width * request.band_groups);
            let sizes = [channels, span, values.strides[0].unsigned_abs() as usize];
            OuterSide {
                values,
                rows: batch.rows[index] as u32,
                channels: channels as u32,
                span: span as u32,
                tiles: request.tiles(self.side)[index] as u32,
                whole_chunks: values.strides[1] == 1
                    && (0..1 << 30).contains(&values.strides[0])
                    && (values.data as usize).is_multiple_of(CHUNK_BYTES as usize)
                    && sizes.iter().all(|size| size.is_multiple_of(chunk)),
            }
        };
        OuterParams {
            sides: [side(0), side(1)],
            table: batch.table,
            count: batch.count,
            table_taps: request.table_taps() as u32,
            bands: request.bands() as u32,
            band_groups: request.band_groups as u32,
            side: self.side as u32,
            splits: self.splits as u32,
            partial: workspace.pointer(self.partial),
            run_channels: Divisor::new(request.run_channels.unwrap_or(1)),
            accumulate: false,
            weight: request.weight.as_ref().map(WeightParams::new).unwrap_or_default(),
            weight_factor: batch.weight_factor,
            bias: AnyFloats::optional(&request.bias),
            bias_partial: workspace.pointer(self.bias_partial),
            bias_parts: self.bias_parts as u32,
        }
    }

    fn multiply(&self, gpu: &Gpu, params: &OuterParams) -> Result<()> {
        let (request, arch) = (&self.request, gpu.limits().image_arch);
        let dtype = request.layer.tensor.dtype;
        let (math, blocks) =
            (Math::of(dtype, request.allow_tf32), Launch::blocks(request.blocks(self.side) * self.splits));
        let plain_rows = params.table.is_null() && params.sides.iter().all(|side| side.whole_chunks);
        if let Some(math) = math.filter(|_| {
            gpu.limits().is_hopper() && dtype == DType::F32 && self.side == TILE_ROWS as usize && plain_rows
        }) {
            let outputs = if request.suits_half_tiles(&gpu.limits()) { HALF_TILE } else { self.side };
            let launch = Launch { shared_bytes: math.pipe_bytes(&gpu.limits(), outputs), ..blocks };
            return gpu.launch(
                &kernels::WIDE_WEIGHT_GRADIENT.of(format_args!("{}_{outputs}", math.tag())),
                launch,
                params,
            );
        }
        let slots = if arch >= 80 { OUTER_SLOTS } else { OLD_OUTER_SLOTS } as usize;
        let shared_bytes = slots * 2 * (OUTER_STAGE_BYTES as usize / self.side) * (self.side + OUTER_PADDING as usize);
        let kernel = kernels::WEIGHT_GRADIENT.of(format_args!("{}_{}", math.map_or(dtype.tag(), Math::tag), self.side));
        gpu.launch(&kernel, Launch { shared_bytes, ..blocks }, params)
    }

    /// Takes in a batch, which may be empty. After the `last`, the gradients are written.
    pub fn add(&self, gpu: &Gpu, workspace: &Workspace, batch: &Batch, first: bool, last: bool) -> Result<()> {
        let (request, params) = (&self.request, OuterParams { accumulate: !first, ..self.params(workspace, batch) });
        let dtype = request.layer.tensor.dtype;
        let launch = |kernel: &Kernel<OuterParams>, launch| gpu.launch(kernel, launch, &params);
        if let Some(weight) = &request.weight {
            self.multiply(gpu, &params)?;
            if last {
                // Outputs share their index arithmetic, if that is most of the work and there are enough of them.
                let count = weight.tensor.count();
                let outputs = if request.layer.group_outputs.is_multiple_of(4) && count >= 1 << 18 && self.splits <= 8 {
                    4
                } else {
                    1
                };
                launch(
                    &kernels::WEIGHT_GRADIENT_MERGE.of(format_args!("{outputs}_{}", dtype.sum_type().tag())),
                    Launch::striding(count / outputs),
                )?;
            }
        }
        if let Some(bias) = &request.bias {
            launch(&kernels::BIAS_GRADIENT.of(dtype.tag()), Launch::striding(self.bias_parts * bias.count()))?;
            if last {
                launch(&kernels::BIAS_GRADIENT_MERGE, Launch::striding(32 * bias.count()))?;
            }
        }
        Ok(())
    }
}
