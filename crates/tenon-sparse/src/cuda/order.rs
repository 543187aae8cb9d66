//! A map's rows in the order that puts those with the same taps in one tile, and each tile's list of its taps.

use std::cmp::Reverse;

use tenon_core::{Layout, Region, Result, Workspace};
use tenon_cuda::params::TILE_ROWS;
use tenon_cuda::sort::SortPlan;
use tenon_cuda::{Gpu, Launch};

use super::kernels;
use crate::check::Map;
use crate::geometry::AXES;
use crate::params::{MapParams, MapView, SORT_TAPS};

/// Makes either or both. A sorted map keeps them, and otherwise they go into the workspace.
#[derive(Clone, Copy, Debug)]
pub struct OrderPlan {
    sort: Option<SortPlan>,
    lists: bool,
    /// The order, the lists' taps and their rows, where they are not the map's own.
    scratch: [Option<Region>; 3],
}

impl OrderPlan {
    pub fn of_map(map: &Map, layout: &mut Layout) -> Result<Self> {
        Ok(Self {
            sort: map.sorted.then(|| sort_plan(map, layout)).transpose()?,
            lists: map.sorted,
            scratch: [None; 3],
        })
    }

    pub fn for_one_call(map: &Map, sorts: bool, lists: bool, layout: &mut Layout) -> Result<Self> {
        let mut words =
            |wanted: bool, count: usize| wanted.then(|| layout.reserve(&[count, size_of::<u32>()])).transpose();
        let [taps, rows] = map.list_words();
        let scratch = [words(sorts, map.output_rows)?, words(lists, taps)?, words(lists, rows)?];
        Ok(Self { sort: sorts.then(|| sort_plan(map, layout)).transpose()?, lists, scratch })
    }

    /// After the table has been filled. Returns the map with what was made.
    pub fn run(&self, gpu: &Gpu, map: &Map, workspace: &Workspace) -> Result<MapView> {
        let mut view = MapView::new(map);
        for (part, region) in [&mut view.order, &mut view.tile_taps, &mut view.tile_rows].into_iter().zip(self.scratch)
        {
            *part = region.map_or(*part, |region| workspace.pointer(region));
        }
        if let Some(sort) = &self.sort {
            let mut params = MapParams { map: view, sort_keys: sort.keys(workspace), ..MapParams::default() };
            for (slot, tap) in params.sort_taps.iter_mut().zip(rarest_first(map.kernel)) {
                *slot = tap;
                params.sort_tap_count += 1;
            }
            gpu.launch(&kernels::MAP_SORT_KEYS, Launch::striding(map.output_rows), &params)?;
            sort.run(gpu, workspace, view.order)?;
        }
        let tiles = if self.lists { map.output_rows.div_ceil(TILE_ROWS as usize) } else { 0 };
        gpu.launch(&kernels::LIST_TILES, Launch::blocks(tiles), &view).map(|()| view)
    }
}

fn sort_plan(map: &Map, layout: &mut Layout) -> Result<SortPlan> {
    SortPlan::new(layout, map.output_rows, SORT_TAPS.min(map.taps() as u32))
}

/// On a surface, the taps farthest from the centre have the fewest neighbours. Sorting by those first leaves the
/// most tiles without them, and is within 2% of sorting by their true frequencies.
fn rarest_first(kernel: [usize; AXES]) -> Vec<u16> {
    let distance = |tap: usize| {
        kernel.iter().rev().fold((tap, 0), |(rest, sum), size| (rest / size, sum + (rest % size).abs_diff(size / 2))).1
    };
    let mut taps: Vec<u16> = (0..kernel.iter().product::<usize>() as u16).collect();
    taps.sort_unstable_by_key(|&tap| (Reverse(distance(tap.into())), tap));
    taps
}
