//! Gradients: the same launches for each side.

use tenon_core::{Exec, Layout, Region, Result, Workspace};
use tenon_cuda::operation::OnGpu;
use tenon_cuda::tiles::{Math, Split, TileRegions, Tiling};
use tenon_cuda::{Gpu, Launch, Limits};

use super::kernels::{EXPANDED_GRADIENT, GRADIENT};
use super::pack::{PackPlan, Purpose};
use super::params::*;
use super::{STAGE_WORDS, STEP_WORDS, TILE, tile_launch, with_strides};
use crate::check::{Backward, Gradient, Metric};

impl Backward {
    fn is_narrow(&self) -> bool {
        self.pairs.width() <= NARROW_WIDTH as usize
    }

    /// The product that gives this gradient, if tensor cores serve it. Its sums are carried in float32, so not too many.
    fn expanded(&self, gradient: &Gradient, limits: &Limits) -> Option<Tiling> {
        let other = &self.pairs.sides[1 - gradient.side];
        let serves = self.pairs.is_euclidean() && self.pairs.suits_tensor_cores(limits) && gradient.summed.count() == 1;
        (serves && other.rows() <= 1 << 16 && other.tensor.count() < 1 << 31).then(|| Tiling {
            math: Math::F32,
            groups: other.batch(),
            group_columns: self.pairs.width().next_multiple_of(4),
            steps: other.rows().next_multiple_of(STAGE_WORDS) / STEP_WORDS,
            width: TILE,
            split: Split::WHOLE,
        })
    }

    fn expanded_tiles(&self, gradient: &Gradient) -> usize {
        gradient.kept.count() * gradient.result.rows().div_ceil(TILE) * self.pairs.width().div_ceil(TILE)
    }

    fn tiles(&self, gradient: &Gradient) -> usize {
        gradient.kept.count()
            * gradient.result.rows().div_ceil(GRADIENT_ROWS as usize)
            * self.pairs.width().div_ceil(GRADIENT_COLUMNS as usize)
    }

    /// How many blocks share a tile's sum, and how many partial sums that leaves. Only a small gradient is shared, so
    /// the partial sums stay within a constant of its size.
    fn shares(&self, gradient: &Gradient, limits: &Limits) -> (usize, usize) {
        if self.expanded(gradient, limits).is_some() {
            let stages = self.pairs.sides[1 - gradient.side].rows().div_ceil(STAGE_WORDS);
            let shares = (limits.multiprocessors / self.expanded_tiles(gradient)).clamp(1, stages);
            return (shares, shares);
        }
        let rounds =
            gradient.summed.count() * self.pairs.sides[1 - gradient.side].rows().div_ceil(GRADIENT_DEPTH as usize);
        let (wanted, parts_each) = if self.is_narrow() { (24, Launch::THREADS / GRADIENT_ROWS) } else { (2, 1) };
        let shares = (wanted * limits.multiprocessors / self.tiles(gradient)).clamp(1, rounds.max(1));
        (shares, shares * parts_each as usize)
    }
}

impl OnGpu for Backward {
    /// With the partial sums, which the sides use in turn, and each side's product.
    type Plan = (PackPlan, Region, [Option<(Tiling, TileRegions)>; 2]);

    fn plan(&self, _: &Exec, limits: &Limits, layout: &mut Layout) -> Result<Self::Plan> {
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
        Ok((pack, layout.reserve(&[rows.unwrap_or(0), pack.width, self.pairs.real().size()])?, products))
    }

    fn run(&self, gpu: &Gpu, _: &Exec, (pack, partial, products): &Self::Plan, workspace: &Workspace) -> Result<()> {
        let (sides, real) = (pack.run(gpu, &self.pairs, workspace)?, self.pairs.real().tag());
        let term = match self.pairs.metric {
            Metric::Euclidean | Metric::Squared | Metric::Cosine => "linear",
            Metric::Manhattan | Metric::NonZero | Metric::Hamming => "sign",
            Metric::Chebyshev => "largest",
            Metric::Power(_) => "power",
        };
        for gradient in self.wanted() {
            let (shares, parts) = self.shares(&gradient, &gpu.limits());
            let mut params = GradientParams {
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
                ..GradientParams::default()
            };
            if let Some((tiling, regions)) = &products[gradient.side] {
                params.tiles = tiling.params(workspace, regions);
                gpu.launch(
                    &EXPANDED_GRADIENT,
                    "distance_gradient_weights",
                    Launch::blocks(tiling.weight_pack_blocks()),
                    &params,
                )?;
                let shared_bytes = tiling.math.pipe_bytes(&gpu.limits(), TILE);
                let launch = Launch { shared_bytes, ..Launch::blocks(self.expanded_tiles(&gradient) * shares) };
                gpu.launch(&EXPANDED_GRADIENT, "distance_expanded_gradient", launch, &params)?;
            } else {
                let name =
                    format!("distance_gradient_{}_{term}_{real}", if self.is_narrow() { "narrow" } else { "wide" });
                gpu.launch(&GRADIENT, &name, tile_launch(self.tiles(&gradient) * shares), &params)?;
            }
            let rows = gradient.kept.count() * gradient.result.rows();
            gpu.launch(&GRADIENT, &format!("distance_gradient_finish_{real}"), Launch::striding(32 * rows), &params)?;
        }
        Ok(())
    }
}
