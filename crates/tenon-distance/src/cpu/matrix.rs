//! The matrix of distances.

use std::ops::Range;

use pulp::{Simd, WithSimd};
use tenon_core::cpu::{Floats, Real, Threads};
use tenon_core::{DType, Exec, Layout, OnCpu, Region, Result, Workspace};

use super::block::{BlockPlan, Blocks, COLUMNS, ROWS};
use super::pair::{between, from_squares, is_doubtful, sum};
use crate::check::{Axes, Cdist, Metric, Pairs};
use crate::pack::cpu::{Packed, RowMajor, reserve_row_major};

/// So many distances of small matrices make a task.
const TASK_PAIRS: usize = 1024;

#[derive(Debug)]
pub enum MatrixPlan {
    Blocks(BlockPlan),
    /// With each side's room.
    Pairwise(Threads, [Region; 2]),
}

impl Pairs {
    /// Whether each batch entry is so small that packing it would cost more than it saves.
    pub(super) fn are_few(&self) -> bool {
        let [rows, columns] = self.sides.map(|side| side.rows());
        rows * columns <= 64 || (rows * columns <= TASK_PAIRS && rows <= 4)
    }
}

impl OnCpu for Cdist {
    type Plan = MatrixPlan;

    fn plan(&self, exec: &Exec, layout: &mut Layout) -> Result<MatrixPlan> {
        if !self.pairs.are_few() {
            return BlockPlan::new(&self.pairs, exec, layout).map(MatrixPlan::Blocks);
        }
        let threads = exec.threads.for_work(self.output.tensor.count().saturating_mul(4 * self.pairs.width() + 32));
        Ok(MatrixPlan::Pairwise(threads, reserve_row_major(&self.pairs, layout)?))
    }

    fn run(&self, exec: &Exec, plan: &MatrixPlan, workspace: &mut Workspace) -> Result<()> {
        match self.pairs.real() {
            _ if self.output.tensor.is_empty() => Ok(()),
            DType::F64 => self.run_as::<f64>(exec, plan, workspace),
            _ => self.run_as::<f32>(exec, plan, workspace),
        }
    }
}

impl Cdist {
    fn run_as<R: Real>(&self, exec: &Exec, plan: &MatrixPlan, workspace: &mut Workspace) -> Result<()> {
        let (axes, [rows, columns]) =
            (&self.pairs.axes(Some(&self.output.tensor)), self.pairs.sides.map(|it| it.rows()));
        let (threads, regions) = match plan {
            MatrixPlan::Blocks(plan) => return self.by_blocks::<R>(exec, plan, axes, workspace),
            MatrixPlan::Pairwise(threads, regions) => (threads, regions),
        };
        let (sides, step) = (
            RowMajor::<R>::both(&self.pairs, threads, regions, &mut workspace.slices())?,
            TASK_PAIRS / (rows * columns),
        );
        threads.for_each((0..axes.count()).step_by(step), |first| {
            let entries = first..axes.count().min(first + step);
            exec.isa.run(Pairwise { problem: self, axes, sides: sides.each_ref().map(RowMajor::get), entries });
        })
    }

    fn by_blocks<R: Real>(&self, exec: &Exec, plan: &BlockPlan, axes: &Axes, workspace: &mut Workspace) -> Result<()> {
        let (blocks, scratch) = Blocks::<R>::pack(&self.pairs, exec, plan, &mut workspace.slices())?;
        let (output, [row_stride, stride]) = (Floats::new(&self.output.tensor), self.output.strides());
        let [rows, columns] = self.pairs.sides.map(|side| side.rows());
        let (down, across) = (rows.div_ceil(ROWS), columns.div_ceil(COLUMNS));
        plan.threads.for_each_with(scratch, 0..axes.count() * down * across, |values, task| {
            let ([a, b, start], row, column) =
                (axes.offsets(task / across / down), task / across % down * ROWS, task % across * COLUMNS);
            let (rows, columns) = (row..rows.min(row + ROWS), column..columns.min(column + COLUMNS));
            blocks.compute([a, b], rows.clone(), columns.clone(), values);
            for (row, values) in rows.zip(values.chunks_exact(COLUMNS)) {
                output.write(
                    start + row as isize * row_stride + column as isize * stride,
                    stride,
                    &values[..columns.len()],
                );
            }
        })
    }
}

/// Some whole batch entries.
struct Pairwise<'a, R> {
    problem: &'a Cdist,
    axes: &'a Axes,
    sides: [Packed<'a, R>; 2],
    entries: Range<usize>,
}

impl<R: Real> Pairwise<'_, R> {
    /// Calls `work` on each pair's value and rows. A `WIDTH` other than 0 is theirs, and unrolls the loops over it.
    #[inline(always)]
    fn for_each<const WIDTH: usize>(&self, values: &mut [R], work: impl Fn(&mut R, &[R], &[R])) {
        let [rows, columns] = self.problem.pairs.sides.map(|side| side.rows());
        let width = if WIDTH > 0 { WIDTH } else { self.sides[0].width() };
        for (entry, values) in self.entries.clone().zip(values.chunks_exact_mut(rows * columns)) {
            let [a, b, _] = self.axes.offsets(entry);
            let (a, b) = (self.sides[0].rows(a, &(0..rows)), self.sides[1].rows(b, &(0..columns)));
            for row in 0..rows {
                for (column, value) in values[row * columns..][..columns].iter_mut().enumerate() {
                    work(value, &a[row * width..][..width], &b[column * width..][..width]);
                }
            }
        }
    }
}

impl<R: Real> WithSimd for Pairwise<'_, R> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (Cdist { pairs, output }, mut values) = (self.problem, [R::ZERO; TASK_PAIRS]);
        let ([rows, columns], metric) = (pairs.sides.map(|side| side.rows()), pairs.metric);
        let values = &mut values[..self.entries.len() * rows * columns];
        if metric == Metric::Euclidean && pairs.width() == 3 {
            // Points in space are common, and their roots are cheaper a vector at a time.
            self.for_each::<3>(
                values,
                #[inline(always)]
                |value, a, b| *value = sum::<S, R, 2>(simd, a, b, 3),
            );
            if values.iter().map(|&sum| u32::from(is_doubtful(sum))).sum::<u32>() == 0 {
                values.iter_mut().for_each(|value| *value = value.sqrt());
            } else {
                self.for_each::<3>(
                    values,
                    #[inline(always)]
                    |value, a, b| *value = from_squares(metric, *value, a, b),
                );
            }
        } else {
            self.for_each::<0>(
                values,
                #[inline(always)]
                |value, a, b| *value = between(simd, metric, a, b),
            );
        }
        let (floats, [row_stride, stride]) = (Floats::new(&output.tensor), output.strides());
        if output.tensor.is_row_major() {
            return floats.write(self.axes.offsets(self.entries.start)[2], 1, values);
        }
        for (index, values) in values.chunks_exact(columns).enumerate() {
            let start = self.axes.offsets(self.entries.start + index / rows)[2];
            floats.write(start + (index % rows) as isize * row_stride, stride, values);
        }
    }
}
