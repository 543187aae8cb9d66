//! One cloud of an index, as a few trees: adding points builds a tree of them, and takes in the younger trees that are not
//! much larger. Each point is so rebuilt a logarithmic number of times.

use pulp::Simd;
use tenon_core::cpu::Threads;
use tenon_core::memory::room_for;
use tenon_core::{Result, supported};

use super::rounded;
use crate::check::{MAX_ROWS, Metric};
use crate::cpu::descend::{Ball, Levels, Nearest, Within, descend};
use crate::cpu::keys::{Keys, Place};
use crate::cpu::lists::{Entry, entry};
use crate::cpu::tree::{self, Tree, is_finite};

pub struct Part<R> {
    /// By their numbers in the tree. A removed one is NaN.
    points: Vec<[R; 3]>,
    /// Each one's index, ascending.
    indices: Vec<u64>,
    memory: Vec<R>,
    live: usize,
}

pub struct Cloud<R> {
    /// The oldest first.
    parts: Vec<Part<R>>,
    /// The index of the next point.
    next: u64,
}

/// An addition that has all its memory, and so can no longer fail.
pub struct Addition<R> {
    part: Part<R>,
    /// How many of the old parts stay.
    kept: usize,
    rows: usize,
}

impl<R: Place> Cloud<R> {
    pub fn new() -> Self {
        Self { parts: Vec::new(), next: 0 }
    }

    pub fn len(&self) -> usize {
        self.parts.iter().map(|part| part.live).sum()
    }

    pub fn prepare(&self, threads: Threads, added: impl ExactSizeIterator<Item = [R; 3]>) -> Result<Addition<R>> {
        let (rows, mut kept) = (added.len(), self.parts.len());
        let mut count = rows;
        while kept > 0 && self.parts[kept - 1].live <= 2 * count {
            kept -= 1;
            count += self.parts[kept].live;
        }
        supported!(
            self.len() + rows <= MAX_ROWS,
            "a cloud would have {} points; the limit is {MAX_ROWS}",
            self.len() + rows
        );
        let (mut points, mut indices) = (room_for(count)?, room_for(count)?);
        let old =
            self.parts[kept..].iter().flat_map(|part| part.points.iter().copied().zip(part.indices.iter().copied()));
        for (point, index) in old.chain(added.zip(self.next..)).filter(|(point, _)| is_finite(point)) {
            points.push(point);
            indices.push(index);
        }
        let (live, size) = (points.len(), tree::size(points.len()));
        let mut memory = room_for(size)?;
        memory.resize(size, R::ZERO);
        tree::build(threads, &mut memory, live, points.iter().copied())?;
        Ok(Addition { part: Part { points, indices, memory, live }, kept, rows })
    }

    pub fn commit(&mut self, Addition { part, kept, rows }: Addition<R>) {
        self.parts.truncate(kept);
        self.parts.extend(Some(part).filter(|part| part.live > 0));
        self.next += rows as u64;
    }

    /// Their memory is freed when their tree is empty or is rebuilt.
    pub fn remove(&mut self, goes: impl Fn([R; 3]) -> bool) {
        for Part { points, memory, live, .. } in &mut self.parts {
            tree::remove(memory, points.len(), |number, point| {
                let goes = goes(point);
                if goes {
                    (points[number as usize], *live) = ([R::from_f32(f32::NAN); 3], *live - 1);
                }
                goes
            });
        }
        self.parts.retain(|part| part.live > 0);
    }

    pub fn point(&self, index: u64) -> Option<[R; 3]> {
        let part = self.parts.iter().rfind(|part| part.indices[0] <= index)?;
        part.indices.binary_search(&index).ok().map(|number| part.points[number])
    }

    pub fn trees(&self) -> Trees<'_, R> {
        let trees = self.parts.iter().map(|part| (Tree::new(&part.memory, part.points.len()), &part.indices[..]));
        Trees { trees: trees.collect(), levels: [Keys::EMPTY; _] }
    }
}

/// One thread's view of a cloud.
pub struct Trees<'a, R> {
    /// With each one's indices.
    trees: Vec<(Tree<'a, R>, &'a [u64])>,
    levels: Levels<R>,
}

impl<R: Place> Trees<'_, R> {
    #[inline(always)]
    pub fn nearest<S: Simd>(&mut self, simd: S, query: [R; 3], radius: f64, list: &mut [Entry]) {
        let mut ball = Ball::new(query, Metric::Euclidean, rounded::<R>(radius));
        for (tree, indices) in self.trees.iter().filter(|_| is_finite(&query)) {
            let mut nearest = Nearest { ball, list, index: |number: u32| indices[number as usize] };
            descend(simd, tree, query, &mut self.levels, &mut nearest);
            ball = nearest.ball;
        }
    }

    #[inline(always)]
    pub fn within<S: Simd>(&mut self, simd: S, query: [R; 3], radius: f64, mut found: impl FnMut(Entry)) {
        let ball = Ball::new(query, Metric::Euclidean, rounded::<R>(radius));
        for (tree, indices) in self.trees.iter().filter(|_| is_finite(&query)) {
            let visit = |distance, number: u32| found(entry(distance, indices[number as usize]));
            descend(simd, tree, query, &mut self.levels, &mut Within(ball, visit));
        }
    }
}
