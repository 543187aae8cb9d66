//! Convolution and pooling: which route a layer takes, its tiles and its launches.

use tenon_core::{Exec, Layout, Region, Result, Workspace};
use tenon_cuda::operation::OnGpu;
use tenon_cuda::params::*;
use tenon_cuda::tiles::{Math, TileRegions, Tiling};
use tenon_cuda::{Gpu, Launch, Limits};

use super::kernels::{DIRECT, PACK, TILED_FLOAT, TILED_HALF};
use crate::check::{Conv, Gather, Pool};
use crate::params::{ConvParams, MAX_BLOCK_STAGES, MapView, PackParams};

/// Splitting is for layers with few rows, so its partial sums never need more.
const MAX_PARTIAL_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Tensor cores, with tiles `width` channels wide and the reduction in `splits` parts.
    Tiled { width: usize, splits: usize },
    /// For float64, for groups too small to fill a tile, and for sizes beyond the tiled kernels.
    Direct,
}

impl Route {
    pub fn choose(conv: &Conv, allow_tf32: bool, limits: &Limits) -> Self {
        let tiny = conv.weights.groups > 1 && conv.weights.group_channels * conv.weights.group_outputs <= 16;
        let Some(math) = Math::of(conv.dtype(), allow_tf32).filter(|_| !tiny) else { return Self::Direct };
        let map = &conv.gather.map;
        let tilings =
            math.widths(limits).flat_map(|width| (1..=16).map(move |splits| tiling(conv, math, width, splits)));
        let possible = tilings.filter(|tiling| {
            let blocks = tiling.tiles(map.output_rows).max(tiling.weight_pack_blocks());
            let partial_bytes =
                (tiling.tiles(map.output_rows) * tiling.splits).saturating_mul(4 * TILE_ROWS as usize * tiling.width);
            let listed = (tiling.steps / STAGE_STEPS as usize).div_ceil(tiling.splits) <= MAX_BLOCK_STAGES as usize;
            blocks < 1 << 30 && listed && (tiling.splits == 1 || partial_bytes <= MAX_PARTIAL_BYTES)
        });
        let best = possible.min_by_key(|tiling| tiled_cycles(tiling, map.expected_rows, limits));
        best.map_or(Self::Direct, |Tiling { width, splits, .. }| Self::Tiled { width, splits })
    }
}

fn tiling(conv: &Conv, math: Math, width: usize, splits: usize) -> Tiling {
    let chunks = conv.gather.map.taps() * conv.weights.group_channels.div_ceil(math.chunk_elements());
    let stages = chunks.div_ceil((STAGE_STEPS * STEP_CHUNKS) as usize);
    let (groups, group_columns) = (conv.weights.groups, conv.weights.group_outputs);
    Tiling { math, groups, group_columns, steps: stages * STAGE_STEPS as usize, width, splits: splits.min(stages) }
}

/// How many blocks a multiprocessor holds, as the kernels' launch bounds promise.
fn resident_blocks(tiling: &Tiling) -> usize {
    match (tiling.math, tiling.width) {
        (Math::F32, 32) => 2,
        (Math::F32, _) | (_, 256) => 1,
        (_, 32) => 3,
        _ => 2,
    }
}

/// A rough cost, good enough to rank tilings. `examples/sparse_tilings.rs` measures what the constants are fitted to.
fn tiled_cycles(tiling: &Tiling, rows: usize, limits: &Limits) -> usize {
    let busiest = (tiling.tiles(rows) * tiling.splits).div_ceil(limits.multiprocessors);
    let (stages, product) =
        ((tiling.steps / STAGE_STEPS as usize).div_ceil(tiling.splits), 4 * tiling.width * tiling.math.passes());
    let latency = stages * (650 + product * 3 / 4) + 5000 + 10 * tiling.width;
    let throughput = stages * (350 + product) + 2000 + 10 * tiling.width;
    (busiest.div_ceil(resident_blocks(tiling)) * latency).max(busiest * throughput) + tiling.merge_cycles(rows, limits)
}

