//! Octrees; see `kernels/sparse/octree.cu`.

use std::ptr::null_mut;

use tenon_core::{Exec, Layout, Region, Result, Tensor, Workspace};
use tenon_cuda::OnGpu;
use tenon_cuda::params::{AnyFloats, Strided, pointer};
use tenon_cuda::sort::SortPlan;
use tenon_cuda::{Gpu, Launch, Limits};

use super::kernels;
use super::primitives::{CompactionPlan, RunPlan};
use crate::check::{LevelRows, OctreeBuild, OctreeLevel};
use crate::params::{KeyList, LevelParams, OctreeParams, SiteList};
use crate::report::Source;

impl OnGpu for OctreeBuild {
    /// With where each leaf starts among the sorted points.
    type Plan = (SortPlan, CompactionPlan, Region, RunPlan);

    fn plan(&self, _: &Exec, _: &Limits, layout: &mut Layout) -> Result<Self::Plan> {
        Ok((
            SortPlan::up_to(layout, self.point_rows(), self.grid.volume() as u64)?,
            CompactionPlan::side_by_side(layout, self.point_rows(), self.depth + 1)?,
            layout.reserve(&[self.point_rows(), size_of::<u32>()])?,
            RunPlan::new(
                layout,
                self.point_rows(),
                self.leaves.map_or(0, |_| usize::MAX),
                self.points.shape()[1],
                size_of::<f64>(),
            )?,
        ))
    }

    fn run(
        &self,
        gpu: &Gpu,
        _: &Exec,
        (sort, compaction, starts, runs): &Self::Plan,
        workspace: &Workspace,
    ) -> Result<()> {
        let list = SiteList {
            capacity: self.capacity() as u32,
            grid: self.grid,
            report: self.report.for_kernel(),
            source: Source::Octree as i64,
            ..SiteList::default()
        };
        let mut params = OctreeParams {
            list,
            points: AnyFloats::new(&self.points),
            batch_indices: Strided::optional(&self.batch_indices),
            point_count: pointer(&self.point_count),
            point_rows: self.point_rows() as u32,
            columns: self.points.shape()[1] as u32,
            depth: self.depth as u32,
            keys: sort.keys(workspace),
            compaction: compaction.params(workspace),
            start_of_leaf: workspace.pointer(*starts),
            occupied: Strided::new(&self.occupied),
            counts: Strided::new(&self.counts),
            leaves: AnyFloats::optional(&self.leaves),
            point_leaves: Strided::optional(&self.point_leaves),
            ..OctreeParams::default()
        };
        gpu.launch(&kernels::OCTREE_KEYS, Launch::striding(self.point_rows()), &params)?;
        (params.sorted_keys, params.sorted_points) = sort.run(gpu, workspace, null_mut())?;
        let mut each_depth = compaction.launch();
        each_depth.blocks[1] = self.depth + 1;
        gpu.launch(&kernels::OCTREE_MARK, each_depth, &params)?;
        gpu.launch(&kernels::OCTREE_NUMBER, each_depth, &params)?;
        runs.run(gpu, workspace, params.sorted_keys, &kernels::OCTREE_PIECES, &mut params, |params| &mut params.runs)?;
        gpu.launch(&kernels::OCTREE_LEAVES, Launch::striding(self.leaves.map_or(0, |leaves| leaves.count())), &params)
    }
}

impl OnGpu for OctreeLevel {
    type Plan = ();

    fn plan(&self, _: &Exec, _: &Limits, _: &mut Layout) -> Result<()> {
        Ok(())
    }

    fn run(&self, gpu: &Gpu, _: &Exec, (): &(), _: &Workspace) -> Result<()> {
        let list = |(keys, count): &(Tensor, Option<Tensor>)| KeyList {
            keys: Strided::new(keys),
            count: pointer(count),
            capacity: keys.count() as u32,
        };
        let (source, shift) =
            if let LevelRows::ChildrenOf(parents) = &self.rows { (parents, 3) } else { (&self.occupied, 0) };
        let params = LevelParams {
            sites: SiteList::new(&self.sites, &self.report, Source::OctreeLevel),
            source: list(source),
            occupied: list(&self.occupied),
            every_cell: matches!(self.rows, LevelRows::EveryCell),
            all_non_empty: self.all_non_empty,
            shift,
            depth: self.depth as u32,
            keys: Strided::optional(&self.keys),
            children: Strided::optional(&self.children),
        };
        gpu.launch(&kernels::OCTREE_LEVEL, Launch::striding(self.sites.capacity().max(1)), &params)
    }
}
