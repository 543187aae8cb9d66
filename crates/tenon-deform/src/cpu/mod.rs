//! The CPU back end. Images are copied channels-last inside a border of zeros, so that a sample is four
//! vector loads. A task then samples a tile of pixels, a slice of the reduction at a time, and multiplies.

mod backward;
mod backward_tile;
mod blend;
pub(crate) mod images;
mod points;
mod positions;
mod sample;
pub(crate) mod tile;

use tenon_core::OnCpu;
use tenon_core::cpu::{Finisher, Real};
use tenon_core::{DType, Exec, Layout, Result, Workspace};

use crate::check::Conv;
use crate::pack::cpu::weights;
use crate::plan::CpuWork;
use images::Images;
use sample::Sampler;
use tile::{DEPTH, Task};

impl OnCpu for Conv {
    /// None for an empty output.
    type Plan = Option<CpuWork>;

    fn plan(&self, exec: &Exec, layout: &mut Layout) -> Result<Self::Plan> {
        (!self.output.is_empty()).then(|| CpuWork::new(&self.shape, self.input.dtype, exec, layout)).transpose()
    }

    fn pack(&self, exec: &Exec, work: &Self::Plan, workspace: &mut Workspace) -> Result<()> {
        match (work, self.input.dtype) {
            (None, _) => Ok(()),
            (Some(work), DType::F64) => weights::<f64>(self, exec, work, &mut workspace.slices()).map(drop),
            (Some(work), _) => weights::<f32>(self, exec, work, &mut workspace.slices()).map(drop),
        }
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
    let [packed_images, scratch] = [work.packed_images, work.scratch].map(|region| slices.take::<R>(region));
    let (weights, finisher) = (weights(conv, exec, work, &mut slices)?, &Finisher::new(&conv.epilogue, &conv.output));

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
