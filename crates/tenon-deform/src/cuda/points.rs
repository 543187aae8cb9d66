//! Sampling at points; see `kernels/deform/points.cu`.

use tenon_core::{Exec, Layout, Region, Result, Workspace};
use tenon_cuda::OnGpu;
use tenon_cuda::params::{AnyFloats, Strided};
use tenon_cuda::{Gpu, Launch, Limits};

use super::kernels;
use crate::check::{Sample, SampleBackward};
use crate::params::{POINT_CHANNELS, PointParams};

/// The size of the deterministic mode's tiles, about square. Each tests all of an image's points and spreads its own
/// one after another, so their number balances the two.
fn tile_size([height, width]: [usize; 2], points: usize) -> [usize; 2] {
    let (tiles, [height, width]) = ((points / 16).clamp(1, 1024), [height.max(1), width.max(1)]);
    let down = (tiles.saturating_mul(height) / width).isqrt().clamp(1, tiles.min(height));
    [height.div_ceil(down), width.div_ceil(tiles / down)]
}

impl Sample {
    fn params(&self) -> Result<PointParams> {
        let [batch, channels, height, width] = self.input.sizes("")?;
        let tile = tile_size([height, width], self.points.shape()[1]);
        Ok(PointParams {
            input: Strided::new(&self.input),
            points: Strided::new(&self.points),
            output: AnyFloats::new(&self.output),
            batch: batch as i64,
            size: [height as i64, width as i64],
            tile_size: tile.map(|pixels| pixels as i64),
            tiles: [height.div_ceil(tile[0]) as u32, width.div_ceil(tile[1]) as u32],
            channels: channels as u32,
            count: self.points.shape()[1] as u32,
            patch: self.patch.map(|size| size as u32),
            whole_bytes: if self.is_bilinear() { 0 } else { self.points.dtype.size() as u32 },
            ..PointParams::default()
        })
    }

    fn launch(&self, gpu: &Gpu, stage: &str, items: usize, params: &PointParams) -> Result<()> {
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

impl OnGpu for SampleBackward {
    /// Float32 sums for a half type.
    type Plan = Option<Region>;

    fn plan(&self, _: &Exec, _: &Limits, layout: &mut Layout) -> Result<Self::Plan> {
        self.grad_input
            .filter(|gradient| gradient.dtype.is_half())
            .map(|gradient| layout.reserve(&[gradient.count(), size_of::<f32>()]))
            .transpose()
    }

    fn run(&self, gpu: &Gpu, exec: &Exec, sums: &Self::Plan, workspace: &Workspace) -> Result<()> {
        let (sample, grad_input) = (&self.forward, Strided::optional(&self.grad_input));
        let mut p = PointParams {
            grad_input,
            grad_points: Strided::optional(&self.grad_points),
            sums: grad_input,
            ..sample.params()?
        };
        sample.launch(gpu, "slopes", self.grad_points.map_or(0, |gradient| gradient.count() / 2 * 32), &p)?;
        let Some(elements) = self.grad_input.map(|gradient| gradient.count()).filter(|&count| count > 0) else {
            return Ok(());
        };
        if let Some(sums) = sums {
            let (channels, [height, width]) = (i64::from(p.channels), p.size);
            p.sums = Strided {
                data: workspace.pointer(*sums),
                strides: [height * width * channels, 1, width * channels, channels],
                float32: true,
            };
        }
        sample.launch(gpu, "clear", elements, &p)?;
        if exec.deterministic {
            let tiles = p.batch as usize * (p.tiles[0] * p.tiles[1]) as usize;
            sample.launch(gpu, "spread_in_order", tiles.saturating_mul(Launch::THREADS as usize), &p)?;
        } else {
            sample.launch(gpu, "spread", sample.output.count().div_ceil(POINT_CHANNELS as usize), &p)?;
        }
        sample.launch(gpu, "round", sums.map_or(0, |_| elements), &p)
    }
}
