//! Which route a convolution takes on a GPU, and how it is tiled.

use tenon_cuda::Limits;
use tenon_cuda::params::*;
use tenon_cuda::tiles::{MAX_BLOCK_STEPS, Math, Split, Tiling};

use tenon_cuda::params::RADIX_BITS;

use crate::check::Conv;
use crate::params::{NARROW_STEPS, NARROW_TAPS, SORT_TAPS};

/// Splitting is for layers with few rows, so its partial sums never need more.
const MAX_PARTIAL_BYTES: usize = 64 << 20;

/// What L1 holds beside the gathered rows.
const NARROW_WEIGHT_BYTES: usize = 64 << 10;

/// Plain float32 sums of more terms would drift out of the tolerance.
const MAX_PLAIN_TERMS: usize = 1 << 14;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// For enough rows to fill the GPU, with tiles `width` channels wide. `plain` does without the tensor cores.
    Staged { width: usize, plain: bool },
    /// Tensor cores, with packed weights and a reduction that can be split.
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
            let tiling = unpadded_tiling(conv, math, width);
            if tiling.groups * tiling.steps * math.slot_bytes(width) / STAGE_STEPS as usize <= NARROW_WEIGHT_BYTES {
                return Self::Narrow { width };
            }
        }

        if let Some(staged) = Self::best_staged(conv, math, limits) {
            return staged;
        }

        let whole = tiling(conv, math, 32, Split::WHOLE);
        let fewest_splits = whole.steps.div_ceil(MAX_BLOCK_STEPS);
        let possible = whole
            .candidates(
                math.widths(limits),
                map.expected_rows,
                [fewest_splits, whole.steps / STAGE_STEPS as usize],
                limits,
            )
            .filter(|tiling| {
                tiling.tiles(map.output_rows).max(tiling.weight_pack_blocks()) < 1 << 30
                    && tiling.partial_bytes(map.output_rows) <= MAX_PARTIAL_BYTES
            });
        let best = possible.min_by_key(|tiling| tiled_cycles(tiling, map.expected_rows, limits));
        best.map_or(Self::Direct, |Tiling { width, split, .. }| Self::Tiled { width, split })
    }

    fn best_staged(conv: &Conv, math: Math, limits: &Limits) -> Option<Self> {
        let (map, weights) = (&conv.gather.map, &conv.weights);
        let fills_the_gpu = unpadded_tiling(conv, math, 64).tiles(map.expected_rows) >= limits.multiprocessors;
        // Hopper's tiled kernels round float32 on its way to wgmma, which cannot be done in shared memory.
        if !fills_the_gpu || weights.group_outputs <= 32 || (limits.is_hopper() && !math.dtype().is_half()) {
            return None;
        }
        let plain = math == Math::F32 && limits.has_slow_tf32 && map.taps() * weights.group_channels <= MAX_PLAIN_TERMS;
        let cycles = |&width: &usize| {
            let tiling = unpadded_tiling(conv, math, width);
            tiling.busiest(map.expected_rows, limits) * stage_cycles(&tiling, limits)
        };
        Self::staged_widths(conv, math, limits).min_by_key(cycles).map(|width| Self::Staged { width, plain })
    }

    /// Those at which the staged kernels can run a layer at all.
    pub fn staged_widths(conv: &Conv, math: Math, limits: &Limits) -> impl Iterator<Item = usize> + use<> {
        let (narrowest, limits) = (unpadded_tiling(conv, math, 64), *limits);
        let serves = limits.image_arch >= 80
            && narrowest.steps <= MAX_BLOCK_STEPS
            && narrowest.tiles(conv.gather.map.output_rows) < 1 << 30;
        [64, 96, 128].into_iter().filter(move |&width| {
            serves
                && width * math.passes() <= 128
                && staged_ring_bytes(width, &limits) + (1 << 10) <= limits.shared_bytes
        })
    }

    /// Whether to sort the rows of a map that is not, for this one call. On scans that about halves the taps that a tile visits.
    pub fn gains_from_sorting(self, conv: &Conv, math: Math, limits: &Limits) -> bool {
        let (Self::Staged { width, .. } | Self::Tiled { width, split: Split::WHOLE }) = self else { return false };
        let (map, tiling) = (&conv.gather.map, unpadded_tiling(conv, math, width));
        let stages = tiling.tiles(map.expected_rows).saturating_mul(tiling.steps) / STAGE_STEPS as usize;
        let saved = stages.saturating_mul(stage_cycles(&tiling, limits)) / limits.multiprocessors / 2;
        let passes = map.taps().min(SORT_TAPS as usize).div_ceil(RADIX_BITS as usize);
        // Within one wave of blocks, the fullest tile sets the time.
        let waves = tiling.busiest(map.expected_rows, limits);
        !map.sorted
            && map.taps() > 1
            && waves > 2
            && saved > 10_000 + passes * (15_000 + 10 * map.output_rows / limits.multiprocessors)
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

pub(super) fn unpadded_tiling(conv: &Conv, math: Math, width: usize) -> Tiling {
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

pub(super) fn tiling(conv: &Conv, math: Math, width: usize, split: Split) -> Tiling {
    let unpadded = unpadded_tiling(conv, math, width);
    let stages = unpadded.steps.div_ceil(STAGE_STEPS as usize);
    Tiling { steps: stages * STAGE_STEPS as usize, split: split.at_most(stages), ..unpadded }
}

/// As `kStagedSlots` has it.
pub(crate) fn staged_ring_bytes(width: usize, limits: &Limits) -> usize {
    let slots = if limits.image_arch == 90 && width > 64 { 3 } else { 2 };
    slots * (TILE_ROWS as usize + width) * (STAGE_STEPS * STEP_CHUNKS * CHUNK_BYTES) as usize
}

/// What a full multiprocessor spends on one stage of one tile, as measured on a Hopper card.
fn stage_cycles(tiling: &Tiling, limits: &Limits) -> usize {
    tiling.math.passes() * if limits.is_hopper() { 5 * tiling.width + 300 } else { 10 * tiling.width + 120 }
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
