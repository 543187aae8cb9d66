//! The matrix of distances.

use tenon_core::{Exec, Layout, Region, Result, Workspace};
use tenon_cuda::OnGpu;
use tenon_cuda::tiles::Math;
use tenon_cuda::{Gpu, Launch, Limits};

use super::kernels;
use super::{tile_launch, with_strides};
use crate::check::Cdist;
use crate::pack::cuda::{PackPlan, Purpose};
use crate::params::PairParams;
use crate::plan::TILE;

impl Cdist {
    fn tiles(&self) -> usize {
        self.pairs.batch() * self.pairs.sides.iter().map(|side| side.rows().div_ceil(TILE)).product::<usize>()
    }
}

impl OnGpu for Cdist {
    /// With a mark for each tile, if the tensor cores go first.
    type Plan = (PackPlan, Region);

    fn plan(&self, _: &Exec, limits: &Limits, layout: &mut Layout) -> Result<Self::Plan> {
        let expanded = self.pairs.is_euclidean() && self.pairs.suits_tensor_cores(limits);
        let purpose = if expanded { Purpose::Expanded { math: Math::F32, both_ways: false } } else { Purpose::Direct };
        Ok((PackPlan::new(&self.pairs, purpose, layout)?, layout.reserve(&[expanded.into(), self.tiles()])?))
    }

    fn run(&self, gpu: &Gpu, _: &Exec, (pack, redo): &Self::Plan, workspace: &Workspace) -> Result<()> {
        let pairs = &self.pairs;
        let params = PairParams {
            output: with_strides(&self.output, self.output.strides()),
            redo: workspace.pointer(*redo),
            ..pairs.pair_params(pack.run(gpu, pairs, workspace)?, &pairs.axes(Some(&self.output.tensor)))
        };
        let mut launch = Launch::blocks(redo.bytes);
        launch.shared_bytes = Math::F32.pipe_bytes(&gpu.limits(), TILE);
        gpu.launch(&kernels::EXPANDED_MATRIX, launch, &params)?;
        gpu.launch(&kernels::MATRIX.of(pairs.term()), tile_launch(self.tiles()), &params)
    }
}
