//! Running totals of voxels' points, in the order of `kernels/sparse/runs.cuh`, so that both back ends give the same bits.

use tenon_core::{Layout, Region, Result};

use crate::check::Reduction;
use crate::params::RUN_PIECE;

const PIECE: usize = RUN_PIECE as usize;
const LEVELS: usize = 3;

/// For each total, that of its single terms, of its pieces, and of its pieces of pieces.
pub struct Totals<'a> {
    reduction: Reduction,
    /// [level][total], so that the higher levels are seldom touched.
    parts: &'a mut [f64],
    count: usize,
}

/// How many parts each level holds after `seen` terms.
fn digits(seen: usize) -> [usize; LEVELS] {
    [seen % PIECE, seen / PIECE % PIECE, seen / (PIECE * PIECE)]
}

impl<'a> Totals<'a> {
    pub fn reserve(layout: &mut Layout, voxels: usize, columns: usize) -> Result<Region> {
        layout.reserve(&[LEVELS, voxels, columns, size_of::<f64>()])
    }

    pub fn new(reduction: Reduction, parts: &'a mut [f64]) -> Self {
        Self { reduction, count: parts.len() / LEVELS, parts }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// To a total that has `seen` terms.
    pub fn add(&mut self, index: usize, mut value: f64, seen: usize) {
        for (level, held) in digits(seen).into_iter().enumerate() {
            let part = &mut self.parts[level * self.count + index];
            *part = self.reduction.step(*part, value, held);
            if held + 1 != PIECE {
                return;
            }
            value = *part;
        }
    }

    pub fn result(&self, index: usize, seen: usize) -> f64 {
        let levels = (0..LEVELS).rev().filter(|&level| digits(seen)[level] > 0);
        let parts = levels.map(|level| self.parts[level * self.count + index]);
        self.reduction.result(parts.reduce(|total, part| self.reduction.step(total, part, 1)).unwrap_or(0.0), seen)
    }
}
