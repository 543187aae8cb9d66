//! Nearest neighbours and matching. Each task keeps lists for some queries over one share of the points.

use std::ops::Range;

use tenon_core::cpu::{Cells, Floats, Threads};
use tenon_core::workspace::Slices;
use tenon_core::{DType, Exec, Layout, OnCpu, Region, Result, Workspace};

use super::block::{BlockPlan, Blocks, COLUMNS, ROWS};
use super::keys::Place;
use super::lists::{self, Entry, NONE, distance, offer};
use super::scan::scan;
use super::spatial::{InSpace, InWindow, Search};
use super::tree::{self, Tree};
use crate::check::{Axes, Knn, Match};
use crate::pack::cpu::{RowMajor, reserve_row_major};

#[derive(Debug)]
enum Route {
    Blocks(BlockPlan),
    Trees { sides: [Region; 2], trees: Region },
}

#[derive(Debug)]
pub struct SearchPlan {
    route: Route,
    threads: Threads,
    /// With few queries, threads share out the points instead.
    shares: usize,
    /// Whether `lists` is [share][task][query][k], or only each thread's [query][k].
    keeps_lists: bool,
    lists: Region,
}

/// Offers the points in `columns` to a list of `k` for each query in `rows`.
pub struct Task<'a> {
    /// The two sides' batch entries.
    pub entries: [isize; 2],
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub lists: &'a mut [Entry],
    pub k: usize,
}

impl Knn {
    /// A task's queries, and the length of a list. That needs no more entries than there are points, except for a match.
    fn task_shape(&self) -> [usize; 2] {
        [self.pairs.sides[0].rows().clamp(1, ROWS), self.k.min(self.pairs.sides[1].rows().max(2))]
    }

    fn tasks_down(&self) -> usize {
        self.pairs.sides[0].rows().div_ceil(ROWS)
    }

    fn plan_on_cpu(&self, exec: &Exec, layout: &mut Layout, keeps_lists: bool) -> Result<SearchPlan> {
        let ([_, points], tasks) = (&self.pairs.sides, self.pairs.batch() * self.tasks_down());
        let (route, threads, shares) = if self.window.is_some() || self.suits_a_tree() {
            let size = if self.window.is_some() { size_of::<f32>() } else { self.pairs.real().size() };
            let sides = reserve_row_major(&self.pairs, layout)?;
            let trees = layout.reserve(&[points.batch(), tree::size(points.rows()), size])?;
            (
                Route::Trees { sides, trees },
                exec.threads.for_work((self.queries() + points.rows()).saturating_mul(256)),
                1,
            )
        } else {
            let blocks = BlockPlan::new(&self.pairs, exec, layout)?;
            let threads = blocks.threads;
            (Route::Blocks(blocks), threads, threads.count().div_ceil(tasks.max(1)))
        };
        let (keeps_lists, [rows, k]) = (keeps_lists || shares > 1, self.task_shape());
        let lists = layout.reserve(&[
            if keeps_lists { shares * tasks } else { threads.count() },
            rows,
            k,
            size_of::<Entry>(),
        ])?;
        Ok(SearchPlan { route, threads, shares, keeps_lists, lists })
    }

