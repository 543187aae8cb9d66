//! Nearest neighbours and matching.

use tenon_core::{Exec, Layout, Result, Workspace};
use tenon_cuda::OnGpu;
use tenon_cuda::params::AnyFloats;
use tenon_cuda::tiles::Math;
use tenon_cuda::{Gpu, Launch, Limits};

use super::kernels;
use super::tile_launch;
use crate::check::{Knn, Match};
use crate::pack::cuda::PackPlan;
use crate::params::*;
use crate::plan::{Route, SearchPlan, TILE};

impl Knn {
    fn launch_pack(&self, gpu: &Gpu, pack: &Option<PackPlan>, workspace: &Workspace) -> Result<[Side; 2]> {
        pack.map_or(Ok(self.pairs.sides.each_ref().map(Side::from)), |pack| pack.run(gpu, &self.pairs, workspace))
    }

    fn launch_search(
        &self,
        gpu: &Gpu,
        mut sides: [Side; 2],
        plan: &SearchPlan,
        workspace: &Workspace,
    ) -> Result<PairParams> {
        for (side, positions) in sides.iter_mut().zip(self.window.iter().flat_map(|window| &window.positions)) {
            side.positions = AnyFloats::new(positions);
        }
        let mut search = PairParams {
            keys: workspace.pointer(plan.keys),
            indices: workspace.pointer(plan.indices),
            bounds: workspace.pointer(plan.bounds),
            redo: workspace.pointer(plan.redo),
            k: self.k as u32,
            shares: plan.shares as u32,
            radius: self.window.map_or(0.0, |window| window.radius),
            ..self.pairs.pair_params(sides, &self.pairs.axes(None))
        };
        if self.k == 0 {
            return Ok(search);
        }
        let (lists, each_query) =
            (tile_launch(self.query_tiles() * plan.shares), Launch::striding(32 * self.queries()));
        if let Route::Screened { shares } = plan.route {
            let mut launch = Launch::blocks(self.query_tiles() * shares);
            launch.shared_bytes = Math::Tf32.pipe_bytes(&gpu.limits(), TILE);
            search.screen_shares = shares as u32;
            gpu.launch(&kernels::SCREEN, launch, &search)?;
            gpu.launch(&kernels::CONFIRM, each_query, &search)?;
        }
        if plan.route == Route::Few {
            let params = FewParams { search, sources: self.pairs.sides.each_ref().map(Matrices::from) };
            gpu.launch(&kernels::FEW.of(self.pairs.sides[0].tensor.dtype.tag()), lists, &params)?;
        } else {
            gpu.launch(&kernels::NEAREST.of(self.pairs.term()), lists, &search)?;
        }
        let [distances, indices] =
            [&self.distances, &self.indices].map(|result| result.as_ref().map(Matrices::from).unwrap_or_default());
        let kernel = kernels::MERGE.of(self.pairs.real().tag());
        gpu.launch(&kernel, each_query, &MergeParams { search, distances, indices }).map(|()| search)
    }
}

impl OnGpu for Knn {
    type Plan = (Option<PackPlan>, SearchPlan);

    fn plan(&self, _: &Exec, limits: &Limits, layout: &mut Layout) -> Result<Self::Plan> {
        let search = self.plan_search(limits, layout)?;
        Ok((self.plan_pack(&[&search], layout)?, search))
    }

    fn run(&self, gpu: &Gpu, _: &Exec, (pack, search): &Self::Plan, workspace: &Workspace) -> Result<()> {
        self.launch_search(gpu, self.launch_pack(gpu, pack, workspace)?, search, workspace).map(drop)
    }
}

impl OnGpu for Match {
    type Plan = (Option<PackPlan>, SearchPlan, Option<SearchPlan>);

    fn plan(&self, _: &Exec, limits: &Limits, layout: &mut Layout) -> Result<Self::Plan> {
        let forward = self.forward.plan_search(limits, layout)?;
        let reverse = self.reverse.as_ref().map(|reverse| reverse.plan_search(limits, layout)).transpose()?;
        let searches: Vec<_> = [&forward].into_iter().chain(&reverse).collect();
        Ok((self.forward.plan_pack(&searches, layout)?, forward, reverse))
    }

    fn run(&self, gpu: &Gpu, _: &Exec, (pack, forward, reverse): &Self::Plan, workspace: &Workspace) -> Result<()> {
        let [a, b] = self.forward.launch_pack(gpu, pack, workspace)?;
        let reverse = self
            .reverse
            .as_ref()
            .zip(reverse.as_ref())
            .map(|(search, plan)| search.launch_search(gpu, [b, a], plan, workspace));
        let params = MatchParams {
            reverse: reverse.transpose()?.unwrap_or_default(),
            forward: self.forward.launch_search(gpu, [a, b], forward, workspace)?,
            matches: AnyFloats::new(&self.matches),
            ratio: self.ratio,
            max_distance: self.max_distance,
        };
        let kernel = kernels::MATCH.of(self.forward.pairs.real().tag());
        gpu.launch(&kernel, Launch::striding(self.matches.count()), &params)
    }
}
