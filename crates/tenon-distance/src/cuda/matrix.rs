//! The matrix of distances.

use tenon_core::{Exec, Layout, Region, Result, Workspace};
use tenon_cuda::OnGpu;
use tenon_cuda::tiles::Math;
use tenon_cuda::{Gpu, Launch, Limits};

use super::kernels;
use super::{tile_launch, with_strides};
use crate::check::Cdist;
use crate::pack::cuda::{PackPlan, Purpose};
use crate::params::{InPlaceParams, PairParams};
use crate::plan::TILE;

/// About this many columns of a small pair go to one lane, so that finding the rows is worth its cost.
const LANE_COLUMNS: usize = 8;

impl Cdist {
    fn tiles(&self) -> usize {
        self.pairs.batch() * self.pairs.sides.iter().map(|side| side.rows().div_ceil(TILE)).product::<usize>()
    }
}

impl OnGpu for Cdist {
    /// With a mark for each tile, if the tensor cores go first. Small matrices need neither.
    type Plan = Option<(PackPlan, Region)>;

    fn plan(&self, _: &Exec, limits: &Limits, layout: &mut Layout) -> Result<Self::Plan> {
        let pairs = &self.pairs;
        if pairs.is_small() {
            return Ok(None);
        }
        // The differences of bytes are exact, and so are their sums.
        let expanded = pairs.is_euclidean() && !pairs.is_bytes() && pairs.suits_tensor_cores(limits);
        let purpose = if expanded { Purpose::Expanded { math: Math::F32, both_ways: false } } else { Purpose::Direct };
        Ok(Some((PackPlan::new(pairs, purpose, layout)?, layout.reserve(&[expanded.into(), self.tiles()])?)))
    }

    fn run(&self, gpu: &Gpu, _: &Exec, plan: &Self::Plan, workspace: &Workspace) -> Result<()> {
        let pairs = &self.pairs;
        let params = PairParams {
            output: with_strides(&self.output, self.output.strides()),
            ..pairs.pair_params(Default::default(), &pairs.axes(Some(&self.output.tensor)))
        };
        let Some((pack, redo)) = plan else {
            let lanes = (pairs.width() / LANE_COLUMNS).next_power_of_two().min(32);
            let params = InPlaceParams { team_lanes: lanes as u32, ..pairs.in_place(params) };
            let launch = Launch::striding(self.output.tensor.count() * lanes);
            return gpu.launch(&kernels::SMALL_MATRIX.of(pairs.real().tag()), launch, &params);
        };
        let params = PairParams { sides: pack.run(gpu, pairs, workspace)?, redo: workspace.pointer(*redo), ..params };
        let mut launch = Launch::blocks(redo.bytes);
        launch.shared_bytes = Math::F32.pipe_bytes(&gpu.limits(), TILE);
        gpu.launch(&kernels::EXPANDED_MATRIX, launch, &params)?;
        gpu.launch(&kernels::MATRIX.of(pairs.term()), tile_launch(self.tiles()), &params)
    }
}
