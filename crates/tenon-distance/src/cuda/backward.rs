//! Gradients: the same launches for each side.

use tenon_core::{Exec, Layout, Region, Result, Workspace};
use tenon_cuda::OnGpu;
use tenon_cuda::tiles::{TileRegions, Tiling};
use tenon_cuda::{Gpu, Launch, Limits};

use super::kernels;
use super::{tile_launch, with_strides};
use crate::check::{Backward, Metric};
use crate::pack::cuda::{PackPlan, Purpose};
use crate::params::*;
use crate::plan::TILE;

impl OnGpu for Backward {
    /// With the partial sums, which the sides use in turn, and each side's product. Small matrices need none.
    type Plan = Option<(PackPlan, Region, [Option<(Tiling, TileRegions)>; 2])>;

    fn plan(&self, _: &Exec, limits: &Limits, layout: &mut Layout) -> Result<Self::Plan> {
        if self.is_small() {
            return Ok(None);
        }
        let rows = self
            .wanted()
            .map(|gradient| self.shares(&gradient, limits).1 * gradient.kept.count() * gradient.result.rows())
            .max();
        let (pack, mut products) = (PackPlan::new(&self.pairs, Purpose::Gradient, layout)?, [None; 2]);
        for gradient in self.wanted() {
            if let Some(tiling) = self.expanded(&gradient, limits) {
                products[gradient.side] = Some((tiling, tiling.reserve(layout, 0)?));
            }
        }
        Ok(Some((pack, layout.reserve(&[rows.unwrap_or(0), pack.width, self.pairs.real().size()])?, products)))
    }

    fn run(&self, gpu: &Gpu, _: &Exec, plan: &Self::Plan, workspace: &Workspace) -> Result<()> {
        let real = self.pairs.real().tag();
        let sides = match plan {
            Some((pack, ..)) => pack.run(gpu, &self.pairs, workspace)?,
            None => self.pairs.sides.each_ref().map(Side::from),
        };
        let term = match self.pairs.metric {
            Metric::Euclidean | Metric::Squared | Metric::Cosine => "linear",
            Metric::Manhattan | Metric::NonZero | Metric::Hamming => "sign",
            Metric::Chebyshev => "largest",
            Metric::Power(_) => "power",
        };
        for gradient in self.wanted() {
            let mut params = GradientParams {
                sides: [sides[gradient.side], sides[1 - gradient.side]],
                kept: (&gradient.kept).into(),
                summed: (&gradient.summed).into(),
                distances: with_strides(&self.distances, gradient.strides[0]),
                incoming: with_strides(&self.incoming, gradient.strides[1]),
                metric: self.pairs.metric_code(),
                p: self.pairs.metric.power(),
                result: (&gradient.result).into(),
                result_width: self.pairs.width() as u32,
                ..GradientParams::default()
            };
            let Some((_, partial, products)) = plan else {
                let sources = [gradient.side, 1 - gradient.side].map(|side| (&self.pairs.sides[side]).into());
                let (kernel, count) =
                    (kernels::SMALL_GRADIENT.of(format_args!("{term}_{real}")), gradient.result.tensor.count());
                gpu.launch(&kernel, Launch::striding(count), &SmallGradientParams { gradient: params, sources })?;
                continue;
            };
            let (shares, parts) = self.shares(&gradient, &gpu.limits());
            (params.partial, params.shares, params.parts) =
                (workspace.address(*partial) as _, shares as u32, parts as u32);
            if let Some((tiling, regions)) = &products[gradient.side] {
                params.tiles = tiling.params(workspace, regions);
                gpu.launch(&kernels::GRADIENT_WEIGHTS, Launch::blocks(tiling.weight_pack_blocks()), &params)?;
                let shared_bytes = tiling.math.pipe_bytes(&gpu.limits(), TILE);
                let launch = Launch { shared_bytes, ..Launch::blocks(self.expanded_tiles(&gradient) * shares) };
                gpu.launch(&kernels::EXPANDED_GRADIENT, launch, &params)?;
            } else {
                let family = if self.is_narrow() { &kernels::GRADIENT_NARROW } else { &kernels::GRADIENT_WIDE };
                let kernel = family.of(format_args!("{term}_{real}"));
                gpu.launch(&kernel, tile_launch(self.tiles(&gradient) * shares), &params)?;
            }
            let rows = gradient.kept.count() * gradient.result.rows();
            gpu.launch(&kernels::GRADIENT_FINISH.of(real), Launch::striding(32 * rows), &params)?;
        }
        Ok(())
    }
}
