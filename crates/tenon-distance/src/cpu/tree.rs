//! A balanced tree over points of three coordinates, without pointers.
//!
//! Median splits order the points, whatever their density or their repeats. Every [`LEAF`] of them then make a leaf, and
//! every [`FAN`] leaves or nodes a node that has their boxes. Both store a coordinate at a time, to be tested as vectors.

use tenon_core::Result;
use tenon_core::cpu::{Real, Threads};

use super::keys::{LANES, Place};

pub const LEAF: usize = LANES;
pub const FAN: usize = LANES;
/// Of nodes, over 2^31 points.
pub const MAX_LEVELS: usize = 7;
/// The number of a point or a child that is not there. It lies at infinity.
pub const ABSENT: u32 = u32::MAX;
/// So many points are ordered by one task.
const TASK_POINTS: usize = 4096;

/// x, y, z and then the bits of the point's number.
pub type Leaf<R> = [[R; LEAF]; 4];
/// Of each child: the lower corner, the upper one, and the bits of its least number.
pub type Node<R> = [[R; FAN]; 7];
type Record<R> = [R; 4];

#[inline(always)]
fn to_slot<R: Real>(number: u32) -> R {
    bytemuck::cast_slice(&[u64::from(number)])[0]
}

#[inline(always)]
pub fn number_in<R: Real>(slot: R) -> u32 {
    bytemuck::cast_slice(&[slot])[0]
}

#[inline(always)]
pub fn is_finite<R: Real>(point: &[R; 3]) -> bool {
    point.iter().all(|place| place.to_f64().is_finite())
}

/// Where each level's nodes start, from the lowest up to the root, and then their number.
fn level_starts(leaves: usize) -> ([usize; MAX_LEVELS + 1], usize) {
    let (mut starts, mut levels, mut count) = ([0; MAX_LEVELS + 1], 0, leaves);
    while levels == 0 || count > 1 {
        count = count.div_ceil(FAN).max(1);
        (starts[levels + 1], levels) = (starts[levels] + count, levels + 1);
    }
    (starts, levels)
}

/// How many `R` a tree with room for so many points takes.
pub fn size(capacity: usize) -> usize {
    let (starts, levels) = level_starts(capacity.div_ceil(LEAF));
    capacity.next_multiple_of(LEAF) * 4 + starts[levels] * 7 * FAN
}

#[derive(Clone, Copy)]
pub struct Tree<'a, R> {
    pub leaves: &'a [Leaf<R>],
    pub nodes: &'a [Node<R>],
    pub starts: [usize; MAX_LEVELS + 1],
    pub levels: usize,
}

impl<'a, R: Real> Tree<'a, R> {
    /// Over memory that [`build`] has filled.
    pub fn new(memory: &'a [R], capacity: usize) -> Self {
        let ((leaves, nodes), (starts, levels)) =
            (memory.split_at(capacity.next_multiple_of(LEAF) * 4), level_starts(capacity.div_ceil(LEAF)));
        Self { leaves: bytemuck::cast_slice(leaves), nodes: bytemuck::cast_slice(nodes), starts, levels }
    }
}

/// Fills memory of [`size`] with up to `capacity` points, numbered from 0. Those that are not finite are left out.
pub fn build<R: Place>(
    threads: Threads,
    memory: &mut [R],
    capacity: usize,
    points: impl Iterator<Item = [R; 3]>,
) -> Result<()> {
    let records: &mut [Record<R>] = bytemuck::cast_slice_mut(&mut memory[..capacity.next_multiple_of(LEAF) * 4]);
    let finite = points.zip(0..).filter(|(point, _)| is_finite(point));
    let count =
        records.iter_mut().zip(finite).map(|(record, ([x, y, z], at))| *record = [x, y, z, to_slot(at)]).count();
    records[count..].fill(absent());
    let (threads, mut span) = (threads.for_work(256 * count), count.next_power_of_two());
    while span > TASK_POINTS {
        threads.for_each(records[..count].chunks_mut(span), |records| split(records, span / 2))?;
        span /= 2;
    }
    threads.for_each(records[..count].chunks_mut(span), |records| order(records, span))?;
    for leaf in records.as_chunks_mut::<LEAF>().0 {
        let turned: Leaf<R> = std::array::from_fn(|axis| std::array::from_fn(|at| leaf[at][axis]));
        leaf.as_flattened_mut().copy_from_slice(turned.as_flattened());
    }
    fit(memory, capacity);
    Ok(())
}

