//! Nearest neighbours and matching.

use tenon_core::{Exec, Layout, Result, Workspace};
use tenon_cuda::OnGpu;
use tenon_cuda::params::AnyFloats;
use tenon_cuda::tiles::Math;
use tenon_cuda::{Gpu, Launch, Limits};

use super::kernels;
use super::tile_launch;
use crate::check::{Knn, Match, Rows, Window};
use crate::pack::cuda::PackPlan;
use crate::params::*;
use crate::plan::{Route, SearchPlan, TILE, TiledPlan};

impl Knn {
    fn launch_pack(&self, gpu: &Gpu, pack: &Option<PackPlan>, workspace: &Workspace) -> Result<[Side; 2]> {
        pack.map_or(Ok(self.pairs.sides.each_ref().map(Side::from)), |pack| pack.run(gpu, &self.pairs, workspace))
    }

    fn set_window(&self, search: &mut PairParams) {
        let Some(Window { positions, radius }) = &self.window else { return };
        search.sides.iter_mut().zip(positions).for_each(|(side, it)| side.positions = AnyFloats::new(it));
        search.radius = *radius;
    }

    fn results(&self) -> [Matrices; 2] {
        [&self.distances, &self.indices].map(|result| result.as_ref().map(Matrices::from).unwrap_or_default())
    }

    /// Returns where each query's list is.
    fn launch_search(
        &self,
        gpu: &Gpu,
        sides: [Side; 2],
        plan: &SearchPlan,
        workspace: &Workspace,
    ) -> Result<PairParams> {
        let search = PairParams { k: self.round() as u32, ..self.pairs.pair_params(sides, &self.pairs.axes(None)) };
        let (tree, lists, keys, indices) = match plan {
            SearchPlan::Tiled(tiled) => return self.launch_tiles(gpu, search, tiled, workspace),
            SearchPlan::ByWarps { tree, lists, keys, indices } => {
                (tree, lists, workspace.pointer(*keys), workspace.pointer(*indices))
            }
        };
        let ([distances, results], points) = (self.results(), self.pairs.sides[1]);
        let rows = self.pairs.in_place(PairParams { keys, indices, shares: 1, ..search });
        let mut params = SearchParams { rows, distances, indices: results, ..SearchParams::default() };
        self.set_window(&mut params.rows.pairs);
        let mut among = "all";
        if let Some((build, memory)) = tree.as_deref() {
            let places = self.window.map_or(points, |window| Rows { tensor: window.positions[1], ..points });
            params.tree = build.run(gpu, workspace, &places, workspace.address(*memory))?;
            among = if self.window.is_some() { "window" } else { "space" };
        }
        lists.run(gpu, workspace, among, params).map(|()| params.rows.pairs)
    }

    fn launch_tiles(
        &self,
        gpu: &Gpu,
        search: PairParams,
        plan: &TiledPlan,
        workspace: &Workspace,
    ) -> Result<PairParams> {
        let mut search = PairParams {
            keys: workspace.pointer(plan.keys),
            indices: workspace.pointer(plan.indices),
            bounds: workspace.pointer(plan.bounds),
            redo: workspace.pointer(plan.redo),
            last_found: workspace.pointer(plan.last_found),
            shares: plan.shares as u32,
            ..search
        };
        self.set_window(&mut search);
        let (lists, each_query) =
            (tile_launch(self.query_tiles() * plan.shares), Launch::striding(32 * self.queries()));
        let [distances, indices] = self.results();
        for found in (0..self.k).step_by(ROUND_NEIGHBOURS as usize) {
            (search.found, search.k) = (found as i64, self.round().min(self.k - found) as u32);
            if let Route::Screened { shares } = plan.route {
                let mut launch = Launch::blocks(self.query_tiles() * shares);
                launch.shared_bytes = Math::Tf32.pipe_bytes(&gpu.limits(), TILE);
                search.screen_shares = shares as u32;
                gpu.launch(&kernels::SCREEN, launch, &search)?;
                gpu.launch(&kernels::CONFIRM, each_query, &search)?;
            }
            if plan.route == Route::Few {
                gpu.launch(
                    &kernels::FEW.of(self.pairs.sides[0].tensor.dtype.tag()),
                    lists,
                    &self.pairs.in_place(search),
                )?;
            } else {
                gpu.launch(&kernels::NEAREST.of(self.pairs.term()), lists, &search)?;
            }
            gpu.launch(
                &kernels::MERGE.of(self.pairs.real().tag()),
                each_query,
                &MergeParams { search, distances, indices },
            )?;
        }
        Ok(search)
    }
}

impl OnGpu for Knn {
    type Plan = (Option<PackPlan>, SearchPlan);

    fn plan(&self, _: &Exec, limits: &Limits, layout: &mut Layout) -> Result<Self::Plan> {
        let search = self.plan_search(false, limits, layout)?;
        Ok((self.plan_pack(&[&search], layout)?, search))
    }

    fn run(&self, gpu: &Gpu, _: &Exec, (pack, search): &Self::Plan, workspace: &Workspace) -> Result<()> {
        self.launch_search(gpu, self.launch_pack(gpu, pack, workspace)?, search, workspace).map(drop)
    }
}

impl OnGpu for Match {
    type Plan = (Option<PackPlan>, SearchPlan, Option<SearchPlan>);

    fn plan(&self, _: &Exec, limits: &Limits, layout: &mut Layout) -> Result<Self::Plan> {
        let forward = self.forward.plan_search(true, limits, layout)?;
        let reverse = self.reverse.as_ref().map(|reverse| reverse.plan_search(true, limits, layout)).transpose()?;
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
