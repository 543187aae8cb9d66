//! Which route a call takes on a GPU, how it is tiled, and its workspace. Needs no GPU.

mod backward;
mod nearest;

use tenon_core::DType;
use tenon_cuda::Limits;
use tenon_cuda::params::{STAGE_STEPS, STEP_CHUNKS};
use tenon_cuda::tiles::Math;

use crate::check::{Metric, Pairs};
use crate::params::PAIR_TILE;
pub use nearest::{Route, SearchPlan, TiledPlan};

pub const TILE: usize = PAIR_TILE as usize;
pub const STEP_WORDS: usize = 4 * STEP_CHUNKS as usize;
pub const STAGE_WORDS: usize = STAGE_STEPS as usize * STEP_WORDS;

/// The padding of fewer costs little.
const MIN_SMALL_BATCH: usize = 16;

impl Pairs {
    /// Whether tensor cores pay for these rows, and the error bounds of `kernels/distance/expanded.cuh` hold.
    pub(crate) fn suits_tensor_cores(&self, limits: &Limits) -> bool {
        let fits = Math::F32.pipe_bytes(limits, TILE) <= limits.shared_bytes;
        let rows = self.sides.map(|side| side.rows());
        let tiles = self.batch().saturating_mul(rows[0].div_ceil(TILE) * rows[1].div_ceil(TILE));
        self.real() == DType::F32
            && limits.image_arch >= 80
            && fits
            && (32..=1024).contains(&self.width())
            && rows.iter().all(|&rows| rows >= TILE / 2)
            && (1..1 << 28).contains(&tiles)
    }

    /// Whether this is a batch of matrices so small that their tiles would be mostly padding.
    pub(crate) fn is_small(&self) -> bool {
        let rows = |padding: usize| -> usize {
            self.sides.iter().map(|side| side.batch().saturating_mul(side.rows().next_multiple_of(padding)) / 2).sum()
        };
        self.batch() >= MIN_SMALL_BATCH && rows(TILE) / 4 >= rows(1)
    }

    pub(crate) fn is_bytes(&self) -> bool {
        self.sides[0].tensor.dtype == DType::U8
    }

    pub(crate) fn is_euclidean(&self) -> bool {
        matches!(self.metric, Metric::Euclidean | Metric::Squared)
    }
}