#[derive(Clone, Copy, Debug)]
pub enum ConvPlan {
    /// The output is empty.
    Nothing,
    /// With room for a copy of the features if their chunks are not whole.
    Tiled(Tiling, TileRegions, Option<Region>),
    /// With the packed weights.
    Direct(Region),
}

impl ConvPlan {
    pub fn new(conv: &Conv, allow_tf32: bool, route: Route, layout: &mut Layout) -> Result<Self> {
        let map = &conv.gather.map;
        Ok(match (route, Math::of(conv.dtype(), allow_tf32)) {
            _ if conv.gather.output.is_empty() => Self::Nothing,
            (Route::Tiled { width, splits }, Some(math)) => {
                let (tiling, chunks) =
                    (tiling(conv, math, width, splits), conv.weights.group_channels.div_ceil(math.chunk_elements()));
                // A row of one chunk is gathered element by element for less than a copy would cost.
                let copied = chunks > 1 && !has_whole_chunks(conv);
                let copy = copied
                    .then(|| layout.reserve(&[map.input_rows, conv.weights.groups, chunks, CHUNK_BYTES as usize]))
                    .transpose()?;
                Self::Tiled(tiling, tiling.reserve(layout, map.output_rows)?, copy)
            }
            _ => {
                let chunks = row_chunks(&conv.direct_params());
                Self::Direct(layout.reserve(&[
                    map.taps(),
                    conv.weights.group_channels,
                    chunks,
                    CHUNK_BYTES as usize,
                ])?)
            }
        })
    }
}

/// Whether the features' chunks are whole and adjacent, and aligned if the first is.
fn has_whole_chunks(conv: &Conv) -> bool {
    let (features, chunk) = (&conv.gather.features, CHUNK_BYTES as usize / conv.dtype().size());
    features.strides()[1] == 1
        && features.strides()[0] % chunk as isize == 0
        && conv.weights.group_channels.is_multiple_of(chunk)
}

fn base_params(gather: &Gather) -> ConvParams {
    let (map, features) = (MapView::new(&gather.map), Strided::new(&gather.features));
    ConvParams {
        map,
        features,
        epilogue: EpilogueParams::new(&gather.epilogue, &gather.output),
        ..ConvParams::default()
    }
}

/// Pooling and channelwise layers count as one group.
fn direct_params(gather: &Gather, groups: usize, group_channels: usize) -> ConvParams {
    let columns = gather.output_channels() / groups;
    ConvParams {
        tiles: TileParams { groups: groups as u32, group_columns: columns as u32, ..TileParams::default() },
        group_channels: group_channels as u32,
        group_chunks: Divisor::new(columns.div_ceil(CHUNK_BYTES as usize / gather.features.dtype.size())),
        ..base_params(gather)
    }
}

fn row_chunks(params: &ConvParams) -> usize {
    params.tiles.groups as usize * params.group_chunks.value as usize
}

fn launch_direct(gpu: &Gpu, kind: &str, gather: &Gather, params: &ConvParams) -> Result<()> {
    let name = format!("sparse_{kind}_{}", gather.features.dtype.tag());
    gpu.launch(&DIRECT, &name, Launch::striding(gather.map.output_rows * row_chunks(params)), params)
}

impl Conv {
    fn direct_params(&self) -> ConvParams {
        direct_params(
            &self.gather,
            if self.weights.is_channelwise() { 1 } else { self.weights.groups },
            self.weights.group_channels,
        )
    }

    fn pack_params(&self, conv: ConvParams) -> PackParams {
        let mut weight = WeightParams::new(&self.weights);
        if self.weights.is_channelwise() {
            // The direct kernels take such a layer as one group.
            weight.values.strides[1] = weight.values.strides[0];
        }
        PackParams { conv, weight, weight_blocks: 0, loose_features: Strided::new(&self.gather.features) }
    }

