//! The CPU back end. Both sides are packed; tasks compute blocks of distances and store or select from them.

mod backward;
mod block;
mod nearest;
mod screen;

use tenon_core::OnCpu;
use tenon_core::cpu::{Floats, Real};
use tenon_core::{DType, Exec, Layout, Result, Workspace};

use crate::check::Cdist;
use block::{BlockPlan, Blocks, COLUMNS, ROWS};

impl OnCpu for Cdist {
    type Plan = BlockPlan;

    fn plan(&self, exec: &Exec, layout: &mut Layout) -> Result<BlockPlan> {
        BlockPlan::new(&self.pairs, exec, layout)
    }

    fn run(&self, exec: &Exec, plan: &BlockPlan, workspace: &mut Workspace) -> Result<()> {
        match self.pairs.real() {
            _ if self.output.tensor.is_empty() => Ok(()),
            DType::F64 => self.store::<f64>(exec, plan, workspace),
            _ => self.store::<f32>(exec, plan, workspace),
        }
    }
}

impl Cdist {
    fn store<R: Real>(&self, exec: &Exec, plan: &BlockPlan, workspace: &mut Workspace) -> Result<()> {
        let (blocks, scratch) = Blocks::<R>::pack(&self.pairs, exec, plan, &mut workspace.slices())?;
        let (output, [row_stride, stride], axes) =
            (Floats::new(&self.output.tensor), self.output.strides(), self.pairs.axes(Some(&self.output.tensor)));
        let [rows, columns] = blocks.counts;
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
