//! A block of distances, from differences: in registers where that is accurate, and otherwise pair by pair in float64.

use std::ops::Range;
use std::slice::ChunksExactMut;

use pulp::{Simd, WithSimd};

use tenon_core::cpu::{Isa, Real, Threads};
use tenon_core::workspace::Slices;
use tenon_core::{Exec, Layout, Region, Result};

use super::pair::{carefully, is_doubtful};
use crate::check::{Metric, Pairs};
use crate::pack::cpu::{Packed, packed_width, reserve};

pub const ROWS: usize = 64;
pub const COLUMNS: usize = 256;
const TILE_ROWS: usize = 4;

#[derive(Debug)]
pub struct BlockPlan {
    pub threads: Threads,
    /// Rows in a panel of the second side.
    pub panel: usize,
    /// With one block of rows, the second side is used once, so each task packs its own columns while they are in cache.
    pub streams: bool,
    sides: [Region; 2],
    scratch: Region,
}

impl BlockPlan {
    pub fn new(pairs: &Pairs, exec: &Exec, layout: &mut Layout) -> Result<Self> {
        let panel = if pairs.metric == Metric::Hamming { 1 } else { exec.isa.panel_for(pairs.real()) };
        let work = [pairs.batch(), pairs.sides[0].rows().max(ROWS), pairs.sides[1].rows(), pairs.width() + 8];
        let threads = exec.threads.for_work(work.into_iter().fold(1, usize::saturating_mul));
        // With few columns, the threads' own room would be more than the whole side.
        let streams =
            pairs.batch() == 1 && pairs.sides[0].rows() <= ROWS && pairs.sides[1].rows() > threads.count() * COLUMNS;
        let sides = [
            reserve(pairs, 0, 1, layout)?,
            if streams { layout.reserve(&[0])? } else { reserve(pairs, 1, panel, layout)? },
        ];
        let own_rows = ROWS + if streams { packed_width(pairs) } else { ROWS };
        let scratch = layout.reserve(&[threads.count(), own_rows, COLUMNS, pairs.real().size()])?;
        Ok(Self { threads, panel, streams, sides, scratch })
    }
}

#[derive(Clone, Copy)]
pub struct Blocks<'a, R> {
    pub sides: [Packed<'a, R>; 2],
    pub pairs: &'a Pairs,
    pub plan: &'a BlockPlan,
    pub width: usize,
    pub isa: Isa,
}

impl<'a, R: Real> Blocks<'a, R> {
    /// Also returns room for each thread: one block, and then a second or the columns that it packs.
    pub fn pack<'w: 'a>(
        pairs: &'a Pairs,
        exec: &Exec,
        plan: &'a BlockPlan,
        slices: &mut Slices<'w>,
    ) -> Result<(Self, ChunksExactMut<'a, R>)> {
        let mut side =
            |side: usize, panel| Packed::new(pairs, side, panel, &plan.threads, slices.take(plan.sides[side]));
        let sides = [side(0, 1)?, side(1, plan.panel)?];
        let blocks = Self { sides, pairs, plan, width: packed_width(pairs), isa: exec.isa };
        let scratch = slices.take(plan.scratch);
        Ok((blocks, scratch.chunks_exact_mut(scratch.len() / plan.threads.count())))
    }

    /// Fills `values` as [row][`COLUMNS`]. `entries` are the two sides' batch entries.
    pub fn compute(&self, entries: [isize; 2], rows: Range<usize>, columns: Range<usize>, values: &mut [R]) {
        let (values, room) = values.split_at_mut(ROWS * COLUMNS);
        if !self.plan.streams {
            return self.isa.run(Block { blocks: self, entries, rows, columns, values });
        }
        let room = &mut room[..columns.len().next_multiple_of(self.plan.panel) * self.width];
        let sides = [self.sides[0], Packed::part(self.pairs, 1, self.plan.panel, columns.start, room)];
        self.isa.run(Block { blocks: &Blocks { sides, ..*self }, entries, rows, columns, values });
    }
}

struct Block<'a, R> {
    blocks: &'a Blocks<'a, R>,
    entries: [isize; 2],
    rows: Range<usize>,
    columns: Range<usize>,
    values: &'a mut [R],
}

impl<R: Real> WithSimd for Block<'_, R> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let (metric, extreme) = (self.blocks.pairs.metric, self.blocks.sides.iter().any(|side| side.extreme));
        match metric {
            Metric::Hamming => self.count_bits(),
            Metric::NonZero | Metric::Power(_) => self.finish(|_| true, |sum| sum),
            Metric::Manhattan => self.sum::<S, 1>(simd, 128),
            Metric::Euclidean | Metric::Squared => {
                self.sum::<S, 2>(simd, 256);
                match (extreme, metric) {
                    (false, Metric::Euclidean) => self.finish(|_| false, R::sqrt),
                    (false, _) => {}
                    (true, _) => {
                        self.finish(is_doubtful, |sum| if metric == Metric::Euclidean { sum.sqrt() } else { sum })
                    }
                }
            }
            Metric::Cosine => {
                self.sum::<S, 3>(simd, if size_of::<R>() == 4 { 8 } else { 256 });
                self.finish(|_| false, |dot| R::from_f64((1.0 - dot.to_f64()).clamp(0.0, 2.0)));
            }
            Metric::Chebyshev => {
                self.sum::<S, 4>(simd, usize::MAX);
                self.finish(|_| extreme, |largest| largest);
            }
        }
    }
}

