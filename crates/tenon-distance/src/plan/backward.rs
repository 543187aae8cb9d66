//! Gradients.

use tenon_cuda::tiles::{Math, Split, Tiling};
use tenon_cuda::{Launch, Limits};

use super::{STAGE_WORDS, STEP_WORDS, TILE};
use crate::check::{Backward, Gradient, Metric};
use crate::params::*;

impl Backward {
    /// Whether a thread for each element of the gradients is enough, and its sum short.
    pub(crate) fn is_small(&self) -> bool {
        let terms =
            |gradient: Gradient| gradient.summed.count().saturating_mul(self.pairs.sides[1 - gradient.side].rows());
        self.pairs.is_small()
            && self.pairs.metric != Metric::Cosine
            && self.wanted().all(|gradient| terms(gradient) <= MAX_PLAIN_TERMS as usize)
    }

    pub(crate) fn is_narrow(&self) -> bool {
        self.pairs.width() <= NARROW_WIDTH as usize
    }

    /// The product that gives this gradient, if tensor cores serve it. Its sums are carried in float32, so not too many.
    pub(crate) fn expanded(&self, gradient: &Gradient, limits: &Limits) -> Option<Tiling> {
        let other = &self.pairs.sides[1 - gradient.side];
        let serves = self.pairs.is_euclidean() && self.pairs.suits_tensor_cores(limits) && gradient.summed.count() == 1;
        (serves && other.rows() <= 1 << 16 && other.tensor.count() < 1 << 31).then(|| Tiling {
            math: Math::F32,
            groups: other.batch(),
            group_columns: self.pairs.width().next_multiple_of(4),
            steps: other.rows().next_multiple_of(STAGE_WORDS) / STEP_WORDS,
            width: TILE,
            split: Split::WHOLE,
        })
    }

    pub(crate) fn expanded_tiles(&self, gradient: &Gradient) -> usize {
        gradient.kept.count() * gradient.result.rows().div_ceil(TILE) * self.pairs.width().div_ceil(TILE)
    }

    pub(crate) fn tiles(&self, gradient: &Gradient) -> usize {
        gradient.kept.count()
            * gradient.result.rows().div_ceil(GRADIENT_ROWS as usize)
            * self.pairs.width().div_ceil(GRADIENT_COLUMNS as usize)
    }

    /// How many blocks share a tile's sum, and how many partial sums that leaves. Only a small gradient is shared, so
    /// the partial sums stay within a constant of its size.
    pub(crate) fn shares(&self, gradient: &Gradient, limits: &Limits) -> (usize, usize) {
        if self.expanded(gradient, limits).is_some() {
            let stages = self.pairs.sides[1 - gradient.side].rows().div_ceil(STAGE_WORDS);
            let shares = (limits.multiprocessors / self.expanded_tiles(gradient)).clamp(1, stages);
            return (shares, shares);
        }
        let rounds =
            gradient.summed.count() * self.pairs.sides[1 - gradient.side].rows().div_ceil(GRADIENT_DEPTH as usize);
        let (wanted, parts_each) = if self.is_narrow() { (24, Launch::THREADS / GRADIENT_ROWS) } else { (2, 1) };
        let shares = (wanted * limits.multiprocessors / self.tiles(gradient)).clamp(1, rounds.max(1));
        (shares, shares * parts_each as usize)
    }
}
