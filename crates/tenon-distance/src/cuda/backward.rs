//! Gradients: the same two launches for each side.

use tenon_core::{Exec, Layout, Region, Result, Workspace};
use tenon_cuda::operation::OnGpu;
use tenon_cuda::{Gpu, Launch, Limits};

use super::kernels::GRADIENT;
use super::params::*;
use super::{PackPlan, tile_launch, with_strides};
use crate::check::{Backward, Gradient, Metric};

impl Backward {
    fn is_narrow(&self) -> bool {
        self.pairs.width() <= NARROW_WIDTH as usize
    }

    fn tiles(&self, gradient: &Gradient) -> usize {
        gradient.kept.count()
            * gradient.result.rows().div_ceil(GRADIENT_ROWS as usize)
            * self.pairs.width().div_ceil(GRADIENT_COLUMNS as usize)
    }

    /// How many blocks share a tile's sum, and how many partial sums that leaves. Only a small gradient is shared, so
    /// the partial sums stay within a constant of its size.
    fn shares(&self, gradient: &Gradient, limits: &Limits) -> (usize, usize) {
        let rounds =
            gradient.summed.count() * self.pairs.sides[1 - gradient.side].rows().div_ceil(GRADIENT_DEPTH as usize);
        let (wanted, parts_each) = if self.is_narrow() { (24, Launch::THREADS / GRADIENT_ROWS) } else { (2, 1) };
        let shares = (wanted * limits.multiprocessors / self.tiles(gradient)).clamp(1, rounds.max(1));
        (shares, shares * parts_each as usize)
    }
}

impl OnGpu for Backward {
    /// With the partial sums, which the sides use in turn.
    type Plan = (PackPlan, Region);

    fn plan(&self, _: &Exec, limits: &Limits, layout: &mut Layout) -> Result<Self::Plan> {
        let rows = self
            .wanted()
            .map(|gradient| self.shares(&gradient, limits).1 * gradient.kept.count() * gradient.result.rows())
            .max();
        let pack = PackPlan::new(&self.pairs, true, layout)?;
        Ok((pack, layout.reserve(&[rows.unwrap_or(0), pack.width, self.pairs.real().size()])?))
    }

    fn run(&self, gpu: &Gpu, _: &Exec, (pack, partial): &Self::Plan, workspace: &Workspace) -> Result<()> {
        let (sides, real) = (pack.run(gpu, &self.pairs, workspace)?, self.pairs.real().tag());
        let term = match self.pairs.metric {
            Metric::Euclidean | Metric::Squared | Metric::Cosine => "linear",
            Metric::Manhattan | Metric::NonZero | Metric::Hamming => "sign",
            Metric::Chebyshev => "largest",
            Metric::Power(_) => "power",
        };
        for gradient in self.wanted() {
            let (shares, parts) = self.shares(&gradient, &gpu.limits());
            let params = GradientParams {
                sides: [sides[gradient.side], sides[1 - gradient.side]],
                kept: (&gradient.kept).into(),
                summed: (&gradient.summed).into(),
                distances: with_strides(&self.distances, gradient.strides[0]),
                incoming: with_strides(&self.incoming, gradient.strides[1]),
                metric: self.pairs.metric_code(),
                p: self.pairs.metric.power(),
                partial: workspace.address(*partial) as _,
                shares: shares as u32,
                parts: parts as u32,
                result: (&gradient.result).into(),
                result_width: self.pairs.width() as u32,
            };
            let name = format!("distance_gradient_{}_{term}_{real}", if self.is_narrow() { "narrow" } else { "wide" });
            gpu.launch(&GRADIENT, &name, tile_launch(self.tiles(&gradient) * shares), &params)?;
            let rows = gradient.kept.count() * gradient.result.rows();
            gpu.launch(&GRADIENT, &format!("distance_gradient_finish_{real}"), Launch::striding(32 * rows), &params)?;
        }
        Ok(())
    }
}
