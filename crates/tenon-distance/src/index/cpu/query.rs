//! Queries of an index, in parallel, with results from the call's allocator.

use std::ops::Range;

use pulp::{Simd, WithSimd};
use tenon_core::cpu::{Cells, Threads};
use tenon_core::{DType, Exec, Result, Tensor};
use tenon_runtime::{Array, Buffer};

use super::Reader;
use super::cloud::{Cloud, Trees};
use crate::check::Rows;
use crate::cpu::keys::Place;
use crate::cpu::lists::{self, Entry, NONE, distance, rank};

const TASK_QUERIES: usize = 128;

/// What is done for one query, which is NaN past its cloud's count.
trait Answer<R> {
    fn answer<S: Simd>(&mut self, simd: S, trees: &mut Trees<R>, at: usize, query: [R; 3]);
}

/// Some queries, counted across the batch.
struct Task<'a, R, A> {
    clouds: &'a [Cloud<R>],
    queries: &'a Rows,
    range: Range<usize>,
    answer: A,
}

impl<R: Place, A: Answer<R>> WithSimd for Task<'_, R, A> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let (rows, Range { start, end }) = (self.queries.rows(), self.range);
        for entry in start / rows..end.div_ceil(rows) {
            let (mut trees, reader) = (self.clouds[entry].trees(), Reader::new(self.queries, entry));
            let (first, count) = (entry * rows, self.queries.count_of(entry));
            for at in start.max(first)..end.min(first + rows) {
                let query = if at - first < count { reader.point(at - first) } else { [R::from_f32(f32::NAN); 3] };
                self.answer.answer(simd, &mut trees, at - start, query);
            }
        }
    }
}

fn ranges(count: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    (0..count).step_by(TASK_QUERIES).map(move |first| first..count.min(first + TASK_QUERIES))
}

fn threads_for(exec: &Exec, queries: usize) -> Threads {
    exec.threads.for_work(queries.saturating_mul(2048))
}

fn store<R: Place>(list: &[Entry], distances: &mut [R], indices: &mut [u64]) {
    for (at, (distance_slot, index)) in distances.iter_mut().zip(indices).enumerate() {
        let entry = list.get(at).unwrap_or(&NONE);
        (*distance_slot, *index) = (R::from_f64(distance(entry)), entry[1]);
    }
}

struct Nearest<'a, R> {
    k: usize,
    radius: f64,
    list: &'a mut [Entry],
    distances: &'a mut [R],
    indices: &'a mut [u64],
}

impl<R: Place> Answer<R> for Nearest<'_, R> {
    #[inline(always)]
    fn answer<S: Simd>(&mut self, simd: S, trees: &mut Trees<R>, at: usize, query: [R; 3]) {
        self.list.fill(NONE);
        trees.nearest(simd, query, self.radius, self.list);
        lists::finish(self.list);
        store(self.list, &mut self.distances[at * self.k..][..self.k], &mut self.indices[at * self.k..]);
    }
}

pub fn knn<R: Place>(exec: &Exec, clouds: &[Cloud<R>], queries: &Rows, k: usize, radius: f64) -> Result<[Array; 2]> {
    let (shape, count) = ([queries.batch_shape(), &[queries.rows(), k]].concat(), queries.batch() * queries.rows());
    let (mut distances, mut indices) = (Buffer::<R>::new(exec, &shape)?, Buffer::<u64>::new(exec, &shape)?);
    if !distances.is_empty() {
        let (threads, length) = (threads_for(exec, count), k.min(clouds.iter().map(Cloud::len).fold(1, usize::max)));
        // Threads keep their lists in separate cache lines.
        let mut lists = Buffer::<Entry>::new(exec, &[threads.count(), length + 8])?;
        let results = distances.chunks_mut(TASK_QUERIES * k).zip(indices.chunks_mut(TASK_QUERIES * k));
        threads.for_each_with(
            lists.chunks_exact_mut(length + 8),
            ranges(count).zip(results),
            |list, (range, results)| {
                let answer = Nearest { k, radius, list: &mut list[..length], distances: results.0, indices: results.1 };
                exec.isa.run(Task { clouds, queries, range, answer });
            },
        )?;
    }
    Ok([distances.into_array(queries.tensor.dtype, &shape), indices.into_array(DType::I64, &shape)])
}

