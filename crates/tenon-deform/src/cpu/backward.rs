//! The gradients, a round of tiles at a time. Tasks first own tiles of pixels, then channels of the input's gradient,
//! then columns of the weight's. Every sum therefore has one order, whatever the number of threads.

use tenon_core::OnCpu;
use tenon_core::cpu::product::TILE_ROWS;
use tenon_core::cpu::{Floats, Real, Threads};
use tenon_core::{DType, Exec, Layout, Region, Result, Workspace};

use super::backward_tile::{Round, Stage, Task};
use super::images::{BORDER_TOP, Images};
use crate::check::{Backward, Bands};
use crate::plan::MAX_TILE_PIXELS;

/// Columns of the weight's gradient that one task sums. A multiple of every panel.
pub const TASK_COLUMNS: usize = 64;

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    threads: Threads,
    pub bands: Bands,
    images: usize,
    tiles: usize,
    /// A band's columns, padded to whole tasks.
    pub band_pitch: usize,
    /// From one pixel to the next, off the powers of two on which cache sets collide.
    pub column_pitch: usize,
    pub incoming_pitch: usize,
    /// Channels of the input's gradient that one task owns.
    pub part_channels: usize,
    /// The weights, the images, their gradient as [part][pixel][channel], and the tiles.
    regions: [Region; 4],
    /// [band][task][output][column].
    weight_totals: Region,
    bias_totals: Region,
}

impl Plan {
    /// The incoming gradient, the samples' gradient and the samples.
    pub fn tile_values(&self) -> usize {
        MAX_TILE_PIXELS * (self.incoming_pitch + 2 * self.column_pitch)
    }
}

impl OnCpu for Backward {
    type Plan = Plan;

    fn plan(&self, exec: &Exec, layout: &mut Layout) -> Result<Plan> {
        let (shape, size, bands) = (&self.conv.shape, self.conv.input.dtype.sum_type().size(), self.bands(16));
        let (images, [rows, pitch]) = (Images::<f32>::at_once(shape, size), Images::<f32>::padded_size(shape));
        let work = [images * shape.image_pixels(), shape.channels * shape.taps(), bands.outputs + 8];
        let threads = exec.threads.for_work(work.into_iter().fold(1, usize::saturating_mul));
        let band_pitch = (bands.channels * shape.taps()).next_multiple_of(TASK_COLUMNS);
        let part_channels = shape.channels.div_ceil(threads.count()).next_multiple_of(16).min(shape.channels);
        let mut plan = Plan {
            threads,
            bands,
            images,
            tiles: (2 * threads.count()).min((images * shape.image_pixels()).div_ceil(MAX_TILE_PIXELS)),
            band_pitch,
            column_pitch: bands.count * band_pitch + 16,
            incoming_pitch: shape.output_channels + TILE_ROWS,
            part_channels,
            regions: Default::default(),
            weight_totals: Region::default(),
            bias_totals: Region::default(),
        };
        plan.regions = [
            layout.reserve(&[shape.output_channels, band_pitch, size])?,
            layout.reserve(&[images, rows, pitch, shape.channels, size])?,
            layout.reserve(&[
                self.input.is_some().into(),
                images,
                rows,
                pitch,
                shape.channels.next_multiple_of(part_channels),
                size,
            ])?,
            layout.reserve(&[plan.tiles, plan.tile_values(), size])?,
        ];
        plan.weight_totals =
            layout.reserve(&[self.weight.is_some().into(), shape.output_channels, band_pitch, size_of::<f64>()])?;
        plan.bias_totals = layout.reserve(&[self.bias.is_some().into(), shape.output_channels, size_of::<f64>()])?;
        Ok(plan)
    }

    fn run(&self, exec: &Exec, plan: &Plan, workspace: &mut Workspace) -> Result<()> {
        if self.conv.input.dtype == DType::F64 {
            self.run_as::<f64>(exec, plan, workspace)
        } else {
            self.run_as::<f32>(exec, plan, workspace)
        }
    }
}

