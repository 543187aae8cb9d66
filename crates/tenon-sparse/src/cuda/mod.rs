//! The GPU back end: each problem's launches.

mod backward;
pub(crate) mod conv;
mod dense;
mod interpolate;
mod map;
mod merge;
mod octree;
mod order;
mod primitives;
mod voxelize;

pub(crate) use order::OrderPlan;

use tenon_cuda::params::{Strided, pointer};

use crate::check::{Map, Sites};
use crate::params::{MapView, SiteList};
use crate::report::{Report, Source};

pub mod kernels {
    use tenon_cuda::{Family, Image, Kernel, Module};
    include!(concat!(env!("OUT_DIR"), "/kernels.rs"));
}

impl SiteList {
    fn new(sites: &Sites, report: &Report, source: Source) -> Self {
        let coordinates = &sites.coordinates;
        Self {
            coordinates: Strided::new(coordinates),
            rows_are_chunks: sites.grid.dimensions == 3
                && coordinates.strides() == [4, 1]
                && coordinates.address().is_multiple_of(16),
            count: pointer(&sites.count),
            capacity: sites.capacity() as u32,
            grid: sites.grid,
            report: report.for_kernel(),
            source: source as i64,
        }
    }
}

impl MapView {
    fn new(map: &Map) -> Self {
        let word = |index: usize| map.memory.address() + 4 * index;
        let if_sorted = |index: usize| if map.sorted { word(index) } else { 0 } as _;
        let [tile_taps, tile_rows] = map.list_starts().map(if_sorted);
        Self {
            count: word(0) as _,
            table: word(Map::TABLE_START) as _,
            order: if_sorted(map.order_start()),
            tile_taps,
            tile_rows,
            rows: map.output_rows as u32,
            input_rows: map.input_rows as u32,
            taps: map.taps() as u32,
        }
    }
}

/// Loads the kernels of inference ahead of their first use.
pub fn load(gpu: &tenon_cuda::Gpu) -> tenon_core::Result<()> {
    gpu.load(kernels::ALL).and_then(|()| tenon_cuda::sort::load(gpu))
}
