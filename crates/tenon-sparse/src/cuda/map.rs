//! Output sites and kernel maps.

use std::cmp::Reverse;

use tenon_core::{Exec, Layout, Result, Workspace, supported};
use tenon_cuda::OnGpu;
use tenon_cuda::params::Strided;
use tenon_cuda::{Gpu, Launch, Limits};

use super::kernels;
use super::primitives::{CompactionPlan, HashPlan, SortPlan};
use crate::check::{FindSites, Map, MapBuild, Neighbors};
use crate::geometry::AXES;
use crate::params::{MapParams, MapView, NeighborParams, SORT_TAPS, SiteList};
use crate::report::Source;

impl OnGpu for FindSites {
    type Plan = (HashPlan, CompactionPlan);

    fn plan(&self, _: &Exec, _: &Limits, layout: &mut Layout) -> Result<Self::Plan> {
        let claims = self.most_sites();
        supported!(
            claims <= HashPlan::MAX_KEYS,
            "the inputs may reach {claims} sites, counting repeats; the limit on a GPU is 2^32 - 128"
        );
        Ok((HashPlan::new(layout, claims + claims / 4)?, CompactionPlan::new(layout, claims)?))
    }

    fn run(&self, gpu: &Gpu, _: &Exec, (hash, compaction): &Self::Plan, workspace: &Workspace) -> Result<()> {
        let params = MapParams {
            input: SiteList::new(&self.input, &self.report, Source::FindInput),
            output: SiteList::new(&self.output, &self.report, Source::FindOutput),
            window: self.geometry.window,
            hash: hash.clear(gpu, workspace)?,
            compaction: compaction.params(workspace),
            row_claims: self.geometry.window.candidates() as u32,
            ..MapParams::default()
        };
        gpu.launch(&kernels::SITES_CLAIM, Launch::striding(self.most_sites()), &params)?;
        gpu.launch(&kernels::SITES_MARK, Launch::striding(params.hash.slots as usize / 2), &params)?;
        gpu.launch(&kernels::SITES_COUNT, compaction.launch(), &params)?;
        gpu.launch(&kernels::SITES_LIST, compaction.launch(), &params)
    }
}

impl OnGpu for MapBuild {
    type Plan = (HashPlan, OrderPlan);

    fn plan(&self, _: &Exec, _: &Limits, layout: &mut Layout) -> Result<Self::Plan> {
        Ok((
            HashPlan::for_index(layout, self.most_sites(), 1 + usize::from(self.output.is_some()))?,
            OrderPlan::new(&self.map, layout)?,
        ))
    }

    fn run(&self, gpu: &Gpu, _: &Exec, (hash, order): &Self::Plan, workspace: &Workspace) -> Result<()> {
        let input = SiteList::new(&self.input, &self.report, Source::MapInput);
        let output = self.output.as_ref().map(|sites| SiteList::new(sites, &self.report, Source::MapOutput));
        let params = MapParams {
            input,
            output: output.unwrap_or(input),
            window: self.geometry.window,
            hash: hash.index(gpu, workspace, input, output)?,
            map: MapView::new(&self.map),
            ..MapParams::default()
        };

        gpu.launch(
            &kernels::MAP_TABLE,
            Launch::striding((self.map.output_rows * self.map.taps() / self.map.kernel[AXES - 1]).max(1)),
            &params,
        )?;

        order.run(gpu, &self.map, workspace)
    }
}

/// The order of a map's rows, if it has one.
#[derive(Debug)]
pub struct OrderPlan(Option<SortPlan>);

impl OrderPlan {
    pub fn new(map: &Map, layout: &mut Layout) -> Result<Self> {
        map.sorted
            .then(|| SortPlan::new(layout, map.output_rows, SORT_TAPS.min(map.taps() as u32)))
            .transpose()
            .map(Self)
    }

    /// After the table has been filled.
    pub fn run(&self, gpu: &Gpu, map: &Map, workspace: &Workspace) -> Result<()> {
        let Some(sort) = &self.0 else { return Ok(()) };
        let mut params = MapParams { map: MapView::new(map), ..MapParams::default() };
        for (slot, tap) in params.sort_taps.iter_mut().zip(rarest_first(map.kernel)) {
            *slot = tap;
            params.sort_tap_count += 1;
        }
        params.sort_keys = sort.keys(workspace);
        gpu.launch(&kernels::MAP_SORT_KEYS, Launch::striding(map.output_rows), &params)?;
        sort.run(gpu, workspace, params.map.order).map(drop)
    }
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

impl OnGpu for Neighbors {
    type Plan = ();

    fn plan(&self, _: &Exec, _: &Limits, _: &mut Layout) -> Result<()> {
        Ok(())
    }

    fn run(&self, gpu: &Gpu, _: &Exec, (): &(), _: &Workspace) -> Result<()> {
        let params = NeighborParams { map: MapView::new(&self.map), table: Strided::new(&self.table) };
        gpu.launch(&kernels::NEIGHBORS, Launch::striding(self.table.count()), &params)
    }
}
