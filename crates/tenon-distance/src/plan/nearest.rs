//! Nearest neighbours.

use tenon_core::{DType, Layout, Region, Result};
use tenon_cuda::Limits;
use tenon_cuda::tiles::Math;

use super::TILE;
use crate::check::{Knn, MAX_ROWS, Metric};
use crate::cuda::search::ListPlan;
use crate::cuda::tree::{BuildPlan, Forest};
use crate::pack::cuda::{PackPlan, Purpose};
use crate::params::*;

/// A screened search keeps 48 bytes for each query and share, which must stay far below the matrix.
const MAX_BOUND_BYTES: usize = 256 << 20;

/// Below this many pairs times k, comparing everything beats a tree's twenty launches, as measured on a Hopper card.
const MIN_TREE_PAIRS: usize = 1 << 26;
/// Estimates of what pays for each cloud's sort.
const MIN_TREE_QUERIES: usize = 256;
const MIN_TREE_POINTS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Direct,
    /// Tensor cores rule out most pairs first.
    Screened {
        shares: usize,
    },
    /// For a few queries, packing the points would cost more than the search.
    Few,
}

#[derive(Debug)]
pub enum SearchPlan {
    /// Every pair is compared.
    Tiled(TiledPlan),
    /// A warp answers each query, through a tree or among a few points. Only a match keeps its lists.
    ByWarps { tree: Option<Box<(BuildPlan, Region)>>, lists: ListPlan, keys: Region, indices: Region },
}

#[derive(Debug)]
pub struct TiledPlan {
    pub route: Route,
    /// How many blocks share the points for one tile of queries.
    pub shares: usize,
    pub keys: Region,
    pub indices: Region,
    pub bounds: Region,
    pub redo: Region,
    pub last_found: Region,
}

impl Knn {
    pub(crate) fn query_tiles(&self) -> usize {
        self.pairs.batch() * self.pairs.sides[0].rows().div_ceil(TILE)
    }

    fn point_tiles(&self) -> usize {
        self.pairs.sides[1].rows().div_ceil(TILE).max(1)
    }

    fn route(&self, limits: &Limits) -> Route {
        let pairs = &self.pairs;
        if self.window.is_some() || pairs.real() == DType::F64 || self.k > self.round() {
            return Route::Direct;
        }
        let few = pairs.sides[0].rows() <= FEW_QUERIES as usize && pairs.width() <= FEW_WIDTH as usize;
        if few && pairs.is_euclidean() && !pairs.is_bytes() && pairs.batch() < 1 << 30 {
            return Route::Few;
        }
        // With few shares, the nearest points would often fall in one group.
        let wanted = (2 * limits.multiprocessors / self.query_tiles()).max(8).min(self.point_tiles());
        let shares = wanted.max(self.point_tiles().div_ceil(SCREEN_SHARE_TILES as usize));
        let screens = (pairs.is_euclidean() || pairs.metric == Metric::Cosine) && pairs.suits_tensor_cores(limits);
        if screens
            && pairs.sides.iter().all(|side| side.count_stride() == 0)
            && self.k <= shares.min(8)
            && self.queries().saturating_mul(size_of::<u32>() * SCREEN_BOUNDS as usize * shares) <= MAX_BOUND_BYTES
        {
            Route::Screened { shares }
        } else {
            Route::Direct
        }
    }

    /// The neighbours of a tiled search's first round.
    pub(crate) fn round(&self) -> usize {
        self.k.min(ROUND_NEIGHBOURS as usize)
    }

    fn pays_for_a_tree(&self) -> bool {
        let (pairs, points) = (&self.pairs, &self.pairs.sides[1]);
        (self.window.is_some() || (pairs.is_euclidean() && pairs.width() <= 3))
            && points.rows() >= MIN_TREE_POINTS.max(self.k.saturating_mul(2))
            && points.batch().saturating_mul(points.rows()) <= MAX_ROWS
            && self.queries() >= points.batch() * MIN_TREE_QUERIES
            && self.queries().saturating_mul(points.rows()).saturating_mul(self.k) >= MIN_TREE_PAIRS
    }

    pub(crate) fn plan_search(&self, for_a_match: bool, limits: &Limits, layout: &mut Layout) -> Result<SearchPlan> {
        let (real, points) = (self.pairs.real(), &self.pairs.sides[1]);
        let tree = if self.pays_for_a_tree() {
            let forest =
                Forest::new(if self.window.is_some() { DType::F32 } else { real }, points.batch(), points.rows())?;
            Some(Box::new((BuildPlan::new(forest, layout)?, layout.reserve(&[forest.bytes()])?)))
        } else if self.pairs.is_small() || self.queries() == 0 || self.k > self.round().max(points.rows()) {
            None
        } else {
            return self.plan_tiles(limits, layout).map(SearchPlan::Tiled);
        };
        let lists = ListPlan::new(real, [self.queries(), points.rows()], self.k, limits, layout)?;
        let mut places = |size: usize| layout.reserve(&[for_a_match.into(), self.queries(), self.k, size]);
        Ok(SearchPlan::ByWarps { tree, lists, keys: places(real.size())?, indices: places(size_of::<u32>())? })
    }

    fn plan_tiles(&self, limits: &Limits, layout: &mut Layout) -> Result<TiledPlan> {
        // Every share has to fill its lists anew, so there are only as many as balance the multiprocessors.
        let (route, tiles) = (self.route(limits), self.point_tiles());
        let resident = if route == Route::Few { 3 } else { 2 } * limits.multiprocessors;
        let cost = |&shares: &usize| {
            (self.query_tiles() * shares).div_ceil(resident) * (8 * tiles.div_ceil(shares) + self.round())
        };
        let shares = (1..=tiles.min(4 * resident / self.query_tiles().max(1)).max(1)).min_by_key(cost).unwrap_or(1);
        let screen_shares = if let Route::Screened { shares } = route { shares } else { 0 };
        Ok(TiledPlan {
            route,
            shares,
            keys: layout.reserve(&[self.queries(), shares, self.round(), self.pairs.real().size()])?,
            indices: layout.reserve(&[self.queries(), shares, self.round(), size_of::<u32>()])?,
            bounds: layout.reserve(&[self.queries(), screen_shares, SCREEN_BOUNDS as usize, size_of::<u32>()])?,
            redo: layout.reserve(&[screen_shares.min(1), self.query_tiles()])?,
            last_found: layout.reserve(&[(self.k > self.round()).into(), self.queries(), 2, size_of::<u64>()])?,
        })
    }

    /// What this search, and perhaps the one the other way, need packed.
    pub(crate) fn plan_pack(&self, searches: &[&SearchPlan], layout: &mut Layout) -> Result<Option<PackPlan>> {
        let mut routes = searches.iter().filter_map(|search| match search {
            SearchPlan::Tiled(tiled) => Some(tiled.route),
            SearchPlan::ByWarps { .. } => None,
        });
        let screened = routes.clone().any(|route| matches!(route, Route::Screened { .. }));
        let purpose = if screened {
            Purpose::Expanded { math: Math::Tf32, both_ways: searches.len() > 1 }
        } else {
            Purpose::Direct
        };
        routes.any(|route| route != Route::Few).then(|| PackPlan::new(&self.pairs, purpose, layout)).transpose()
    }
}
