//! Output sites and kernel maps.

use tenon_core::{Exec, Layout, Result, Workspace, supported};
use tenon_cuda::OnGpu;
use tenon_cuda::params::Strided;
use tenon_cuda::{Gpu, Launch, Limits};

use super::primitives::{CompactionPlan, HashPlan};
use super::{OrderPlan, kernels};
use crate::check::{FindSites, MapBuild, Neighbors};
use crate::geometry::AXES;
use crate::params::{MapParams, MapView, NeighborParams, SiteList};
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
            HashPlan::for_index(
                layout,
                self.most_sites(),
                1 + usize::from(self.output.is_some() && !self.trusts_output),
            )?,
            OrderPlan::of_map(&self.map, layout)?,
        ))
    }

    fn run(&self, gpu: &Gpu, _: &Exec, (hash, order): &Self::Plan, workspace: &Workspace) -> Result<()> {
        let input = SiteList::new(&self.input, &self.report, Source::MapInput);
        let output = self.output.as_ref().map(|sites| SiteList::new(sites, &self.report, Source::MapOutput));
        let params = MapParams {
            input,
            output: output.unwrap_or(input),
            window: self.geometry.window,
            hash: hash.index(gpu, workspace, input, output.filter(|_| !self.trusts_output))?,
            map: MapView::new(&self.map),
            ..MapParams::default()
        };

        gpu.launch(
            &kernels::MAP_TABLE,
            Launch::striding((self.map.output_rows * self.map.taps() / self.map.kernel[AXES - 1]).max(1)),
            &params,
        )?;

        order.run(gpu, &self.map, workspace).map(drop)
    }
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
