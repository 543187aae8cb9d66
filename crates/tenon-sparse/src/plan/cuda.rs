//! Which route a convolution takes on a GPU, how it is tiled, and its workspace.

use tenon_core::{Exec, Layout, Region, Result};
use tenon_cuda::Limits;
use tenon_cuda::params::*;
use tenon_cuda::tiles::{MAX_BLOCK_STEPS, Math, Split, TileRegions, Tiling};

use crate::check::Conv;
use crate::params::{NARROW_STEPS, NARROW_TAPS};

/// Splitting is for layers with few rows, so its partial sums never need more.
const MAX_PARTIAL_BYTES: usize = 64 << 20;

/// What L1 holds beside the gathered rows.
const NARROW_WEIGHT_BYTES: usize = 64 << 10;

/// The kernels take a row's pitch in 32 bits of bytes.
const MAX_PITCH: usize = 1 << 29;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Tensor cores, with tiles `width` channels wide.
    Tiled { width: usize, split: Split },
    /// The same with warps that work alone, for many rows and few weights. `width` is 16 or 32.
    Narrow { width: usize },
    /// For float64, for groups too small to fill a tile, and for sizes beyond the other kernels.
    Direct,
}

impl Route {
    pub fn choose(conv: &Conv, allow_tf32: bool, limits: &Limits) -> Self {
        let (weights, map) = (&conv.weights, &conv.gather.map);
        let tiny = weights.groups > 1 && weights.group_channels * weights.group_outputs <= 16;
        let Some(math) = Math::of(conv.dtype(), allow_tf32).filter(|_| !tiny) else { return Self::Direct };
        let width = weights.group_outputs.next_power_of_two().max(16);
        // Within one wave of blocks, a warp that waits for its own weights is no faster.
        let crowded = map.expected_rows > 3 * limits.multiprocessors * TILE_ROWS as usize;
        if crowded && width <= 32 && Self::narrow_serves(conv, limits) {
            let tiling = narrow_tiling(conv, math, width);
            if tiling.groups * tiling.steps * math.slot_bytes(width) / STAGE_STEPS as usize <= NARROW_WEIGHT_BYTES {
                return Self::Narrow { width };
            }
        }

        let whole = tiling(conv, math, 32, Split::WHOLE);
        let fewest_splits = whole.steps.div_ceil(MAX_BLOCK_STEPS);
        let possible = whole
            .candidates(map.expected_rows, fewest_splits, whole.steps / STAGE_STEPS as usize, limits)
            .filter(|tiling| {
                tiling.tiles(map.output_rows).max(tiling.weight_pack_blocks()) < 1 << 30
                    && tiling.partial_bytes(map.output_rows) <= MAX_PARTIAL_BYTES
            });
        let best = possible.min_by_key(|tiling| tiled_cycles(tiling, map.expected_rows, limits));
        best.map_or(Self::Direct, |Tiling { width, split, .. }| Self::Tiled { width, split })
    }

    /// Whether the narrow kernels can run a layer at all.
    pub fn narrow_serves(conv: &Conv, limits: &Limits) -> bool {
        let taps = conv.gather.map.taps();
        limits.image_arch >= 80
            && taps <= NARROW_TAPS as usize
            && taps * group_chunks(conv) <= (NARROW_STEPS * STEP_CHUNKS) as usize
    }
}

/// Of one group's input channels.
pub(crate) fn group_chunks(conv: &Conv) -> usize {
    conv.weights.group_channels.div_ceil(CHUNK_BYTES as usize / conv.dtype().size())
}

fn narrow_tiling(conv: &Conv, math: Math, width: usize) -> Tiling {
    let steps = (conv.gather.map.taps() * group_chunks(conv)).div_ceil(STEP_CHUNKS as usize);
    Tiling {
        math,
        groups: conv.weights.groups,
        group_columns: conv.weights.group_outputs,
        steps,
        width,
        split: Split::WHOLE,
    }
}

