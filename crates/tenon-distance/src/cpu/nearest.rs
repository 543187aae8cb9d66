//! Nearest neighbours and matching. Each task keeps sorted lists for some queries over one share of the points.

use std::ops::Range;

use tenon_core::OnCpu;
use tenon_core::cpu::{Cells, Floats, Real};
use tenon_core::workspace::Slices;
use tenon_core::{DType, Exec, Layout, Region, Result, Tensor, Workspace};

use super::block::{BlockPlan, Blocks, COLUMNS, ROWS};
use super::screen::Screen;
use crate::check::{Knn, Match, Metric, Window};

/// The bits of a distance, which order like the distance with NaN last, and the point's index.
type Entry = [u64; 2];
const NONE: Entry = [u64::MAX; 2];

fn distance(entry: &Entry) -> f64 {
    if *entry == NONE { f64::INFINITY } else { f64::from_bits(entry[0]) }
}

/// Entries arrive in the order of their indices, so an equal one stays behind.
#[inline(always)]
fn offer(list: &mut [Entry], entry: Entry) {
    if list.last().is_some_and(|last| entry[0] < last[0]) {
        let place = list.partition_point(|held| held[0] <= entry[0]);
        list[place..].rotate_right(1);
        list[place] = entry;
    }
}

fn store_index(tensor: &Tensor, at: isize, index: u64) {
    if tensor.dtype == DType::I64 {
        Cells::new(tensor).set(at, index)
    } else {
        Cells::new(tensor).set(at, index as u32)
    }
}

impl Window {
    fn holds(&self, query: usize, point: usize) -> bool {
        let at = |side: usize, row, axis| {
            Floats::new(&self.positions[side]).get::<f32>(self.positions[side].offset([row, axis]))
        };
        (0..2).all(|axis| (at(0, query, axis) - at(1, point, axis)).abs() <= self.radius)
    }
}

#[derive(Debug)]
pub struct SearchPlan {
    blocks: BlockPlan,
    /// With few queries, threads share out the points instead.
    shares: usize,
    /// [share][batch][query, padded to whole tasks][k].
    lists: Region,
}

impl Knn {
    fn padded_rows(&self) -> usize {
        self.pairs.sides[0].rows().next_multiple_of(ROWS)
    }

