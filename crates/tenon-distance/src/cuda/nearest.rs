//! Nearest neighbours and matching.

use tenon_core::{Exec, Layout, Region, Result, Workspace};
use tenon_cuda::operation::OnGpu;
use tenon_cuda::params::AnyFloats;
use tenon_cuda::{Gpu, Launch, Limits};

use super::kernels::NEAREST;
use super::params::{MatchParams, Matrices, MergeParams, PairParams, Side};
use super::{PackPlan, TILE, tile_launch};
use crate::check::{Knn, Match};

pub struct ListPlan {
    /// How many blocks share the points for one tile of queries.
    shares: usize,
    keys: Region,
    indices: Region,
}

impl Knn {
    fn query_tiles(&self) -> usize {
        self.pairs.batch() * self.pairs.sides[0].rows().div_ceil(TILE)
    }

    fn plan_lists(&self, limits: &Limits, layout: &mut Layout) -> Result<ListPlan> {
        // Every share has to fill its lists anew, so there are only as many as balance the multiprocessors.
        let (tiles, resident) = (self.pairs.sides[1].rows().div_ceil(TILE).max(1), 2 * limits.multiprocessors);
        let cost =
            |&shares: &usize| (self.query_tiles() * shares).div_ceil(resident) * (8 * tiles.div_ceil(shares) + self.k);
        let shares = (1..=tiles.min(4 * resident / self.query_tiles().max(1)).max(1)).min_by_key(cost).unwrap_or(1);
        let mut reserve = |size| layout.reserve(&[self.queries(), shares, self.k, size]);
        Ok(ListPlan { shares, keys: reserve(self.pairs.real().size())?, indices: reserve(size_of::<u32>())? })
    }

    fn launch_search(
        &self,
        gpu: &Gpu,
        mut sides: [Side; 2],
        plan: &ListPlan,
        workspace: &Workspace,
    ) -> Result<PairParams> {
        for (side, positions) in sides.iter_mut().zip(self.window.iter().flat_map(|window| &window.positions)) {
            side.positions = AnyFloats::new(positions);
        }
        let search = PairParams {
            keys: workspace.address(plan.keys) as _,
            indices: workspace.address(plan.indices) as _,
            k: self.k as u32,
            shares: plan.shares as u32,
            radius: self.window.map_or(0.0, |window| window.radius),
            ..self.pairs.pair_params(sides, &self.pairs.axes(None))
        };
        if self.k > 0 {
            gpu.launch(
                &NEAREST,
                &format!("distance_nearest_{}", self.pairs.term()),
                tile_launch(self.query_tiles() * plan.shares),
                &search,
            )?;
            let [distances, indices] =
                [&self.distances, &self.indices].map(|result| result.as_ref().map(Matrices::from).unwrap_or_default());
            let name = format!("distance_merge_{}", self.pairs.real().tag());
            gpu.launch(
                &NEAREST,
                &name,
                Launch::striding(32 * self.queries()),
                &MergeParams { search, distances, indices },
            )?;
        }
        Ok(search)
    }
}

impl OnGpu for Knn {
    type Plan = (PackPlan, ListPlan);

    fn plan(&self, _: &Exec, limits: &Limits, layout: &mut Layout) -> Result<Self::Plan> {
        Ok((PackPlan::new(&self.pairs, false, layout)?, self.plan_lists(limits, layout)?))
    }

    fn run(&self, gpu: &Gpu, _: &Exec, (pack, lists): &Self::Plan, workspace: &Workspace) -> Result<()> {
        self.launch_search(gpu, pack.run(gpu, &self.pairs, workspace)?, lists, workspace).map(drop)
    }
}

impl OnGpu for Match {
    type Plan = ((PackPlan, ListPlan), Option<ListPlan>);

    fn plan(&self, exec: &Exec, limits: &Limits, layout: &mut Layout) -> Result<Self::Plan> {
        Ok((
            self.forward.plan(exec, limits, layout)?,
            self.reverse.as_ref().map(|reverse| reverse.plan_lists(limits, layout)).transpose()?,
        ))
    }

    fn run(&self, gpu: &Gpu, _: &Exec, ((pack, forward), reverse): &Self::Plan, workspace: &Workspace) -> Result<()> {
        let [a, b] = pack.run(gpu, &self.forward.pairs, workspace)?;
        let reverse = self
            .reverse
            .as_ref()
            .zip(reverse.as_ref())
            .map(|(search, lists)| search.launch_search(gpu, [b, a], lists, workspace));
        let params = MatchParams {
            reverse: reverse.transpose()?.unwrap_or_default(),
            forward: self.forward.launch_search(gpu, [a, b], forward, workspace)?,
            matches: AnyFloats::new(&self.matches),
            ratio: self.ratio,
            max_distance: self.max_distance,
        };
        gpu.launch(
            &NEAREST,
            &format!("distance_match_{}", self.forward.pairs.real().tag()),
            Launch::striding(self.matches.count()),
            &params,
        )
    }
}