impl<R: Real> Block<'_, R> {
    /// `TERM` is 1 for |t|, 2 for t², 3 for the product and 4 for the largest |t|. Runs of `run` terms are summed in
    /// `R`, and several runs in float64.
    #[inline(always)]
    fn sum<S: Simd, const TERM: u8>(&mut self, simd: S, run: usize) {
        let (lanes, width, [a, b]) = (R::lanes::<S>(), self.blocks.width, &self.blocks.sides);
        let mut totals = [[0.0; 32]; TILE_ROWS];
        for column in self.columns.clone().step_by(2 * lanes) {
            let panel = b.panel(self.entries[1], column);
            for first in (0..self.rows.len()).step_by(TILE_ROWS) {
                let row = |r: usize| a.panel(self.entries[0], self.rows.start + (first + r).min(self.rows.len() - 1));
                let rows = [row(0), row(1), row(2), row(3)];
                let values = &mut self.values[first * COLUMNS + column - self.columns.start..];
                for start in (0..width.max(1)).step_by(run) {
                    let (end, mut tile) =
                        (width.min(start.saturating_add(run)), [[R::splat(simd, R::ZERO); 2]; TILE_ROWS]);
                    let [r0, r1, r2, r3] =
                        [&rows[0][start..end], &rows[1][start..end], &rows[2][start..end], &rows[3][start..end]];
                    for ((((other, &x0), &x1), &x2), &x3) in
                        panel[start * 2 * lanes..].chunks_exact(2 * lanes).zip(r0).zip(r1).zip(r2).zip(r3)
                    {
                        let (own, other) = ([x0, x1, x2, x3], [R::load::<S>(other), R::load::<S>(&other[lanes..])]);
                        for i in 0..2 * TILE_ROWS {
                            let (x, y, sum) = (R::splat(simd, own[i / 2]), other[i % 2], tile[i / 2][i % 2]);
                            let t = R::sub_vectors(simd, x, y);
                            tile[i / 2][i % 2] = match TERM {
                                1 => R::add_vectors(simd, sum, R::abs_vector(simd, t)),
                                2 => R::mul_add(simd, t, t, sum),
                                3 => R::mul_add(simd, x, y, sum),
                                _ => R::max_vectors(simd, sum, R::abs_vector(simd, t)),
                            };
                        }
                    }
                    for r in 0..TILE_ROWS {
                        let values = &mut values[r * COLUMNS..][..2 * lanes];
                        R::store::<S>(values, tile[r][0]);
                        R::store::<S>(&mut values[lanes..], tile[r][1]);
                        if width > run {
                            for (value, total) in values.iter_mut().zip(&mut totals[r]) {
                                *total = value.to_f64() + if start > 0 { *total } else { 0.0 };
                                *value = R::from_f64(*total);
                            }
                        }
                    }
                }
            }
        }
    }

    /// Turns sums into distances, and computes those that `doubt` picks again.
    #[inline(always)]
    fn finish(&mut self, doubt: impl Fn(R) -> bool, distance: impl Fn(R) -> R) {
        let [a, b] = &self.blocks.sides;
        for (row, values) in self.rows.clone().zip(self.values.chunks_exact_mut(COLUMNS)) {
            let values = &mut values[..self.columns.len()];
            if !values.iter().any(|&sum| doubt(sum)) {
                values.iter_mut().for_each(|value| *value = distance(*value));
                continue;
            }
            for (column, value) in self.columns.clone().zip(values) {
                let differences = a.row(self.entries[0], row).zip(b.row(self.entries[1], column)).map(|(x, y)| x - y);
                *value = if doubt(*value) {
                    R::from_f64(carefully(self.blocks.pairs.metric, differences))
                } else {
                    distance(*value)
                };
            }
        }
    }

    #[inline(always)]
    fn count_bits(&mut self) {
        let ([a, b], words) = (&self.blocks.sides, self.blocks.width / 2);
        let others: &[u64] =
            if words == 0 { &[] } else { bytemuck::cast_slice(b.rows(self.entries[1], &self.columns)) };
        self.values[..self.rows.len() * COLUMNS].fill(R::ZERO);
        for (row, values) in self.rows.clone().zip(self.values.chunks_exact_mut(COLUMNS)).filter(|_| words > 0) {
            let own: &[u64] = bytemuck::cast_slice(a.panel(self.entries[0], row));
            let differing = |own: &[u64], other: &[u64]| {
                R::from_f32(own.iter().zip(other).map(|(x, y)| (x ^ y).count_ones()).sum::<u32>() as f32)
            };
            // ORB's 256 bits get a loop of a known length.
            if let Ok(own) = <[u64; 4]>::try_from(own) {
                values
                    .iter_mut()
                    .zip(others.chunks_exact(4))
                    .for_each(|(value, other)| *value = differing(&own, other));
            } else {
                values
                    .iter_mut()
                    .zip(others.chunks_exact(words))
                    .for_each(|(value, other)| *value = differing(own, other));
            }
        }
    }
}
