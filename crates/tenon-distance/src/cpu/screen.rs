//! Rules out most points of a Euclidean search with products, which take half the instructions of differences.

use std::array::from_fn;
use std::ops::Range;

use pulp::{Simd, WithSimd};
use tenon_core::cpu::Real;
use tenon_core::cpu::product::{TILE_ROWS, accumulate};

use super::block::{Blocks, COLUMNS, ROWS};
use crate::check::Metric;

/// For some queries and up to [`COLUMNS`] panels of points: each panel's nearest squared distance, roughly.
pub struct Screen {
    own_squares: [f64; ROWS],
    /// The largest in each panel.
    panel_squares: [f64; COLUMNS],
    panels: usize,
    /// The share of the squared lengths by which an estimate, or a computed distance, can be off.
    error: f64,
}

impl Screen {
    pub fn serves<R: Real>(blocks: &Blocks<R>, k: usize) -> bool {
        let usual = !blocks.plan.streams && blocks.sides.iter().all(|side| !side.extreme);
        let euclidean = matches!(blocks.pairs.metric, Metric::Euclidean | Metric::Squared);
        usual
            && euclidean
            && (32..=4096).contains(&blocks.width)
            && k <= COLUMNS
            && 16 * k * blocks.plan.panel <= blocks.pairs.sides[1].rows()
    }

    /// Fills `estimates` as [row][`COLUMNS`].
    pub fn new<R: Real>(
        blocks: &Blocks<R>,
        entries: [isize; 2],
        rows: Range<usize>,
        columns: Range<usize>,
        estimates: &mut [R],
    ) -> Self {
        blocks.isa.run(Estimate { blocks, entries, rows, columns, estimates })
    }

    /// The panels that may hold one of the k nearest to the `row`-th query, of which none is beyond `known` squared.
    pub fn panels<R: Real>(&self, row: usize, estimates: &[R], k: usize, known: f64) -> impl Iterator<Item = usize> {
        let estimates = &estimates[row * COLUMNS..][..self.panels];
        let slack = move |panel: usize| self.error * (self.own_squares[row] + self.panel_squares[panel]);
        let mut lowest = [f64::INFINITY; COLUMNS];
        for (panel, estimate) in estimates.iter().enumerate() {
            let highest = estimate.to_f64() + slack(panel);
            if highest < lowest[k - 1] {
                let place = lowest[..k].partition_point(|&held| held <= highest);
                lowest.copy_within(place..k - 1, place + 1);
                lowest[place] = highest;
            }
        }
        let limit = lowest[k - 1].min(known);
        (0..self.panels).filter(move |&panel| estimates[panel].to_f64() - slack(panel) <= limit)
    }
}

struct Estimate<'a, R> {
    blocks: &'a Blocks<'a, R>,
    entries: [isize; 2],
    rows: Range<usize>,
    columns: Range<usize>,
    estimates: &'a mut [R],
}

impl<R: Real> WithSimd for Estimate<'_, R> {
    type Output = Screen;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Screen {
        let (Self { blocks, entries, rows, columns, estimates }, lanes) = (self, R::lanes::<S>());
        let own = |row: usize| blocks.sides[0].panel(entries[0], rows.start + row.min(rows.len() - 1));
        let unit = if size_of::<R>() == 4 { f64::from(f32::EPSILON) } else { f64::EPSILON };
        let mut screen = Screen {
            own_squares: from_fn(|row| own(row).iter().map(|value| value.to_f64().powi(2)).sum()),
            panel_squares: [0.0; COLUMNS],
            panels: columns.len().div_ceil(2 * lanes),
            error: 3.0 * unit * (blocks.width + 8) as f64,
        };
        let (zero, half) = (R::splat(simd, R::ZERO), R::splat(simd, R::from_f64(-0.5)));
        for (index, first) in columns.clone().step_by(2 * lanes).enumerate() {
            let (panel, mut squares, mut start) = (blocks.sides[1].panel(entries[1], first), [zero; 2], [R::ZERO; 32]);
            for values in panel.chunks_exact(2 * lanes) {
                squares = from_fn(|v| {
                    R::mul_add(simd, R::load::<S>(&values[v * lanes..]), R::load::<S>(&values[v * lanes..]), squares[v])
                });
            }
            (0..2).for_each(|v| R::store::<S>(&mut start[v * lanes..], R::mul_add(simd, squares[v], half, zero)));
            screen.panel_squares[index] = start.iter().map(|value| -2.0 * value.to_f64()).fold(0.0, f64::max);
            start[(columns.end - first).min(2 * lanes)..].fill(R::from_f64(f64::NEG_INFINITY));

            // The nearest point has the largest ab - |b|² / 2.
            for row in (0..rows.len()).step_by(TILE_ROWS) {
                let mut sums = [start; TILE_ROWS];
                accumulate(simd, from_fn(|r| own(row + r)), [panel], sums.as_flattened_mut(), from_fn(|r| 32 * r));
                for (row, sums) in (row..rows.len()).zip(&sums) {
                    let largest =
                        R::largest(simd, R::max_vectors(simd, R::load::<S>(sums), R::load::<S>(&sums[lanes..])));
                    estimates[row * COLUMNS + index] = R::from_f64(screen.own_squares[row]) - (largest + largest);
                }
            }
        }
        screen
    }
}
