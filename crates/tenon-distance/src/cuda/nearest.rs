//! Nearest neighbours and matching.

use tenon_core::{DType, Exec, Layout, Region, Result, Workspace};
use tenon_cuda::operation::OnGpu;
use tenon_cuda::params::AnyFloats;
use tenon_cuda::tiles::Math;
use tenon_cuda::{Gpu, Launch, Limits};

use super::kernels::{NEAREST, SCREEN};
use super::pack::{PackPlan, Purpose};
use super::params::*;
use super::{TILE, tile_launch};
use crate::check::{Knn, Match, Metric};

/// A screened search keeps 48 bytes for each query and share, which must stay far below the matrix.
const MAX_BOUND_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Route {
    Direct,
    /// Tensor cores rule out most pairs first.
    Screened {
        shares: usize,
    },
    /// For a few queries, packing the points would cost more than the search.
    Few,
}

pub struct SearchPlan {
    route: Route,
    /// How many blocks share the points for one tile of queries.
    shares: usize,
    keys: Region,
    indices: Region,
    bounds: Region,
    redo: Region,
}

impl Knn {
    fn query_tiles(&self) -> usize {
        self.pairs.batch() * self.pairs.sides[0].rows().div_ceil(TILE)
    }

    fn point_tiles(&self) -> usize {
        self.pairs.sides[1].rows().div_ceil(TILE).max(1)
    }

    fn route(&self, limits: &Limits) -> Route {
        let pairs = &self.pairs;
        if self.window.is_some() || pairs.real() == DType::F64 || self.queries() == 0 {
            return Route::Direct;
        }
        let few = pairs.sides[0].rows() <= FEW_QUERIES as usize && pairs.width() <= FEW_WIDTH as usize;
        if few && pairs.is_euclidean() && pairs.batch() < 1 << 30 {
            return Route::Few;
        }
        // With few shares, the nearest points would often fall in one group.
        let wanted = (2 * limits.multiprocessors / self.query_tiles()).max(8).min(self.point_tiles());
        let shares = wanted.max(self.point_tiles().div_ceil(SCREEN_SHARE_TILES as usize));
        let screens = (pairs.is_euclidean() || pairs.metric == Metric::Cosine) && pairs.suits_tensor_cores(limits);
        if screens
            && self.k <= shares.min(8)
            && self.queries().saturating_mul(size_of::<u32>() * SCREEN_BOUNDS as usize * shares) <= MAX_BOUND_BYTES
        {
            Route::Screened { shares }
        } else {
            Route::Direct
        }
    }

    fn plan_search(&self, limits: &Limits, layout: &mut Layout) -> Result<SearchPlan> {
        // Every share has to fill its lists anew, so there are only as many as balance the multiprocessors.
        let (route, tiles) = (self.route(limits), self.point_tiles());
        let resident = if route == Route::Few { 3 } else { 2 } * limits.multiprocessors;
        let cost =
            |&shares: &usize| (self.query_tiles() * shares).div_ceil(resident) * (8 * tiles.div_ceil(shares) + self.k);
        let shares = (1..=tiles.min(4 * resident / self.query_tiles().max(1)).max(1)).min_by_key(cost).unwrap_or(1);
        let screen_shares = if let Route::Screened { shares } = route { shares } else { 0 };
        Ok(SearchPlan {
            route,
            shares,
            keys: layout.reserve(&[self.queries(), shares, self.k, self.pairs.real().size()])?,
            indices: layout.reserve(&[self.queries(), shares, self.k, size_of::<u32>()])?,
            bounds: layout.reserve(&[self.queries(), screen_shares, SCREEN_BOUNDS as usize, size_of::<u32>()])?,
            redo: layout.reserve(&[screen_shares.min(1), self.query_tiles()])?,
        })
    }

    /// What this search, and perhaps the one the other way, need packed.
    fn plan_pack(&self, searches: &[&SearchPlan], layout: &mut Layout) -> Result<Option<PackPlan>> {
        let screened = searches.iter().any(|search| matches!(search.route, Route::Screened { .. }));
        let purpose = if screened {
            Purpose::Expanded { math: Math::Tf32, both_ways: searches.len() > 1 }
        } else {
            Purpose::Direct
        };
        searches
            .iter()
            .any(|search| search.route != Route::Few)
            .then(|| PackPlan::new(&self.pairs, purpose, layout))
            .transpose()
    }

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
            gpu.launch(&SCREEN, "distance_screen", launch, &search)?;
            gpu.launch(&SCREEN, "distance_confirm", each_query, &search)?;
        }
        if plan.route == Route::Few {
            let params = FewParams { search, sources: self.pairs.sides.each_ref().map(Matrices::from) };
            gpu.launch(&NEAREST, &format!("distance_few_{}", self.pairs.sides[0].tensor.dtype.tag()), lists, &params)?;
        } else {
            gpu.launch(&NEAREST, &format!("distance_nearest_{}", self.pairs.term()), lists, &search)?;
        }
        let [distances, indices] =
            [&self.distances, &self.indices].map(|result| result.as_ref().map(Matrices::from).unwrap_or_default());
        let name = format!("distance_merge_{}", self.pairs.real().tag());
        gpu.launch(&NEAREST, &name, each_query, &MergeParams { search, distances, indices }).map(|()| search)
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
        let name = format!("distance_match_{}", self.forward.pairs.real().tag());
        gpu.launch(&NEAREST, &name, Launch::striding(self.matches.count()), &params)
    }
}
