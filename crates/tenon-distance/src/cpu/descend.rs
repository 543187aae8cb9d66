//! Searches of a tree.
//!
//! A box's bound takes the same rounded steps as a point's sum, on differences that are no larger, so it never passes the
//! sum of a point inside. The results are therefore those of comparing with every point, to the bit.

use pulp::Simd;

use super::keys::{Keys, Place};
use super::lists::{Entry, entry, offer, rank};
use super::pair::{from_squares, is_doubtful, least_safe_sum};
use super::tree::{ABSENT, FAN, MAX_LEVELS, Tree, larger, number_in};
use crate::check::Metric;

/// What a search makes of the three differences, and which results it wants.
pub trait Visitor<R: Place> {
    /// It does not fall as a difference grows. By default it is the sum of their squares.
    #[inline(always)]
    fn measure<S: Simd>(simd: S, [x, y, z]: [R::Vector<S>; 3]) -> R::Vector<S> {
        R::mul_add(simd, z, z, R::mul_add(simd, y, y, R::mul_add(simd, x, x, R::splat(simd, R::ZERO))))
    }

    /// The [`Place::last_key`] of the largest measure that it wants.
    fn limit(&self) -> R;
    fn visit(&mut self, measure: R, point: [R; 3], number: u32);

    /// Whether a box within the limit still cannot hold a wanted point.
    #[inline(always)]
    fn rules_out(&self, _bound: R, _least_number: u32) -> bool {
        false
    }
}

/// Shows `visitor` the points within its limit of a finite query, nearer boxes first. `levels` is room for the way down.
#[inline(always)]
pub fn descend<S: Simd, R: Place, V: Visitor<R>>(
    simd: S,
    tree: &Tree<R>,
    query: [R; 3],
    levels: &mut Levels<R>,
    visitor: &mut V,
) {
    let query = [R::splat(simd, query[0]), R::splat(simd, query[1]), R::splat(simd, query[2])];
    let (mut level, mut at, mut is_new) = (tree.levels - 1, 0, true);
    while level < tree.levels {
        let (node, children) = (&tree.nodes[tree.starts[level] + at], &mut levels[level]);
        if std::mem::take(&mut is_new) {
            children.fill(
                simd,
                #[inline(always)]
                |first| {
                    let mut gaps = query;
                    for axis in 0..3 {
                        let raised = R::max_vectors(simd, query[axis], R::load::<S>(&node[axis][first..]));
                        let nearest = R::min_vectors(simd, raised, R::load::<S>(&node[3 + axis][first..]));
                        gaps[axis] = R::sub_vectors(simd, query[axis], nearest);
                    }
                    V::measure(simd, gaps)
                },
            );
        }
        let Some(lane) = children.take(simd, visitor.limit()) else {
            (level, at) = (level + 1, at / FAN);
            continue;
        };
        let least = number_in(node[6][lane]);
        if least == ABSENT || visitor.rules_out(children.measures[lane], least) {
            continue;
        }
        if level > 0 {
            (level, at, is_new) = (level - 1, at * FAN + lane, true);
            continue;
        }
        let (leaf, mut points) = (&tree.leaves[at * FAN + lane], Keys::EMPTY);
        points.fill(
            simd,
            #[inline(always)]
            |first| {
                let mut differences = query;
                for axis in 0..3 {
                    differences[axis] = R::sub_vectors(simd, query[axis], R::load::<S>(&leaf[axis][first..]));
                }
                V::measure(simd, differences)
            },
        );
        while let Some(lane) = points.take(simd, visitor.limit()) {
            if number_in(leaf[3][lane]) != ABSENT {
                visitor.visit(
                    points.measures[lane],
                    [leaf[0][lane], leaf[1][lane], leaf[2][lane]],
                    number_in(leaf[3][lane]),
                );
            }
        }
    }
}

pub type Levels<R> = [Keys<R>; MAX_LEVELS];

