//! Nearest neighbours.

use tenon_core::{DType, Layout, Region, Result};
use tenon_cuda::Limits;
use tenon_cuda::tiles::Math;

use super::TILE;
use crate::check::{Knn, Metric};
use crate::pack::cuda::{PackPlan, Purpose};
use crate::params::*;

/// A screened search keeps 48 bytes for each query and share, which must stay far below the matrix.
const MAX_BOUND_BYTES: usize = 256 << 20;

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
pub struct SearchPlan {
    pub route: Route,
    /// How many blocks share the points for one tile of queries.
    pub shares: usize,
    pub keys: Region,
    pub indices: Region,
    pub bounds: Region,
    pub redo: Region,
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

    pub(crate) fn plan_search(&self, limits: &Limits, layout: &mut Layout) -> Result<SearchPlan> {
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
    pub(crate) fn plan_pack(&self, searches: &[&SearchPlan], layout: &mut Layout) -> Result<Option<PackPlan>> {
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
}
