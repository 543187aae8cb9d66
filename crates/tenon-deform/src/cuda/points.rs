//! Sampling at points; see `kernels/deform/points.cu`.

use tenon_core::{Exec, Layout, Region, Result, Workspace};
use tenon_cuda::OnGpu;
use tenon_cuda::params::{AnyFloats, Strided};
use tenon_cuda::{Gpu, Launch, Limits};

use super::kernels;
use super::points_ordered::{OrderedPoints, PIECE_POINTS};
use crate::check::{Sample, SampleBackward};
use crate::params::{POINT_CHANNELS, POINT_RUN, PointParams};

impl PointParams {
    /// As `PixelRun` counts them.
    pub(super) fn pixel_runs(&self) -> usize {
        (self.batch * self.size[0] * self.size[1]) as usize * self.channels.div_ceil(POINT_RUN) as usize
    }
}

impl Sample {
    pub(super) fn params(&self) -> Result<PointParams> {
        let [batch, channels, height, width] = self.input.sizes("")?;
        Ok(PointParams {
            input: Strided::new(&self.input),
            points: Strided::new(&self.points),
            output: AnyFloats::new(&self.output),
            batch: batch as i64,
            size: [height as i64, width as i64],
            channels: channels as u32,
            count: self.points.shape()[1] as u32,
            patch: self.patch.map(|size| size as u32),
            whole_bytes: if self.is_bilinear() { 0 } else { self.points.dtype.size() as u32 },
            ..PointParams::default()
        })
    }

    pub(super) fn launch(&self, gpu: &Gpu, stage: &str, items: usize, params: &PointParams) -> Result<()> {
        gpu.launch(
            &kernels::POINTS.of(format_args!("{stage}_{}", self.input.dtype.tag())),
            Launch::striding(items),
            params,
        )
    }
}

impl OnGpu for Sample {
    type Plan = ();

    fn plan(&self, _: &Exec, _: &Limits, _: &mut Layout) -> Result<()> {
        Ok(())
    }

    fn run(&self, gpu: &Gpu, _: &Exec, (): &(), _: &Workspace) -> Result<()> {
        self.launch(gpu, "read", self.output.count().div_ceil(POINT_CHANNELS as usize), &self.params()?)
    }
}

/// How the input's gradient is summed. With neither of these, that is done in place.
#[derive(Clone, Copy, Debug, Default)]
pub struct PointSums {
    pub ordered: Option<OrderedPoints>,
    /// Float32 sums for a half type.
    pub widened: Option<Region>,
}

impl OnGpu for SampleBackward {
    type Plan = PointSums;

    fn plan(&self, exec: &Exec, _: &Limits, layout: &mut Layout) -> Result<PointSums> {
        let mut sums = PointSums::default();
        if let Some(gradient) = self.grad_input.filter(|gradient| gradient.count() > 0) {
            if exec.deterministic && self.forward.output.count() > 0 {
                sums.ordered = Some(OrderedPoints::new(&self.forward, PIECE_POINTS, layout)?);
            } else if gradient.dtype.is_half() {
                sums.widened = Some(layout.reserve(&[gradient.count(), size_of::<f32>()])?);
            }
        }
        Ok(sums)
    }

    fn run(&self, gpu: &Gpu, _: &Exec, sums: &PointSums, workspace: &Workspace) -> Result<()> {
        let sample = &self.forward;
        let mut p = PointParams {
            grad_input: Strided::optional(&self.grad_input),
            grad_points: Strided::optional(&self.grad_points),
            ..sample.params()?
        };
        sample.launch(gpu, "slopes", self.grad_points.map_or(0, |gradient| gradient.count() / 2 * 32), &p)?;
        let Some(grad_input) = self.grad_input.filter(|gradient| gradient.count() > 0) else {
            return Ok(());
        };
        if let Some(ordered) = &sums.ordered {
            return ordered.run(sample, &grad_input, gpu, workspace);
        }
        let (channels, [height, width]) = (i64::from(p.channels), p.size);
        p.sums = sums.widened.map_or(p.grad_input, |widened| Strided {
            data: workspace.pointer(widened),
            strides: [height * width * channels, 1, width * channels, channels],
            float32: true,
        });
        sample.launch(gpu, "clear", p.pixel_runs(), &p)?;
        sample.launch(gpu, "spread", sample.output.count().div_ceil(POINT_CHANNELS as usize), &p)?;
        sample.launch(gpu, "round", sums.widened.map_or(0, |_| p.pixel_runs()), &p)
    }
}
