//! Convolution. A task owns some output rows. For each tap it lists the rows that have a neighbour there and
//! multiplies those neighbours in place, so no product is with an absent row.

use std::array::from_fn;
use std::ops::Range;

use pulp::{Simd, WithSimd};
use tenon_core::OnCpu;
use tenon_core::cpu::Real;
use tenon_core::cpu::product::{TILE_ROWS, accumulate};
use tenon_core::{DType, Exec, Layout, Result, Workspace};

use super::rows::{Rows, TASK_ROWS, ones};
use crate::check::Conv;
use crate::pack::cpu::weights;
use crate::plan::CpuPlan;

/// Channels that are multiplied at a time: a panel of weights this deep stays in L1.
const DEPTH: usize = 256;

impl OnCpu for Conv {
    /// None for an empty output.
    type Plan = Option<CpuPlan>;

    fn plan(&self, exec: &Exec, layout: &mut Layout) -> Result<Self::Plan> {
        (!self.gather.output.is_empty()).then(|| CpuPlan::new(self, exec, layout)).transpose()
    }

    fn pack(&self, exec: &Exec, plan: &Self::Plan, workspace: &mut Workspace) -> Result<()> {
        match (plan, self.dtype()) {
            (None, _) => Ok(()),
            (Some(plan), DType::F64) => weights::<f64>(self, exec, plan, &mut workspace.slices()).map(drop),
            (Some(plan), _) => weights::<f32>(self, exec, plan, &mut workspace.slices()).map(drop),
        }
    }

    fn run(&self, exec: &Exec, plan: &Self::Plan, workspace: &mut Workspace) -> Result<()> {
        match (plan, self.dtype()) {
            (None, _) => Ok(()),
            (Some(plan), DType::F64) => convolve::<f64>(self, exec, plan, workspace),
            (Some(plan), _) => convolve::<f32>(self, exec, plan, workspace),
        }
    }
}

fn convolve<R: Real>(conv: &Conv, exec: &Exec, plan: &CpuPlan, workspace: &mut Workspace) -> Result<()> {
    let mut slices = workspace.slices();
    let (weights, plan) = (weights(conv, exec, plan, &mut slices)?, &plan.rows);
    let [copy, sums] = [plan.copy, plan.sums].map(|region| slices.take::<R>(region));
    let rows = &Rows::new(&conv.gather, &plan.threads, copy)?;
    rows.for_each_task(plan, sums, |sums, range| {
        exec.isa.run(Task { conv, rows, weights, range, sums, pitch: plan.sum_pitch })
    })
}

struct Task<'a, R> {
    conv: &'a Conv,
    rows: &'a Rows<'a, R>,
    weights: &'a [R],
    range: Range<usize>,
    sums: &'a mut [R],
    pitch: usize,
}

impl<R: Real> WithSimd for Task<'_, R> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let channelwise = self.conv.weights.is_channelwise();
        let (groups, outputs) =
            if channelwise { (1, self.pitch) } else { (self.conv.weights.groups, self.conv.weights.group_outputs) };
        for group in 0..groups {
            self.sums.fill(R::ZERO);
            if channelwise {
                self.sum_channelwise();
            } else {
                self.sum_group(simd, group);
            }
            for (row, sums) in self.range.clone().zip(self.sums.chunks_exact_mut(self.pitch)) {
                self.rows.finisher.finish([row, 0, 0], group * outputs, &mut sums[..outputs]);
            }
        }
    }
}

impl<R: Real> Task<'_, R> {
    #[inline(always)]
    fn sum_group<S: Simd>(&mut self, simd: S, group: usize) {
        let (channels, taps, panel) =
            (self.conv.weights.group_channels, self.conv.gather.map.taps(), 2 * R::lanes::<S>());
        let (table, rows) = (self.rows.table.entries(&self.range), self.rows);
        // The input row and the start of the sums of each pair.
        let mut pairs = [(0, 0); TASK_ROWS + TILE_ROWS];
        let mut inputs: [&[R]; TASK_ROWS + TILE_ROWS] = [&[]; _];
        let mut masks = [[0; _]; _];
        for tap in 0..taps {
            if tap % 32 == 0 {
                masks = rows.table.masks(&self.range, tap);
            }
            let mut count = 0;
            for (block, masks) in masks.iter().enumerate() {
                for index in ones(masks[tap % 32]).map(|row| 32 * block + row) {
                    (pairs[count], count) = ((table[index * taps + tap], index * self.pitch), count + 1);
                }
            }
            // The last tile is filled up with products into the spare row.
            let (padded, spare) = (count.next_multiple_of(TILE_ROWS), (pairs[0].0, TASK_ROWS * self.pitch));
            pairs[count..padded].fill(spare);

            let weights = &self.weights[(tap * self.conv.weights.groups + group) * channels * self.pitch..]
                [..channels * self.pitch];
            for start in (0..channels).step_by(DEPTH) {
                for (input, pair) in inputs.iter_mut().zip(&pairs[..padded]) {
                    *input = &rows.input(pair.0)[group * channels + start..];
                }
                for (index, weights) in weights.chunks_exact(channels * panel).enumerate() {
                    let weights = &weights[start * panel..channels.min(start + DEPTH) * panel];
                    for (pairs, inputs) in pairs[..padded].chunks_exact(TILE_ROWS).zip(inputs.chunks_exact(TILE_ROWS)) {
                        accumulate(
                            simd,
                            from_fn(|r| inputs[r]),
                            [weights],
                            self.sums,
                            from_fn(|r| pairs[r].1 + index * panel),
                        );
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn sum_channelwise(&mut self) {
        let table = self.rows.table.entries(&self.range).chunks_exact(self.conv.gather.map.taps());
        for (entries, sums) in table.zip(self.sums.chunks_exact_mut(self.pitch)) {
            for (&entry, weights) in entries.iter().zip(self.weights.chunks_exact(self.pitch)) {
                if self.rows.table.is_input(entry) {
                    for ((sum, &value), &weight) in sums.iter_mut().zip(self.rows.input(entry)).zip(weights) {
                        *sum += value * weight;
                    }
                }
            }
        }
    }
}
