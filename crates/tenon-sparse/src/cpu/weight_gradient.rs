//! The gradients of a convolution's weight and bias. A task owns one tap of one group for one share of the rows, and
//! copies its pairs side by side, a batch at a time. The shares do not depend on the threads.

use pulp::{Simd, WithSimd};
use tenon_core::cpu::product::{Pitched, add_outer_products};
use tenon_core::cpu::{Floats, Real, Threads};
use tenon_core::{DType, Exec, Layout, Region, Result, Workspace};

use super::rows::Table;
use crate::check::{ConvBackward, Gather};

const BATCH: usize = 128;

#[derive(Clone, Copy, Debug)]
pub struct WeightPlan {
    threads: Threads,
    shares: usize,
    /// A channelwise layer is one group, whose totals are one row.
    groups: usize,
    /// Of a group: its outputs and its channels.
    widths: [usize; 2],
    channelwise: bool,
    columns: usize,
    batches: Region,
    /// [share][tap][group][output][column].
    totals: Region,
    /// The totals, and one row.
    bias: Region,
}

impl WeightPlan {
    pub fn new(problem: &ConvBackward, exec: &Exec, layout: &mut Layout) -> Result<Self> {
        let (layer, map, dtype) = (&problem.conv.weights, &problem.conv.gather.map, problem.conv.dtype());
        let channelwise = layer.is_channelwise();
        let (groups, widths) = if channelwise {
            (1, [layer.groups; 2])
        } else {
            (layer.groups, [layer.group_outputs, layer.group_channels])
        };
        let (wanted, none) = (usize::from(problem.weight.is_some()), Region::default());
        let mut plan = Self {
            threads: exec.threads.for_work(map.output_rows.saturating_mul(layer.tensor.count()) / 4),
            shares: (64 / (layer.taps() * groups)).min(map.output_rows / 1024).max(1),
            groups,
            widths,
            channelwise,
            columns: widths[1].next_multiple_of(exec.isa.panel_for(dtype)),
            batches: none,
            totals: none,
            bias: none,
        };
        plan.batches = layout.reserve(&[wanted, plan.threads.count(), plan.batch_values(), dtype.sum_type().size()])?;
        plan.totals =
            layout.reserve(&[wanted, plan.shares, layer.taps(), groups, plan.task_totals(), size_of::<f64>()])?;
        plan.bias = layout.reserve(&[problem.bias.map_or(0, |bias| 2 * bias.count()), size_of::<f64>()])?;
        Ok(plan)
    }

    /// Off the powers of two on which cache sets collide, and with room for a register tile to read past the end.
    fn pitches(&self) -> [usize; 2] {
        [self.widths[0] + 16, self.columns + 16]
    }

    fn batch_values(&self) -> usize {
        BATCH * (self.pitches()[0] + self.pitches()[1])
    }

    fn task_totals(&self) -> usize {
        self.columns * if self.channelwise { 1 } else { self.widths[0] }
    }

    pub fn run(&self, problem: &ConvBackward, exec: &Exec, workspace: &mut Workspace) -> Result<()> {
        if problem.conv.dtype() == DType::F64 {
            self.run_as::<f64>(problem, exec, workspace)
        } else {
            self.run_as::<f32>(problem, exec, workspace)
        }
    }

    fn run_as<R: Real>(&self, problem: &ConvBackward, exec: &Exec, workspace: &mut Workspace) -> Result<()> {
        let (gather, mut slices) = (&problem.conv.gather, workspace.slices());
        let (batches, totals) = (slices.take::<R>(self.batches), slices.take::<f64>(self.totals));
        if let Some(bias) = &problem.bias {
            let (sums, values) = slices.take::<f64>(self.bias).split_at_mut(bias.count());
            sums.fill(0.0);
            for row in 0..Table::new(&gather.map).count {
                Floats::new(&gather.output).read(gather.output.offset([row]), gather.output.strides()[1], values);
                sums.iter_mut().zip(&*values).for_each(|(sum, value)| *sum += value);
            }
            Floats::new(bias).write(0, bias.strides()[0], sums);
        }
        let Some(view) = &problem.weight else { return Ok(()) };
        batches.fill(R::ZERO);
        self.threads.for_each_with(
            batches.chunks_exact_mut(self.batch_values()),
            totals.chunks_exact_mut(self.task_totals()).enumerate(),
            |batch, (index, totals)| exec.isa.run(Task { plan: self, gather, index, batch, totals }),
        )?;

        let (first, rest) = totals.split_at_mut(totals.len() / self.shares);
        for share in rest.chunks_exact(first.len()) {
            first.iter_mut().zip(share).for_each(|(total, more)| *total += more);
        }
        let (values, stride) =
            (Floats::new(&view.tensor), if self.channelwise { view.group_stride } else { view.channel_stride });
        for (index, totals) in first.chunks_exact(self.task_totals()).enumerate() {
            for (output, totals) in totals.chunks_exact(self.columns).enumerate() {
                values.write(
                    view.offset(index % self.groups, output, index / self.groups),
                    stride,
                    &totals[..self.widths[1]],
                );
            }
        }
        Ok(())
    }
}

struct Task<'a, R> {
    plan: &'a WeightPlan,
    gather: &'a Gather,
    index: usize,
    batch: &'a mut [R],
    totals: &'a mut [f64],
}

impl<R: Real> WithSimd for Task<'_, R> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { plan, gather, index, batch, totals } = self;
        let (table, taps, pitches) = (Table::new(&gather.map), gather.map.taps(), plan.pitches());
        let (group, tap, share) = (index % plan.groups, index / plan.groups % taps, index / plan.groups / taps);
        let rows = table.count * share / plan.shares..table.count * (share + 1) / plan.shares;
        let entries = table.entries(&rows).iter().skip(tap).step_by(taps);
        let mut pairs = rows.zip(entries).filter(|&(_, &entry)| table.is_input(entry));
        let (outputs, inputs) = batch.split_at_mut(BATCH * pitches[0]);
        let sides = [&gather.output, &gather.features].map(|tensor| (Floats::new(tensor), tensor));
        totals.fill(0.0);
        loop {
            let mut count = 0;
            for (row, &entry) in pairs.by_ref().take(BATCH) {
                for (side, (row, target)) in
                    [(row, &mut *outputs), (entry as usize, &mut *inputs)].into_iter().enumerate()
                {
                    let ((values, tensor), width) = (&sides[side], plan.widths[side]);
                    values.read(
                        tensor.offset([row, group * width]),
                        tensor.strides()[1],
                        &mut target[count * pitches[side]..][..width],
                    );
                }
                count += 1;
            }
            if count == 0 {
                return;
            }
            if !plan.channelwise {
                let sides =
                    [Pitched { values: outputs, pitch: pitches[0] }, Pitched { values: inputs, pitch: pitches[1] }];
                add_outer_products(simd, sides, count, plan.columns, totals);
                continue;
            }
            for (output, input) in outputs.chunks_exact(pitches[0]).zip(inputs.chunks_exact(pitches[1])).take(count) {
                totals.iter_mut().zip(output).zip(input).for_each(|((total, &a), &b)| *total += (a * b).to_f64());
            }
        }
    }
}