    /// Stores the results that were asked for, and returns the lists as [batch][padded query][k].
    fn search<'a>(&self, exec: &Exec, plan: &SearchPlan, slices: &mut Slices<'a>) -> Result<&'a [Entry]> {
        match self.pairs.real() {
            _ if self.queries() * self.k == 0 => Ok(&[]),
            DType::F64 => self.search_as::<f64>(exec, plan, slices),
            _ => self.search_as::<f32>(exec, plan, slices),
        }
    }

    fn search_as<'a, R: Real>(&self, exec: &Exec, plan: &SearchPlan, slices: &mut Slices<'a>) -> Result<&'a [Entry]> {
        let (blocks, scratch) = Blocks::<R>::pack(&self.pairs, exec, &plan.blocks, slices)?;
        let (lists, axes, k, [queries, points]) =
            (slices.take::<Entry>(plan.lists), self.pairs.axes(None), self.k, blocks.counts);
        let (down, share) = (self.padded_rows() / ROWS, points.div_ceil(plan.shares).next_multiple_of(COLUMNS));
        plan.blocks.threads.for_each_with(
            scratch,
            lists.chunks_exact_mut(ROWS * k).enumerate(),
            |values, (task, lists)| {
                let ([a, b, _], row, start) =
                    (axes.offsets(task / down % axes.count()), task % down * ROWS, task / down / axes.count() * share);
                lists.fill(NONE);
                if row < queries {
                    self.scan(
                        &blocks,
                        [a, b],
                        row..queries.min(row + ROWS),
                        start..points.min(start + share),
                        values,
                        lists,
                    );
                }
            },
        )?;
        let (merged, rest) = lists.split_at_mut(lists.len() / plan.shares);
        for share in rest.chunks_exact(merged.len()) {
            merged
                .chunks_exact_mut(k)
                .zip(share.chunks_exact(k))
                .for_each(|(list, more)| more.iter().for_each(|&entry| offer(list, entry)));
        }
        self.store(merged);
        Ok(merged)
    }

    /// Offers the points in `columns` to the lists of the queries in `rows`.
    fn scan<R: Real>(
        &self,
        blocks: &Blocks<R>,
        entries: [isize; 2],
        rows: Range<usize>,
        columns: Range<usize>,
        scratch: &mut [R],
        lists: &mut [Entry],
    ) {
        let (k, panel, mut next) = (self.k, blocks.plan.panel, columns.start);
        while next < columns.end && self.window.is_none() && Screen::serves(blocks, k) {
            let span = next..columns.end.min(next + COLUMNS * panel);
            let (values, estimates) = scratch.split_at_mut(ROWS * COLUMNS);
            let (screen, mut computed) = (Screen::new(blocks, entries, rows.clone(), span.clone(), estimates), 0);
            for (query, list) in rows.clone().zip(lists.chunks_exact_mut(k)) {
                let known = distance(&list[k - 1]).powi(if self.pairs.metric == Metric::Euclidean { 2 } else { 1 });
                for first in screen.panels(query - rows.start, estimates, k, known).map(|index| next + index * panel) {
                    let columns = first..span.end.min(first + panel);
                    blocks.compute(entries, query..query + 1, columns.clone(), values);
                    self.offer_row(list, query, first, &values[..columns.len()]);
                    computed += panel;
                }
            }
            next = span.end;
            // Far from the origin, products rule out too little.
            if 8 * computed > rows.len() * span.len() {
                break;
            }
        }
        for first in (next..columns.end).step_by(COLUMNS) {
            let columns = first..columns.end.min(first + COLUMNS);
            blocks.compute(entries, rows.clone(), columns.clone(), scratch);
            for ((query, values), list) in
                rows.clone().zip(scratch.chunks_exact(COLUMNS)).zip(lists.chunks_exact_mut(k))
            {
                self.offer_row(list, query, first, &values[..columns.len()]);
            }
        }
    }

    #[inline(always)]
    fn offer_row<R: Real>(&self, list: &mut [Entry], query: usize, first: usize, values: &[R]) {
        for (values, first) in values.chunks(32).zip((first..).step_by(32)) {
            // Most runs hold nothing nearer, which a vectorised count shows. An unfilled list's bound is NaN.
            let bound = R::from_f64(f64::from_bits(list[self.k - 1][0]));
            if values.iter().map(|&value| u32::from(value >= bound)).sum::<u32>() as usize == values.len() {
                continue;
            }
            for (point, value) in (first..).zip(values) {
                let key = if value.to_f64().is_nan() { f64::NAN } else { value.to_f64() }.to_bits();
                if key < list[self.k - 1][0] && self.window.as_ref().is_none_or(|window| window.holds(query, point)) {
                    offer(list, [key, point as u64]);
                }
            }
        }
    }

    fn store(&self, lists: &[Entry]) {
        for result in self.distances.iter().chain(&self.indices) {
            let (axes, [row_stride, stride]) = (result.axes(), result.strides());
            for (batch, lists) in lists.chunks_exact(self.padded_rows() * self.k).enumerate() {
                let start = axes.offsets(batch)[0];
                for (i, entry) in lists[..result.rows() * self.k].iter().enumerate() {
                    let at = start + (i / self.k) as isize * row_stride + (i % self.k) as isize * stride;
                    match result.tensor.dtype {
                        DType::I32 | DType::I64 => store_index(&result.tensor, at, entry[1]),
                        _ => Floats::new(&result.tensor).set(at, distance(entry)),
                    }
                }
            }
        }
    }
}

impl OnCpu for Knn {
    type Plan = SearchPlan;

    fn plan(&self, exec: &Exec, layout: &mut Layout) -> Result<SearchPlan> {
        let (blocks, rows) = (BlockPlan::new(&self.pairs, exec, layout)?, self.pairs.batch() * self.padded_rows());
        let shares = blocks.threads.count().div_ceil((rows / ROWS).max(1));
        Ok(SearchPlan { blocks, shares, lists: layout.reserve(&[shares, rows, self.k, size_of::<Entry>()])? })
    }

    fn run(&self, exec: &Exec, plan: &SearchPlan, workspace: &mut Workspace) -> Result<()> {
        self.search(exec, plan, &mut workspace.slices()).map(drop)
    }
}

impl OnCpu for Match {
    type Plan = (SearchPlan, Option<SearchPlan>);

    fn plan(&self, exec: &Exec, layout: &mut Layout) -> Result<Self::Plan> {
        Ok((
            self.forward.plan(exec, layout)?,
            self.reverse.as_ref().map(|reverse| reverse.plan(exec, layout)).transpose()?,
        ))
    }

    fn run(&self, exec: &Exec, plans: &Self::Plan, workspace: &mut Workspace) -> Result<()> {
        let mut slices = workspace.slices();
        let forward = self.forward.search(exec, &plans.0, &mut slices)?;
        let reverse = self
            .reverse
            .as_ref()
            .zip(plans.1.as_ref())
            .map(|(reverse, plan)| reverse.search(exec, plan, &mut slices))
            .transpose()?;
        for (query, list) in forward.chunks_exact(2).take(self.matches.count()).enumerate() {
            let (best, second) = (distance(&list[0]), distance(&list[1]));
            let passes = list[0] != NONE
                && best <= self.max_distance
                && (self.ratio == 0.0 || second.is_nan() || best < self.ratio * second)
                && reverse.is_none_or(|reverse| reverse[list[0][1] as usize][1] == query as u64);
            store_index(&self.matches, self.matches.offset([query]), if passes { list[0][1] } else { u64::MAX });
        }
        Ok(())
    }
}
