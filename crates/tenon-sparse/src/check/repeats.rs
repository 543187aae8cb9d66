//! Rows that share sites, and their sums.

use tenon_core::memory::Operands;
use tenon_core::{Device, Problem, Result, Tensor};

use super::Map;

/// Its words are a one-tap map from the distinct sites to the rows, then the rows site by site, then where each site's end.
#[derive(Clone, Copy, Debug)]
pub struct Groups {
    pub words: Tensor,
    pub rows: usize,
    pub sites: usize,
}

impl Groups {
    pub fn words(rows: usize, sites: usize) -> usize {
        Map::TABLE_START + 2 * rows + sites
    }

    /// Where the rows and the ends start.
    pub fn starts(rows: usize) -> [usize; 2] {
        [Map::TABLE_START + rows, Map::TABLE_START + 2 * rows]
    }

    pub fn to_rows(&self) -> Map {
        Map::of_one_tap(self.words, [self.sites, self.rows], 1)
    }
}

/// Sums each site's rows, in their order.
#[derive(Clone, Copy, Debug)]
pub struct Merge {
    pub groups: Groups,
    pub rows: Tensor,
    pub sums: Tensor,
    /// Of each site.
    pub most_rows: usize,
}

impl Problem for Merge {
    type Args = Self;
    const NAME: &str = "sparse_merge";

    unsafe fn check(args: *const Self) -> Result<Self> {
        // SAFETY: the caller's promise.
        Ok(unsafe { *args })
    }

    fn device(&self) -> Device {
        self.sums.device
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().reading([&self.groups.words, &self.rows]).writing([&self.sums])
    }
}
