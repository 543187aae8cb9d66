//! Which fused kernel a tiling takes, how that is launched, and what it costs.

use tenon_cuda::params::*;
use tenon_cuda::tiles::{Math, Tiling};
use tenon_cuda::{Launch, Limits};

/// As `kernels/deform/fused.cuh` has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FusedForm {
    /// A warp multiplies one strip of pixels.
    Plain,
    /// The same in fewer registers, where Hopper has tiles for a second resident block.
    Crowded,
    /// A warp multiplies two strips.
    TwoStrips,
    /// See `kernels/deform/fused_wide.cuh`.
    Teams,
}

impl FusedForm {
    pub fn of(tiling: &Tiling, pixels: usize, limits: &Limits) -> Self {
        let crowds = limits.is_hopper() && tiling.math.passes() * tiling.width == 128;
        if crowds && tiling.busiest(pixels, limits) > 1 {
            Self::Crowded
        } else {
            Self::usual(tiling.math, tiling.width, limits)
        }
    }

    fn usual(math: Math, width: usize, limits: &Limits) -> Self {
        match width {
            _ if math.warp_strips(width, limits) == 2 => Self::TwoStrips,
            256 if limits.is_ampere_class() => Self::Teams,
            _ => Self::Plain,
        }
    }

    /// On a multiprocessor, as the registers allow with so many sums for a pixel.
    fn resident_blocks(self, sums: usize) -> usize {
        if self == Self::TwoStrips { 4 - sums / 64 } else { 1 + usize::from(sums <= 64 || self == Self::Crowded) }
    }

    /// Its dynamic shared memory.
    pub fn shared_bytes(self, math: Math, width: usize, limits: &Limits) -> usize {
        let header = PIPE_HEADER_BYTES as usize;
        let ring_of_steps = header + (math.pipe_bytes(limits, width) - header) / STAGE_STEPS as usize;
        match self {
            Self::Plain => math.pipe_bytes(limits, width),
            Self::Crowded | Self::TwoStrips => ring_of_steps,
            Self::Teams => ring_of_steps + (2 * TILE_ROWS * STEP_CHUNKS * CHUNK_BYTES) as usize,
        }
    }

    pub fn launch(self, tiling: &Tiling, pixels: usize, limits: &Limits) -> Launch {
        // A cluster's sums take the place of the weights.
        let sums = usize::from(tiling.split.clustered) * TILE_ROWS as usize * tiling.width * size_of::<f32>();
        Launch {
            threads: BLOCK_THREADS / tiling.math.warp_strips(tiling.width, limits),
            shared_bytes: self.shared_bytes(tiling.math, tiling.width, limits).max(PIPE_HEADER_BYTES as usize + sums),
            ..tiling.product_launch(limits, pixels)
        }
    }
}

/// Those that have fused kernels which fit the device.
pub fn fused_widths(math: Math, limits: &Limits) -> impl Iterator<Item = usize> + use<> {
    let limits = *limits;
    math.compiled_widths().filter(move |&width| {
        FusedForm::usual(math, width, &limits).shared_bytes(math, width, &limits) + math.operator_shared_bytes()
            <= limits.shared_bytes
    })
}

/// A rough cost, good enough to rank tilings. `examples/deform_tilings.rs` measures what the constants are fitted to.
pub(super) fn fused_cycles(tiling: &Tiling, slab_chunks: usize, pixels: usize, limits: &Limits) -> usize {
    let (busiest, sums) = (tiling.busiest(pixels, limits), tiling.math.passes() * tiling.width);
    // Narrow slabs have more samples to locate in a step, and scatter its loads. Of a block's time, a percentage is
    // waiting, which the blocks that are resident together share.
    let (step, waiting) = if limits.is_hopper() {
        (400 + 1200 / slab_chunks + 5 * sums / 2, 25)
    } else {
        (600 + 1600 / slab_chunks + 5 * sums, 45)
    };
    let block = tiling.steps.div_ceil(tiling.split.parts) * step + 2000 + 10 * tiling.width;
    let rounds = busiest.div_ceil(FusedForm::of(tiling, pixels, limits).resident_blocks(sums));
    block * (waiting * rounds + (100 - waiting) * busiest) / 100 + tiling.merge_cycles(pixels, limits)
}