    /// Stores the results that were asked for, and returns the lists.
    fn search<'a>(&self, exec: &Exec, plan: &SearchPlan, slices: &mut Slices<'a>) -> Result<&'a [Entry]> {
        match self.pairs.real() {
            _ if self.queries() * self.k == 0 => Ok(&[]),
            DType::F64 => self.search_as::<f64>(exec, plan, slices),
            _ => self.search_as::<f32>(exec, plan, slices),
        }
    }

    fn search_as<'a, R: Place>(&self, exec: &Exec, plan: &SearchPlan, slices: &mut Slices<'a>) -> Result<&'a [Entry]> {
        let (sides, trees) = match &plan.route {
            Route::Trees { sides, trees } => (RowMajor::<R>::both(&self.pairs, &plan.threads, sides, slices)?, *trees),
            Route::Blocks(blocks) => {
                let (blocks, scratch) = Blocks::<R>::pack(&self.pairs, exec, blocks, slices)?;
                return self.fill_lists(plan, slices, scratch, |scratch, task| scan(&blocks, task, scratch));
            }
        };
        let (sides, metric, points) =
            (sides.each_ref().map(RowMajor::get), self.pairs.metric, self.pairs.sides[1].rows());
        if let Some(window) = &self.window {
            let memory = slices.take(trees);
            self.build_window_tree(plan.threads, window, memory)?;
            let tree = Tree::new(memory, points);
            return self.fill_lists(plan, slices, std::iter::repeat(()), |(), task| {
                exec.isa.run(InWindow(Search { metric, sides, tree, task }, window))
            });
        }
        let (memory, size) = (slices.take(trees), tree::size(points));
        self.build_trees(plan.threads, sides[1], memory)?;
        self.fill_lists(plan, slices, std::iter::repeat(()), |(), task| {
            let tree = Tree::new(&memory[task.entries[1] as usize * size..][..size], points);
            exec.isa.run(InSpace(Search { metric, sides, tree, task }))
        })
    }

    fn fill_lists<'a, S: Iterator + Send>(
        &self,
        plan: &SearchPlan,
        slices: &mut Slices<'a>,
        scratch: S,
        fill: impl Fn(&mut S::Item, Task) + Sync,
    ) -> Result<&'a [Entry]> {
        let (lists, axes, [height, k]) = (slices.take::<Entry>(plan.lists), self.pairs.axes(None), self.task_shape());
        let (down, tasks) = (self.tasks_down(), axes.count() * self.tasks_down());
        let results = [&self.distances, &self.indices].map(|result| result.map(|it| it.axes()).unwrap_or_default());
        let run = |own: &mut S::Item, task: usize, lists: &mut [Entry]| {
            let ([a, b, _], row) = (axes.offsets(task % tasks / down), task % down * ROWS);
            let (queries, points) =
                (self.pairs.sides[0].count_of(a as usize), self.pairs.sides[1].count_of(b as usize));
            let share = points.div_ceil(plan.shares).next_multiple_of(COLUMNS);
            let (rows, start) = (row..queries.min(row + ROWS), task / tasks * share);
            lists.fill(NONE);
            if !rows.is_empty() {
                fill(own, Task { entries: [a, b], rows, columns: start..points.min(start + share), lists, k });
            }
            if plan.shares == 1 {
                self.store(&results, task, lists);
            }
        };
        let blocks = lists.chunks_exact_mut(height * k);
        if plan.keeps_lists {
            plan.threads.for_each_with(scratch, blocks.enumerate(), |own, (task, lists)| run(own, task, lists))?;
        } else {
            plan.threads.for_each_with(scratch.zip(blocks), 0..tasks, |(own, lists), task| run(own, task, lists))?;
        }
        let (merged, rest) = lists.split_at_mut(lists.len() / plan.shares);
        if plan.shares > 1 {
            for (list, more) in rest.chunks_exact(k).enumerate() {
                more.iter().for_each(|&entry| offer(&mut merged[list % (tasks * height) * k..][..k], entry));
            }
            merged.chunks_exact_mut(height * k).enumerate().for_each(|(task, lists)| self.store(&results, task, lists));
        }
        Ok(merged)
    }

    /// `axes` are those of the distances and of the indices.
    fn store(&self, axes: &[Axes; 2], task: usize, lists: &mut [Entry]) {
        let ([_, k], batch, first) = (self.task_shape(), task / self.tasks_down(), task % self.tasks_down() * ROWS);
        lists.chunks_exact_mut(k).for_each(lists::finish);
        for (result, axes) in [&self.distances, &self.indices].into_iter().zip(axes) {
            let Some(result) = result else { continue };
            let (start, [row_stride, stride]) = (axes.offsets(batch)[0], result.strides());
            let rows = (first..result.rows()).map(|row| start + row as isize * row_stride).zip(lists.chunks_exact(k));
            match result.tensor.dtype {
                DType::I64 => {
                    self.write(rows, stride, Cells::new(&result.tensor), |cells, at, entry| cells.set(at, entry[1]))
                }
                DType::I32 => self
                    .write(rows, stride, Cells::new(&result.tensor), |cells, at, entry| cells.set(at, entry[1] as u32)),
                _ => self.write(rows, stride, Floats::new(&result.tensor), |floats, at, entry| {
                    floats.set(at, distance(entry))
                }),
            }
        }
    }

    /// `rows` are each list with its place in the result.
    fn write<'a, T>(
        &self,
        rows: impl Iterator<Item = (isize, &'a [Entry])>,
        stride: isize,
        target: T,
        set: impl Fn(&T, isize, &Entry),
    ) {
        for (start, list) in rows {
            (0..self.k)
                .for_each(|place| set(&target, start + place as isize * stride, list.get(place).unwrap_or(&NONE)));
        }
    }
}

impl OnCpu for Knn {
    type Plan = SearchPlan;

    fn plan(&self, exec: &Exec, layout: &mut Layout) -> Result<SearchPlan> {
        self.plan_on_cpu(exec, layout, false)
    }

    fn run(&self, exec: &Exec, plan: &SearchPlan, workspace: &mut Workspace) -> Result<()> {
        self.search(exec, plan, &mut workspace.slices()).map(drop)
    }
}

impl OnCpu for Match {
    type Plan = (SearchPlan, Option<SearchPlan>);

    fn plan(&self, exec: &Exec, layout: &mut Layout) -> Result<Self::Plan> {
        Ok((
            self.forward.plan_on_cpu(exec, layout, true)?,
            self.reverse.as_ref().map(|reverse| reverse.plan_on_cpu(exec, layout, true)).transpose()?,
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
        let partner = |(query, list): (usize, &[Entry])| {
            let (best, second) = (distance(&list[0]), distance(&list[1]));
            let passes = list[0] != NONE
                && best <= self.max_distance
                && (self.ratio == 0.0 || second.is_nan() || best < self.ratio * second)
                && reverse.is_none_or(|reverse| reverse[list[0][1] as usize][1] == query as u64);
            (self.matches.offset([query]), if passes { list[0][1] } else { u64::MAX })
        };
        let partners = forward.chunks_exact(2).take(self.matches.count()).enumerate().map(partner);
        if self.matches.dtype == DType::I64 {
            let cells = Cells::new(&self.matches);
            partners.for_each(|(at, index)| cells.set(at, index));
        } else {
            let cells = Cells::new(&self.matches);
            partners.for_each(|(at, index)| cells.set(at, index as u32));
        }
        Ok(())
    }
}