fn order<R: Real>(records: &mut [Record<R>], span: usize) {
    if span > LEAF {
        split(records, span / 2);
        records.chunks_mut(span / 2).for_each(|half| order(half, span / 2));
    }
}

/// Moves the `first` lowest along the widest axis of a sample to the front. Copies of one point go by their numbers, so
/// that a search meets the winners of a tie first.
fn split<R: Real>(records: &mut [Record<R>], first: usize) {
    if records.len() <= first {
        return;
    }
    let (mut lower, mut upper) = (records[0], records[0]);
    for record in records.iter().step_by((records.len() / 16) | 1) {
        for axis in 0..3 {
            (lower[axis], upper[axis]) = (smaller(lower[axis], record[axis]), larger(upper[axis], record[axis]));
        }
    }
    let extent = |axis: usize| upper[axis] - lower[axis];
    let axis = [1, 2].into_iter().fold(0, |widest, axis| if extent(axis) > extent(widest) { axis } else { widest });
    if extent(axis) == R::ZERO {
        let key = |record: &Record<R>| ([0, 1, 2].map(|axis| record[axis].to_f64().to_bits()), number_in(record[3]));
        records.select_nth_unstable_by_key(first, key);
    } else {
        let is_less = |a: &Record<R>, b: &Record<R>| a[axis % 4] < b[axis % 4];
        records.select_nth_unstable_by(first, |a, b| is_less(b, a).cmp(&is_less(a, b)));
    }
}

#[inline(always)]
fn smaller<R: Real>(a: R, b: R) -> R {
    if b < a { b } else { a }
}

#[inline(always)]
pub fn larger<R: Real>(a: R, b: R) -> R {
    if b > a { b } else { a }
}

fn absent<R: Place, const N: usize>() -> [R; N] {
    std::array::from_fn(|row| if row + 1 < N { R::INFINITY } else { to_slot(ABSENT) })
}

/// A node's column for a child with these corners and numbers.
fn enclose<R: Place>(lower: &[[R; LANES]], upper: &[[R; LANES]], numbers: &[R; LANES]) -> [R; 7] {
    let least = numbers.iter().map(|&slot| number_in(slot)).fold(ABSENT, u32::min);
    let present = |place: R| if place == R::INFINITY { -place } else { place };
    let column = |row: usize| match row {
        0..3 => lower[row].into_iter().fold(R::INFINITY, smaller),
        3..6 => upper[row - 3].into_iter().map(present).fold(-R::INFINITY, larger),
        _ => to_slot(least),
    };
    if least == ABSENT { absent() } else { std::array::from_fn(column) }
}

/// Computes the nodes from the leaves.
fn fit<R: Place>(memory: &mut [R], capacity: usize) {
    let (leaves, nodes) = memory.split_at_mut(capacity.next_multiple_of(LEAF) * 4);
    let (leaves, nodes): (&[Leaf<R>], &mut [Node<R>]) = (bytemuck::cast_slice(leaves), bytemuck::cast_slice_mut(nodes));
    nodes.fill(absent().map(|value| [value; FAN]));
    let (starts, levels) = level_starts(leaves.len());
    for level in 0..levels {
        for child in 0..if level == 0 { leaves.len() } else { starts[level] - starts[level - 1] } {
            let column = if level == 0 {
                enclose(&leaves[child], &leaves[child], &leaves[child][3])
            } else {
                let node = &nodes[starts[level - 1] + child];
                enclose(node, &node[3..], &node[6])
            };
            nodes[starts[level] + child / FAN].iter_mut().zip(column).for_each(|(row, value)| row[child % FAN] = value);
        }
    }
}

/// Takes out the points that `goes` picks, given each one's number.
pub fn remove<R: Place>(memory: &mut [R], capacity: usize, mut goes: impl FnMut(u32, [R; 3]) -> bool) {
    let leaves: &mut [Leaf<R>] = bytemuck::cast_slice_mut(&mut memory[..capacity.next_multiple_of(LEAF) * 4]);
    let mut changed = false;
    for leaf in leaves {
        for at in 0..LEAF {
            let point = [leaf[0][at], leaf[1][at], leaf[2][at]];
            if is_finite(&point) && goes(number_in(leaf[3][at]), point) {
                leaf.iter_mut().zip(absent::<R, 4>()).for_each(|(row, value)| row[at] = value);
                changed = true;
            }
        }
    }
    if changed {
        fit(memory, capacity);
    }
}
