//! Gradients. That of a convolution's features is the forward pass on the reversed map.

use tenon_core::OnCpu;
use tenon_core::cpu::{Cells, Floats, Threads, clamped_count};
use tenon_core::{Device, Exec, Layout, Region, Result, Tensor, Workspace};

use super::rows::{TASK_ROWS, Table};
use super::weight_gradient::WeightPlan;
use crate::check::{Conv, ConvBackward, Map, PoolBackward, ReduceBackward, Reduction};

/// Fills `reversed`, in the workspace.
fn reverse(map: &Map, reversed: Map, memory: Region, workspace: &Workspace) -> Result<Map> {
    let reversed = Map { memory: workspace.words("map", memory, Device::Cpu)?, ..reversed };
    let (table, words, taps) = (Table::new(map), Cells::<i32>::new(&reversed.memory), map.taps());
    words.set(0, reversed.output_rows as i32);
    words.fill(Map::TABLE_START as isize, reversed.output_rows * taps, -1);
    for row in 0..table.count {
        table
            .inputs(row)
            .for_each(|(tap, input)| words.set((Map::TABLE_START + input * taps + tap) as isize, row as i32));
    }
    Ok(reversed)
}

impl OnCpu for ConvBackward {
    /// With the reversed map.
    type Plan = (Region, Option<<Conv as OnCpu>::Plan>, WeightPlan);

    fn plan(&self, exec: &Exec, layout: &mut Layout) -> Result<Self::Plan> {
        let transposed = self.transposed();
        let reversed = transposed.map(|conv| conv.gather.map).filter(|map| !map.symmetric);
        Ok((
            layout.reserve(&[reversed.map_or(0, |map| map.bytes())])?,
            transposed.map(|conv| conv.plan(exec, layout)).transpose()?,
            WeightPlan::new(self, exec, layout)?,
        ))
    }

    fn pack(&self, exec: &Exec, (_, features, _): &Self::Plan, workspace: &mut Workspace) -> Result<()> {
        self.transposed().zip(features.as_ref()).map_or(Ok(()), |(conv, plan)| conv.pack(exec, plan, workspace))
    }

    fn run(&self, exec: &Exec, (memory, features, weights): &Self::Plan, workspace: &mut Workspace) -> Result<()> {
        if let Some((mut conv, plan)) = self.transposed().zip(features.as_ref()) {
            if memory.bytes > 0 {
                conv.gather.map = reverse(&self.conv.gather.map, conv.gather.map, *memory, workspace)?;
            }
            conv.run(exec, plan, workspace)?;
        }
        weights.run(self, exec, workspace)
    }
}

fn read(tensor: &Tensor, row: usize, channel: usize) -> f64 {
    Floats::new(tensor).get(tensor.offset([row, channel]))
}

fn read_row(tensor: &Tensor, row: usize, values: &mut [f64]) {
    Floats::new(tensor).read(tensor.offset([row]), tensor.strides()[1], values);
}

impl OnCpu for PoolBackward {
    /// With the reversed map, and four rows for each thread.
    type Plan = (Threads, Region, Region);

    fn plan(&self, exec: &Exec, layout: &mut Layout) -> Result<Self::Plan> {
        let threads = exec.threads.for_work(32 * self.pool.gather.features.count());
        Ok((
            threads,
            layout.reserve(&[self.reversed().bytes()])?,
            layout.reserve(&[threads.count(), 4, self.pool.gather.channels(), size_of::<f64>()])?,
        ))
    }

    fn run(&self, _: &Exec, (threads, memory, scratch): &Self::Plan, workspace: &mut Workspace) -> Result<()> {
        let (gather, channels) = (&self.pool.gather, self.pool.gather.channels());
        if gather.features.is_empty() {
            return Ok(());
        }
        let reversed = reverse(&gather.map, self.reversed(), *memory, workspace)?;
        let (forward, table, result) = (Table::new(&gather.map), Table::new(&reversed), Floats::new(&gather.features));
        let winners = self.pool.winners.map(|tensor| (Cells::<i32>::new(&tensor), tensor));
        let scratch = workspace.slices().take::<f64>(*scratch).chunks_exact_mut(4 * channels);
        threads.for_each_with(scratch, (0..table.count).step_by(TASK_ROWS), |scratch, first| {
            let mut rows = scratch.chunks_exact_mut(channels);
            let [sums, incoming, own, largest] = [(); 4].map(|()| rows.next().unwrap_or_default());
            for row in first..table.count.min(first + TASK_ROWS) {
                sums.fill(0.0);
                for (tap, output) in table.inputs(row) {
                    read_row(&gather.output, output, incoming);
                    if let Some([features, maxima]) = &self.values {
                        read_row(features, row, own);
                        read_row(maxima, output, largest);
                    }
                    let inputs = if self.pool.reduction == Reduction::Mean {
                        forward.inputs(output).count() as f64
                    } else {
                        1.0
                    };
                    for channel in 0..channels {
                        let gets = match &winners {
                            Some((cells, tensor)) => cells.get(tensor.offset([output, channel])) == tap as i32,
                            None => self.values.is_none() || own[channel] == largest[channel],
                        };
                        sums[channel] += if gets { incoming[channel] / inputs } else { 0.0 };
                    }
                }
                result.write(gather.features.offset([row]), gather.features.strides()[1], sums);
            }
        })
    }
}

impl OnCpu for ReduceBackward {
    type Plan = Region;

    fn plan(&self, _: &Exec, layout: &mut Layout) -> Result<Region> {
        layout.reserve(&[self.tallies(), size_of::<u32>()])
    }

    fn run(&self, exec: &Exec, tallies: &Region, workspace: &mut Workspace) -> Result<()> {
        let (owners, result, tallies) =
            (Cells::<u32>::new(&self.owners), Floats::new(&self.result), workspace.slices().take::<u32>(*tallies));
        let (outputs, channels) = (self.incoming.shape()[0], self.incoming.shape()[1]);
        let owned = || {
            let rows = 0..clamped_count(&self.count, self.owners.count());
            rows.map(|row| (row, owners.get(self.owners.offset([row])) as usize)).filter(|&(_, owner)| owner < outputs)
        };
        tallies.fill(0);
        owned().filter(|_| self.reduction == Reduction::Mean).for_each(|(_, owner)| tallies[owner] += 1);
        result.clear(&self.result, &exec.threads)?;
        for ((row, owner), channel) in owned().flat_map(|pair| (0..channels).map(move |channel| (pair, channel))) {
            if let Some([features, maxima]) = &self.values {
                let taken = &mut tallies[owner * channels + channel];
                if *taken != 0 || read(features, row, channel) != read(maxima, owner, channel) {
                    continue;
                }
                *taken = 1;
            }
            let rows = if self.reduction == Reduction::Mean { tallies[owner].into() } else { 1.0 };
            result.set(self.result.offset([row, channel]), read(&self.incoming, owner, channel) / rows);
        }
        Ok(())
    }
}
