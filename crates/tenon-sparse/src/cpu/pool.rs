//! Pooling through a map, and over whole samples.

use tenon_core::OnCpu;
use tenon_core::cpu::{Cells, Floats, Real};
use tenon_core::{DType, Exec, Layout, Region, Result, Workspace};

use super::list::List;
use super::rows::{RowPlan, Rows};
use crate::check::{GlobalPool, Pool, Reduction};
use crate::report::Source;

/// Whether `value` becomes the maximum of the `seen` values so far. NaN stays.
#[inline(always)]
fn overtakes<R: Real>(total: R, value: R, seen: usize) -> bool {
    seen == 0 || !(total.partial_cmp(&total).is_none() || total >= value)
}

impl Reduction {
    /// Takes `value` into `total`, which holds `seen` values so far.
    #[inline(always)]
    pub(super) fn step<R: Real>(self, total: R, value: R, seen: usize) -> R {
        match self {
            Self::Max if !overtakes(total, value, seen) => total,
            _ if seen == 0 || self == Self::Max => value,
            _ => total + value,
        }
    }

    #[inline(always)]
    pub(super) fn result<R: Real>(self, total: R, seen: usize) -> R {
        match self {
            _ if seen == 0 => R::ZERO,
            Self::Mean => total / R::from_f64(seen as f64),
            _ => total,
        }
    }
}

impl OnCpu for Pool {
    type Plan = RowPlan;

    fn plan(&self, exec: &Exec, layout: &mut Layout) -> Result<RowPlan> {
        RowPlan::new(&self.gather, exec, self.gather.channels(), self.gather.channels(), layout)
    }

    fn run(&self, _: &Exec, plan: &RowPlan, workspace: &mut Workspace) -> Result<()> {
        match self.gather.features.dtype {
            _ if self.gather.output.is_empty() => Ok(()),
            DType::F64 => pool::<f64>(self, plan, workspace),
            _ => pool::<f32>(self, plan, workspace),
        }
    }
}

fn pool<R: Real>(pool: &Pool, plan: &RowPlan, workspace: &mut Workspace) -> Result<()> {
    let mut slices = workspace.slices();
    let [copy, sums] = [plan.copy, plan.sums].map(|region| slices.take::<R>(region));
    let rows = Rows::new(&pool.gather, &plan.threads, copy)?;
    let winners = pool.winners.map(|tensor| (Cells::<i32>::new(&tensor), tensor));
    if let Some((cells, tensor)) = winners.as_ref().filter(|_| !pool.selects) {
        (0..tensor.count())
            .for_each(|index| cells.set(tensor.offset([index / plan.sum_pitch, index % plan.sum_pitch]), -1));
    }
    rows.for_each_task(plan, sums, |sums, range| {
        let totals = &mut sums[..plan.sum_pitch];
        for row in range {
            let mut seen = 0;
            for (tap, input) in rows.table.inputs(row) {
                let values = rows.input(input as i32);
                if let Some((cells, tensor)) = winners.as_ref().filter(|_| pool.selects) {
                    for (channel, (total, &value)) in totals.iter_mut().zip(values).enumerate() {
                        *total = if cells.get(tensor.offset([row, channel])) == tap as i32 {
                            value
                        } else if seen == 0 {
                            R::ZERO
                        } else {
                            *total
                        };
                    }
                    seen += 1;
                    continue;
                }
                if let Some((cells, tensor)) = &winners {
                    for channel in
                        (0..totals.len()).filter(|&channel| overtakes(totals[channel], values[channel], seen))
                    {
                        cells.set(tensor.offset([row, channel]), tap as i32);
                    }
                }
                totals
                    .iter_mut()
                    .zip(values)
                    .for_each(|(total, &value)| *total = pool.reduction.step(*total, value, seen));
                seen += 1;
            }
            totals.iter_mut().for_each(|total| *total = pool.reduction.result(*total, seen));
            rows.finisher.finish([row, 0, 0], 0, totals);
        }
    })
}

impl OnCpu for GlobalPool {
    /// Each sample's count and float64 totals, and one row of values.
    type Plan = [Region; 3];

    fn plan(&self, _: &Exec, layout: &mut Layout) -> Result<Self::Plan> {
        let (samples, channels) = (self.output.shape()[0], self.output.shape()[1]);
        Ok([
            layout.reserve(&[samples, size_of::<usize>()])?,
            layout.reserve(&[samples, channels, 8])?,
            layout.reserve(&[channels, 8])?,
        ])
    }

    fn run(&self, _: &Exec, plan: &Self::Plan, workspace: &mut Workspace) -> Result<()> {
        let mut slices = workspace.slices();
        let (seen, totals, values) =
            (slices.take::<usize>(plan[0]), slices.take::<f64>(plan[1]), slices.take::<f64>(plan[2]));
        let (features, [row_stride, stride], channels) =
            (Floats::new(&self.features), self.features.stride_array(), values.len());
        seen.fill(0);
        self.report.record(List::new(&self.sites, Source::GlobalPool).for_each(|row, site, _| {
            let sample = site.batch as usize;
            features.read(row as isize * row_stride, stride, values);
            for (total, &value) in totals[sample * channels..].iter_mut().zip(&*values) {
                *total = self.reduction.step(*total, value, seen[sample]);
            }
            seen[sample] += 1;
            None
        }))?;
        let (output, [row_stride, stride]) = (Floats::new(&self.output), self.output.stride_array());
        for (sample, &seen) in seen.iter().enumerate() {
            values
                .iter_mut()
                .zip(&totals[sample * channels..])
                .for_each(|(value, &total)| *value = self.reduction.result(total, seen));
            output.write(sample as isize * row_stride, stride, values);
        }
        Ok(())
    }
}
