//! The CPU back end. Images are copied channels-last inside a border of zeros, so that a sample is four
//! vector loads. A task then samples a tile of pixels, a slice of the reduction at a time, and multiplies.

mod backward;
mod backward_tile;
mod blend;
mod images;
mod points;
mod positions;
mod sample;
mod tile;

use tenon_core::cpu::product::{TILE_ROWS, panel_width};
use tenon_core::cpu::{Finisher, Floats, Real, Threads};
use tenon_core::{DType, Exec, Layout, Region, Result, Workspace};
use tenon_cuda::operation::OnCpu;

use crate::check::{Conv, Shape};
use images::Images;
use sample::Sampler;
use tile::{DEPTH, Task};

/// A tile's samples stay in L2 while the weights stream past once.
const MAX_TILE_PIXELS: usize = 16 * TILE_ROWS;

#[derive(Clone, Copy, Debug)]
pub struct CpuWork {
    threads: Threads,
    /// How many images are packed at a time.
    images: usize,
    tile_pixels: usize,
    /// Values from one pixel's sums to the next's.
    sum_pitch: usize,
    packed_images: Region,
    weights: Region,
    scratch: Region,
}

impl CpuWork {
    pub fn new(shape: &Shape, dtype: DType, exec: &Exec, layout: &mut Layout) -> Result<Self> {
        let size = dtype.sum_type().size();
        let panel = exec.isa.panel_for(dtype);
        let ([rows, pitch], depth) = (Images::<f32>::padded_size(shape), shape.group_channels() * shape.taps());
        let images = Images::<f32>::at_once(shape, size);

        let pixels = images * shape.image_pixels();
        let threads = exec
            .threads
            .for_work(pixels.saturating_mul(depth).saturating_mul(shape.output_channels + 4 * shape.groups));
        let tiles = pixels.div_ceil(MAX_TILE_PIXELS).next_multiple_of(threads.count());
        let tile_pixels = pixels.div_ceil(tiles).next_multiple_of(TILE_ROWS);
        let (sum_pitch, weight_columns) = if tile::is_channelwise(shape) {
            (shape.output_channels, shape.output_channels)
        } else {
            let padded = shape.group_output_channels().next_multiple_of(panel);
            (tile::groups_at_once(shape) * padded, shape.groups * padded)
        };
        Ok(Self {
            threads,
            images,
            tile_pixels,
            sum_pitch,
            packed_images: layout.reserve(&[images, rows, pitch, shape.channels, size])?,
            weights: layout.reserve(&[weight_columns, depth, size])?,
            scratch: layout.reserve(&[threads.count(), tile_pixels, DEPTH + sum_pitch, size])?,
        })
    }
}

impl OnCpu for Conv {
    /// None for an empty output.
    type Plan = Option<CpuWork>;

    fn plan(&self, exec: &Exec, layout: &mut Layout) -> Result<Self::Plan> {
        (!self.output.is_empty()).then(|| CpuWork::new(&self.shape, self.input.dtype, exec, layout)).transpose()
    }

    fn run(&self, exec: &Exec, work: &Self::Plan, workspace: &mut Workspace) -> Result<()> {
        match (work, self.input.dtype) {
            (None, _) => Ok(()),
            (Some(work), DType::F64) => forward_as::<f64>(self, exec, work, workspace),
            (Some(work), _) => forward_as::<f32>(self, exec, work, workspace),
        }
    }
}

fn forward_as<R: Real>(conv: &Conv, exec: &Exec, work: &CpuWork, workspace: &mut Workspace) -> Result<()> {
    let (shape, mut slices) = (&conv.shape, workspace.slices());
    let [packed_images, weights, scratch] =
        [work.packed_images, work.weights, work.scratch].map(|region| slices.take::<R>(region));
    pack_weights(conv, &work.threads, panel_width::<R>(exec.isa), weights)?;
    let (weights, finisher) = (&*weights, &Finisher::new(&conv.epilogue, &conv.output));

    for first_image in (0..shape.batch).step_by(work.images) {
        let images = first_image..shape.batch.min(first_image + work.images);
        let pixels = images.start * shape.image_pixels()..images.end * shape.image_pixels();
        let images = &Images::pack(conv, images, &work.threads, packed_images)?;
        let per_thread = scratch.chunks_exact_mut(work.tile_pixels * (DEPTH + work.sum_pitch));
        work.threads.for_each_with(per_thread, pixels.clone().step_by(work.tile_pixels), |scratch, first| {
            let (samples, sums) = scratch.split_at_mut(work.tile_pixels * DEPTH);
            let sampler = &Sampler::new(conv, images, first..pixels.end.min(first + work.tile_pixels));
            exec.isa.run(Task { shape, sampler, weights, finisher, samples, sums, sum_pitch: work.sum_pitch });
        })?;
    }
    Ok(())
}

/// To [group][panel][stretch][tap][channel][column]; for a channelwise layer, to [tap][channel].
fn pack_weights<R: Real>(conv: &Conv, threads: &Threads, panel: usize, packed: &mut [R]) -> Result<()> {
    let (shape, weight, view) = (&conv.shape, Floats::new(&conv.weight), conv.weights());
    if tile::is_channelwise(shape) {
        for (tap, row) in packed.chunks_exact_mut(shape.channels).enumerate() {
            weight.read(view.offset(0, 0, tap), view.group_stride, row);
        }
        return Ok(());
    }
    let (channels, outputs) = (shape.group_channels(), shape.group_output_channels());
    threads.for_each(packed.chunks_exact_mut(shape.taps() * channels * panel).enumerate(), |(index, packed)| {
        let (group, first) = (index / outputs.div_ceil(panel), index % outputs.div_ceil(panel) * panel);
        for stretch in tile::stretches(shape, group * channels..(group + 1) * channels) {
            let channel = stretch.start - group * channels;
            let taps = packed[channel * shape.taps() * panel..].chunks_exact_mut(stretch.len() * panel);
            for (tap, rows) in taps.take(shape.taps()).enumerate() {
                let at = view.offset(group, first, tap) + channel as isize * view.channel_stride;
                weight.read_panel(at, [view.channel_stride, view.output_stride], outputs - first, panel, rows);
            }
        }
    })
}