fn tiling(conv: &Conv, math: Math, width: usize, split: Split) -> Tiling {
    let unpadded = narrow_tiling(conv, math, width);
    let stages = unpadded.steps.div_ceil(STAGE_STEPS as usize);
    Tiling { steps: stages * STAGE_STEPS as usize, split: split.at_most(stages), ..unpadded }
}

/// How many blocks a multiprocessor holds, as the kernels' launch bounds promise.
fn resident_blocks(tiling: &Tiling, limits: &Limits) -> usize {
    let portable = match (tiling.math, tiling.width) {
        (Math::F32, 32) => 2,
        (Math::F32, _) | (_, 256) => 1,
        (_, 32) => 3,
        _ => 2,
    };
    portable + usize::from(limits.is_hopper() && tiling.width <= 64 && (tiling.math, tiling.width) != (Math::F32, 32))
}

/// A rough cost, good enough to rank tilings. `examples/sparse_tilings.rs` measures what the constants are fitted to.
fn tiled_cycles(tiling: &Tiling, rows: usize, limits: &Limits) -> usize {
    let busiest = tiling.busiest(rows, limits);
    let (stages, product) =
        ((tiling.steps / STAGE_STEPS as usize).div_ceil(tiling.split.parts), 4 * tiling.width * tiling.math.passes());
    let latency = stages * (650 + product * 3 / 4) + 5000 + 10 * tiling.width;
    let throughput = stages * (350 + product) + 2000 + 10 * tiling.width;
    (busiest.div_ceil(resident_blocks(tiling, limits)) * latency).max(busiest * throughput)
        + tiling.merge_cycles(rows, limits)
}

#[derive(Clone, Copy, Debug)]
pub struct TiledWork {
    pub narrow: bool,
    pub tiling: Tiling,
    pub regions: TileRegions,
    /// For the features as whole, aligned chunks.
    pub copy: Option<Region>,
}

#[derive(Clone, Copy, Debug)]
pub enum ConvPlan {
    /// The output is empty.
    Nothing,
    Tiled(TiledWork),
    /// With the packed weights.
    Direct(Region),
}

impl ConvPlan {
    pub fn new(conv: &Conv, exec: &Exec, route: Route, layout: &mut Layout) -> Result<Self> {
        let (map, weights) = (&conv.gather.map, &conv.weights);
        let (narrow, tiling) = match (route, Math::of(conv.dtype(), exec.allow_tf32)) {
            _ if conv.gather.output.is_empty() => return Ok(Self::Nothing),
            (Route::Tiled { width, split }, Some(math)) => (false, tiling(conv, math, width, split)),
            (Route::Narrow { width }, Some(math)) => (true, narrow_tiling(conv, math, width)),
            _ => {
                let key = [conv.dtype() as usize, weights.groups, weights.group_outputs, 0, 0, 0];
                return layout.keep(&[conv.direct_weight_chunks(), CHUNK_BYTES as usize], key).map(Self::Direct);
            }
        };
        let copy = (!exec.allocates_workspace() || !has_aligned_chunks(conv))
            .then(|| layout.reserve(&[map.input_rows, weights.groups, group_chunks(conv), CHUNK_BYTES as usize]))
            .transpose()?;
        Ok(Self::Tiled(TiledWork {
            narrow,
            tiling,
            regions: tiling.keep(layout, map.output_rows, narrow.into())?,
            copy,
        }))
    }
}

/// Whether the features' chunks are whole, adjacent and aligned.
pub(crate) fn has_aligned_chunks(conv: &Conv) -> bool {
    let (strides, chunk) = (conv.gather.features.strides(), CHUNK_BYTES as usize / conv.dtype().size());
    strides[1] == 1
        && conv.gather.features.address().is_multiple_of(CHUNK_BYTES as usize)
        && usize::try_from(strides[0]).is_ok_and(|pitch| pitch < MAX_PITCH && pitch.is_multiple_of(chunk))
        && conv.weights.group_channels.is_multiple_of(chunk)
}