impl Backward {
    fn run_as<R: Real>(&self, exec: &Exec, plan: &Plan, workspace: &mut Workspace) -> Result<()> {
        let (conv, shape, threads, mut slices) = (&self.conv, &self.conv.shape, &plan.threads, workspace.slices());
        let [weights, packed_images, sums, tiles] = plan.regions.map(|region| slices.take::<R>(region));
        let [weight_totals, bias_totals] =
            [plan.weight_totals, plan.bias_totals].map(|region| slices.take::<f64>(region));
        self.pack_weights(plan, exec.isa.panel_for(conv.input.dtype), weights)?;
        weight_totals.fill(0.0);
        bias_totals.fill(0.0);
        tiles.fill(R::ZERO);
        let part_values = (sums.len() / shape.channels.div_ceil(plan.part_channels)).max(1);

        for first_image in (0..shape.batch).step_by(plan.images) {
            let images = first_image..shape.batch.min(first_image + plan.images);
            let packed = &Images::pack(conv, images.clone(), threads, packed_images)?;
            let end = images.end * shape.image_pixels();
            sums.fill(R::ZERO);
            for first in (first_image * shape.image_pixels()..end).step_by(plan.tiles * MAX_TILE_PIXELS) {
                let round = &Round {
                    problem: self,
                    plan,
                    images: packed,
                    pixels: first..end.min(first + plan.tiles * MAX_TILE_PIXELS),
                };
                let used = &mut tiles[..round.pixels.len().div_ceil(MAX_TILE_PIXELS) * plan.tile_values()];
                let run = |index, stage: Stage<R>| exec.isa.run(Task { round, index, stage });
                threads.for_each(used.chunks_exact_mut(plan.tile_values()).enumerate(), |(index, tile)| {
                    run(index, Stage::Tile { weights, tile })
                })?;
                let tiles = &*used;
                threads.for_each(sums.chunks_exact_mut(part_values).enumerate(), |(index, sums)| {
                    run(index, Stage::Input { tiles, sums })
                })?;
                let tasks = weight_totals.chunks_exact_mut((plan.bands.outputs * TASK_COLUMNS).max(1));
                threads.for_each(tasks.enumerate(), |(index, totals)| run(index, Stage::Weight { tiles, totals }))?;
                for pixel in (0..round.pixels.len()).filter(|_| self.bias.is_some()) {
                    let incoming = &tiles[pixel / MAX_TILE_PIXELS * plan.tile_values()
                        + pixel % MAX_TILE_PIXELS * plan.incoming_pitch..];
                    bias_totals.iter_mut().zip(incoming).for_each(|(total, value)| *total += value.to_f64());
                }
            }
            self.store_input(plan, images, sums, part_values)?;
        }
        self.bias.iter().for_each(|bias| Floats::new(bias).write(0, bias.strides()[0], bias_totals));
        self.store_weight(plan, weight_totals)
    }

    /// To [band][panel][output][column].
    fn pack_weights<R: Real>(&self, plan: &Plan, panel: usize, packed: &mut [R]) -> Result<()> {
        let (view, values, bands) = (self.conv.weights(), Floats::new(&self.conv.weight), &plan.bands);
        plan.threads.for_each(packed.chunks_exact_mut((bands.outputs * panel).max(1)).enumerate(), |(index, packed)| {
            let (band, first) = (index * panel / plan.band_pitch, index * panel % plan.band_pitch);
            packed.fill(R::ZERO);
            for column in first..(first + panel).min(bands.channels * view.taps()) {
                let (group, channel) = (column % bands.channels / view.group_channels, column % view.group_channels);
                let start = view.offset(band * bands.groups + group, 0, column / bands.channels)
                    + channel as isize * view.channel_stride;
                for output in 0..view.group_outputs {
                    packed[(group * view.group_outputs + output) * panel + column - first] =
                        values.get(start + output as isize * view.output_stride);
                }
            }
        })
    }

    fn store_input<R: Real>(
        &self,
        plan: &Plan,
        images: std::ops::Range<usize>,
        sums: &[R],
        part_values: usize,
    ) -> Result<()> {
        let Some(tensor) = self.input.filter(|tensor| !tensor.is_empty()) else { return Ok(()) };
        let (shape, values, width) = (&self.conv.shape, Floats::new(&tensor), plan.part_channels);
        let [rows, pitch] = Images::<R>::padded_size(shape);
        plan.threads.for_each(0..images.len() * shape.input[0], |index| {
            let (image, y) = (index / shape.input[0], index % shape.input[0]);
            // A few channels at a time: planes of a power-of-two size would all compete for one cache set.
            for first in (0..shape.channels).step_by(8) {
                let row = &sums[first / width * part_values
                    + ((image * rows + BORDER_TOP + y) * pitch + 1) * width
                    + first % width..];
                for x in 0..shape.input[1] {
                    values.write(
                        tensor.offset([images.start + image, first, y, x]),
                        tensor.strides()[1],
                        &row[x * width..][..8.min(shape.channels - first)],
                    );
                }
            }
        })
    }

    fn store_weight(&self, plan: &Plan, totals: &[f64]) -> Result<()> {
        let Some(view) = self.weight_view() else { return Ok(()) };
        let (values, bands) = (Floats::new(&view.tensor), &plan.bands);
        plan.threads.for_each(0..self.conv.shape.output_channels, |output| {
            let (group, of_band) =
                (output / view.group_outputs, &totals[output / bands.outputs * bands.outputs * plan.band_pitch..]);
            for tap in 0..view.taps() {
                let start = view.offset(group, output % view.group_outputs, tap);
                for channel in 0..view.group_channels {
                    let column = tap * bands.channels + group % bands.groups * view.group_channels + channel;
                    let total = of_band[(column / TASK_COLUMNS * bands.outputs + output % bands.outputs)
                        * TASK_COLUMNS
                        + column % TASK_COLUMNS];
                    values.set(start + channel as isize * view.channel_stride, total);
                }
            }
        })
    }
}