    fn run_tiled(&self, gpu: &Gpu, tiling: &Tiling, tiles: TileParams, copy: Option<usize>) -> Result<()> {
        let (map, math, dtype) = (&self.gather.map, tiling.math, self.dtype());
        let chunks = self.weights.group_channels.div_ceil(math.chunk_elements());
        let mut params = ConvParams {
            tiles,
            group_channels: self.weights.group_channels as u32,
            group_chunks: Divisor::new(chunks),
            whole_chunks: has_whole_chunks(self) && self.gather.features.address().is_multiple_of(CHUNK_BYTES as usize),
            ..base_params(&self.gather)
        };
        let mut copy_blocks = 0;
        if let Some(address) = copy {
            let padded = chunks * math.chunk_elements();
            params.features = Strided {
                data: address as _,
                strides: [(self.weights.groups * padded) as i64, 1, 0, 0],
                float32: false,
            };
            (params.group_channels, params.whole_chunks) = (padded as u32, true);
            copy_blocks = Launch::striding(map.input_rows * self.weights.groups * chunks).blocks[0];
        }
        let pack = PackParams { weight_blocks: tiling.weight_pack_blocks() as u32, ..self.pack_params(params) };
        gpu.launch(
            &PACK,
            &format!("sparse_pack_tiled_{}", math.tag()),
            Launch::blocks(tiling.weight_pack_blocks() + copy_blocks),
            &pack,
        )?;

        let (module, name) = (
            if dtype.is_half() { &TILED_HALF } else { &TILED_FLOAT },
            format!("sparse_tiled_{}_{}", math.tag(), tiling.width),
        );
        gpu.launch(module, &name, tiling.product_launch(&gpu.limits(), map.output_rows), &params)?;
        gpu.launch(module, &format!("sparse_merge_{}", dtype.tag()), tiling.merge_launch(map.output_rows), &params)
    }
}

impl OnGpu for Conv {
    type Plan = ConvPlan;

    fn plan(&self, exec: &Exec, limits: &Limits, layout: &mut Layout) -> Result<ConvPlan> {
        ConvPlan::new(self, exec.allow_tf32, Route::choose(self, exec.allow_tf32, limits), layout)
    }

    fn run(&self, gpu: &Gpu, _: &Exec, plan: &ConvPlan, workspace: &Workspace) -> Result<()> {
        match plan {
            ConvPlan::Nothing => Ok(()),
            ConvPlan::Tiled(tiling, regions, copy) => self.run_tiled(
                gpu,
                tiling,
                tiling.params(&gpu.limits(), workspace, regions),
                copy.map(|copy| workspace.address(copy)),
            ),
            ConvPlan::Direct(weights) => {
                let mut params = self.direct_params();
                params.tiles.weights = workspace.address(*weights) as _;
                let (name, chunks) =
                    (format!("sparse_pack_direct_{}", self.dtype().tag()), weights.bytes / CHUNK_BYTES as usize);
                gpu.launch(&PACK, &name, Launch::striding(chunks), &self.pack_params(params))?;
                launch_direct(
                    gpu,
                    if self.weights.is_channelwise() { "channelwise" } else { "grouped" },
                    &self.gather,
                    &params,
                )
            }
        }
    }
}

impl OnGpu for Pool {
    type Plan = ();

    fn plan(&self, _: &Exec, _: &Limits, _: &mut Layout) -> Result<()> {
        Ok(())
    }

    fn run(&self, gpu: &Gpu, _: &Exec, (): &(), _: &Workspace) -> Result<()> {
        if self.gather.output.is_empty() {
            return Ok(());
        }
        launch_direct(
            gpu,
            "pool",
            &self.gather,
            &ConvParams {
                reduction: self.reduction as i32,
                winners: Strided::optional(&self.winners),
                selects: self.selects,
                ..direct_params(&self.gather, 1, 1)
            },
        )
    }
}