struct Count<'a>(f64, &'a mut [u64]);

impl<R: Place> Answer<R> for Count<'_> {
    #[inline(always)]
    fn answer<S: Simd>(&mut self, simd: S, trees: &mut Trees<R>, at: usize, query: [R; 3]) {
        self.1[at] = 0;
        trees.within(simd, query, self.0, |_| self.1[at] += 1);
    }
}

struct Collect<'a, R> {
    radius: f64,
    /// From the task's first query on.
    offsets: &'a [u64],
    list: &'a mut [Entry],
    distances: &'a mut [R],
    indices: &'a mut [u64],
}

impl<R: Place> Answer<R> for Collect<'_, R> {
    #[inline(always)]
    fn answer<S: Simd>(&mut self, simd: S, trees: &mut Trees<R>, at: usize, query: [R; 3]) {
        let [start, end] = [at, at + 1].map(|at| (self.offsets[at] - self.offsets[0]) as usize);
        let (list, mut found) = (&mut self.list[..end - start], 0);
        trees.within(simd, query, self.radius, |entry| (list[found], found) = (entry, found + 1));
        list.sort_unstable_by_key(rank);
        store(list, &mut self.distances[start..end], &mut self.indices[start..]);
    }
}

/// It counts first, so that the results take only their own memory.
pub fn within<R: Place>(exec: &Exec, clouds: &[Cloud<R>], queries: &Rows, radius: f64) -> Result<[Array; 3]> {
    let count = queries.batch() * queries.rows();
    let (threads, mut offsets) = (threads_for(exec, count), Buffer::<u64>::new(exec, &[count + 1])?);
    threads.for_each(ranges(count).zip(offsets[1..].chunks_mut(TASK_QUERIES)), |(range, counts)| {
        exec.isa.run(Task { clouds, queries, range, answer: Count(radius, counts) });
    })?;
    offsets[0] = 0;
    let longest = offsets.iter().fold(0, |longest, &count| longest.max(count as usize)) + 8;
    (0..count).for_each(|at| offsets[at + 1] += offsets[at]);
    let total = [offsets[count] as usize];
    let (mut distances, mut indices) = (Buffer::<R>::new(exec, &total)?, Buffer::<u64>::new(exec, &total)?);
    let (mut lists, mut rest) =
        (Buffer::<Entry>::new(exec, &[threads.count(), longest])?, (&mut *distances, &mut *indices));
    let tasks = ranges(count).map(|range| {
        let own = ..(offsets[range.end] - offsets[range.start]) as usize;
        (range, rest.0.split_off_mut(own).zip(rest.1.split_off_mut(own)).expect("the offsets end with the total"))
    });
    threads.for_each_with(lists.chunks_exact_mut(longest), tasks, |list, (range, (distances, indices))| {
        let answer = Collect { radius, offsets: &offsets[range.start..], list, distances, indices };
        exec.isa.run(Task { clouds, queries, range, answer });
    })?;
    let distances = distances.into_array(queries.tensor.dtype, &total);
    Ok([offsets.into_array(DType::I64, &[count + 1]), distances, indices.into_array(DType::I64, &total)])
}

pub fn points<R: Place>(
    exec: &Exec,
    clouds: &[Cloud<R>],
    indices: &Tensor,
    dtype: DType,
    shape: &[usize],
) -> Result<Array> {
    let (mut points, cells, dimensions) =
        (Buffer::<R>::new(exec, shape)?, Cells::<u64>::new(indices), shape[shape.len() - 1]);
    for (at, slot) in points.chunks_exact_mut(dimensions).enumerate() {
        let point = clouds[at / (indices.count() / clouds.len())].point(cells.get(at as isize));
        slot.copy_from_slice(&point.unwrap_or([R::from_f32(f32::NAN); 3])[..dimensions]);
    }
    Ok(points.into_array(dtype, shape))
}
