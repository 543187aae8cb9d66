//! Nearest neighbours through trees that last for one call: over the points themselves, or over a window's positions.

use pulp::{Simd, WithSimd};
use tenon_core::cpu::{Floats, Threads};
use tenon_core::{Result, Tensor};

use super::descend::{Ball, Nearest, Square, descend};
use super::keys::{Keys, Place};
use super::lists::{Entry, NONE, distance, entry, offer};
use super::nearest::Task;
use super::pair::between;
use super::tree::{self, Tree, is_finite};
use crate::check::{Knn, Metric, Window};
use crate::pack::cpu::Packed;

/// With fewer of either, comparing everything is faster than building a tree.
const MIN_QUERIES: usize = 96;
const MIN_POINTS: usize = 96;

#[inline(always)]
fn padded<R: Place>(row: &[R]) -> [R; 3] {
    std::array::from_fn(|axis| row.get(axis).copied().unwrap_or(R::ZERO))
}

fn positions(tensor: &Tensor) -> impl Fn(usize) -> [f32; 3] {
    let values = Floats::new(tensor);
    move |row| [values.get(tensor.offset([row, 0])), values.get(tensor.offset([row, 1])), 0.0]
}

impl Knn {
    pub(super) fn suits_a_tree(&self) -> bool {
        let ([_, points], euclidean) =
            (&self.pairs.sides, matches!(self.pairs.metric, Metric::Euclidean | Metric::Squared));
        euclidean
            && self.pairs.width() <= 3
            && points.rows() >= MIN_POINTS.max(2 * self.k)
            && self.queries() >= points.batch().saturating_mul(MIN_QUERIES)
    }

    /// One for each batch entry of the points.
    pub(super) fn build_trees<R: Place>(&self, threads: Threads, points: Packed<R>, memory: &mut [R]) -> Result<()> {
        let side = &self.pairs.sides[1];
        let (outer, inner) = if side.batch() < threads.count() {
            (threads.for_work(0), threads)
        } else {
            (threads, threads.for_work(0))
        };
        outer.try_for_each(memory.chunks_exact_mut(tree::size(side.rows())).enumerate(), |(entry, memory)| {
            let rows = (0..side.count_of(entry)).map(|row| padded(points.plain_row(entry as isize, row)));
            tree::build(inner, memory, side.rows(), rows)
        })
    }

    pub(super) fn build_window_tree(&self, threads: Threads, window: &Window, memory: &mut [f32]) -> Result<()> {
        let side = &self.pairs.sides[1];
        tree::build(threads, memory, side.rows(), (0..side.count_of(0)).map(positions(&window.positions[1])))
    }
}

pub struct Search<'a, R, Position> {
    pub metric: Metric,
    pub sides: [Packed<'a, R>; 2],
    pub tree: Tree<'a, Position>,
    pub task: Task<'a>,
}

/// Of the points' own tree.
pub struct InSpace<'a, R>(pub Search<'a, R, R>);

impl<R: Place> WithSimd for InSpace<'_, R> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Search { metric, sides, tree, task: Task { entries, rows, columns, lists, k } } = self.0;
        let (levels, point) = (&mut [Keys::EMPTY; _], |index: usize| sides[1].plain_row(entries[1], index));
        // The list of an earlier finite query that the tree could not fill.
        let mut filled: Option<&[Entry]> = None;
        for (row, list) in rows.zip(lists.chunks_exact_mut(k)) {
            let query = sides[0].plain_row(entries[0], row);
            let is_in_space = is_finite(&padded(query));
            if is_in_space {
                let ball = Ball::new(padded(query), metric, f64::INFINITY);
                descend(simd, &tree, ball.query, levels, &mut Nearest { ball, list, index: u64::from });
            }
            if distance(&list[k - 1]).is_finite() {
                continue;
            }
            // What is not finite is in no tree, comes last, and is as far from one finite query as from another.
            let overflows = list.iter().any(|found| *found != NONE && !distance(found).is_finite());
            if let Some(filled) = filled.filter(|_| is_in_space && !overflows) {
                let outside =
                    filled.iter().filter(|found| **found != NONE && !is_finite(&padded(point(found[1] as usize))));
                outside.for_each(|&found| offer(list, found));
                continue;
            }
            list.fill(NONE);
            let is_nan = query.iter().any(|place| place.to_f64().is_nan());
            for index in columns.clone() {
                offer(list, entry(between(simd, metric, query, point(index)).to_f64(), index as u64));
                // Nothing is nearer to such a query, and ties go to the lowest index.
                if !is_in_space && list[k - 1] != NONE && (is_nan || distance(&list[k - 1]) == f64::INFINITY) {
                    break;
                }
            }
            filled = filled.or(is_in_space.then_some(list));
        }
    }
}

/// Of the tree of a window's positions.
pub struct InWindow<'a, R>(pub Search<'a, R, f32>, pub &'a Window);

impl<R: Place> WithSimd for InWindow<'_, R> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self(Search { metric, sides, tree, task: Task { rows, lists, k, .. } }, window) = self;
        let (levels, position) = (&mut [Keys::EMPTY; _], positions(&window.positions[0]));
        for (row, list) in rows.zip(lists.chunks_exact_mut(k)) {
            let (query, centre) = (sides[0].plain_row(0, row), position(row));
            if is_finite(&centre) {
                let mut square = Square::new(
                    window.radius,
                    #[inline(always)]
                    |point| {
                        let found = between(simd, metric, query, sides[1].plain_row(0, point as usize));
                        offer(list, entry(found.to_f64(), point.into()));
                    },
                );
                descend(simd, &tree, centre, levels, &mut square);
            }
        }
    }
}