/// The points up to a distance, which is Euclidean or squared.
#[derive(Clone, Copy)]
pub struct Ball<R> {
    pub query: [R; 3],
    metric: Metric,
    radius: f64,
    /// No sum of squares with a higher key has a distance within the radius.
    limit: R,
}

impl<R: Place> Ball<R> {
    #[inline(always)]
    pub fn new(query: [R; 3], metric: Metric, radius: f64) -> Self {
        let square = if metric == Metric::Euclidean { radius * radius } else { radius };
        // Several sums share a rounded root.
        let slack = 1.0 + 4.0 * if size_of::<R>() == 4 { f32::EPSILON.into() } else { f64::EPSILON };
        Self { query, metric, radius, limit: larger(least_safe_sum(), R::from_f64(square * slack)).last_key() }
    }

    #[inline(always)]
    fn distance(&self, sum: R, point: [R; 3]) -> Option<f64> {
        Some(from_squares(self.metric, sum, &self.query, &point).to_f64()).filter(|&distance| distance <= self.radius)
    }
}

/// Offers the nearest points of a ball to a list, and shrinks the ball as that fills. `index` grows with a point's number.
pub struct Nearest<'a, R, I> {
    pub ball: Ball<R>,
    pub list: &'a mut [Entry],
    pub index: I,
}

impl<R: Place, I: Fn(u32) -> u64> Visitor<R> for Nearest<'_, R, I> {
    #[inline(always)]
    fn limit(&self) -> R {
        self.ball.limit
    }

    #[inline(always)]
    fn visit(&mut self, sum: R, point: [R; 3], number: u32) {
        let Some(distance) = self.ball.distance(sum, point) else { return };
        offer(self.list, entry(distance, (self.index)(number)));
        // An unfilled list's is NaN.
        let farthest = f64::from_bits(self.list[self.list.len() - 1][0]);
        if farthest < self.ball.radius {
            self.ball = Ball::new(self.ball.query, self.ball.metric, farthest);
        }
    }

    /// Among copies of one point, only the lowest numbers can win.
    #[inline(always)]
    fn rules_out(&self, bound: R, least_number: u32) -> bool {
        let (last, ties_only) = (&self.list[self.list.len() - 1], bound.to_f64() * 1.00001 >= self.ball.limit.to_f64());
        if !ties_only && last[0] != 0 {
            return false;
        }
        let nearest = if is_doubtful(bound) { R::ZERO } else { from_squares(self.ball.metric, bound, &[], &[]) };
        rank(&entry(nearest.to_f64(), (self.index)(least_number))) >= rank(last)
    }
}

/// Shows `found` the distance and the number of every point in a ball.
pub struct Within<R, F>(pub Ball<R>, pub F);

impl<R: Place, F: FnMut(f64, u32)> Visitor<R> for Within<R, F> {
    #[inline(always)]
    fn limit(&self) -> R {
        self.0.limit
    }

    #[inline(always)]
    fn visit(&mut self, sum: R, point: [R; 3], number: u32) {
        self.0.distance(sum, point).into_iter().for_each(|distance| self.1(distance, number));
    }
}

/// Shows `found` the number of every point within `radius` on both of the first two axes.
pub struct Square<F> {
    radius: f32,
    found: F,
}

impl<F: FnMut(u32)> Square<F> {
    pub fn new(radius: f32, found: F) -> Self {
        Self { radius, found }
    }
}

impl<F: FnMut(u32)> Visitor<f32> for Square<F> {
    #[inline(always)]
    fn measure<S: Simd>(simd: S, [x, y, _]: [S::f32s; 3]) -> S::f32s {
        simd.max_f32s(simd.abs_f32s(x), simd.abs_f32s(y))
    }

    #[inline(always)]
    fn limit(&self) -> f32 {
        self.radius.last_key()
    }

    #[inline(always)]
    fn visit(&mut self, measure: f32, _: [f32; 3], number: u32) {
        if measure <= self.radius {
            (self.found)(number);
        }
    }
}
