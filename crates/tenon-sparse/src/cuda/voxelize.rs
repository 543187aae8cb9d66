//! Points to voxels; see `kernels/sparse/voxelize.cu`.

use std::ptr::null_mut;

use tenon_core::{Exec, Layout, Region, Result, Workspace};
use tenon_cuda::OnGpu;
use tenon_cuda::params::{AnyFloats, Strided};
use tenon_cuda::sort::{SortPlan, fill};
use tenon_cuda::{Gpu, Launch, Limits};

use super::kernels;
use super::primitives::{CompactionPlan, RunPlan};
use crate::check::Voxelize;
use crate::geometry::AXES;
use crate::params::{SiteList, VoxelParams};
use crate::report::Source;

#[derive(Debug)]
pub struct Plan {
    sort: SortPlan,
    compaction: CompactionPlan,
    start_of_point: Region,
    rank_of_point: Region,
    voxel_of_start: Region,
    start_of_voxel: Region,
    corners: Region,
    runs: RunPlan,
}

impl Voxelize {
    /// Above every voxel's.
    fn dropped_key(&self) -> u64 {
        if self.output.grid.is_bounded() { self.output.grid.volume() as u64 } else { u64::MAX }
    }
}

impl OnGpu for Voxelize {
    type Plan = Plan;

    fn plan(&self, _: &Exec, _: &Limits, layout: &mut Layout) -> Result<Plan> {
        let points = self.point_rows();
        let longest = if self.features.is_some() { self.max_points } else { 0 };
        Ok(Plan {
            runs: RunPlan::new(layout, points, longest, self.columns(), size_of::<f64>())?,
            sort: SortPlan::up_to(layout, points, self.dropped_key())?,
            compaction: CompactionPlan::new(layout, points)?,
            start_of_point: layout.reserve(&[self.hard.into(), points, 4])?,
            rank_of_point: layout.reserve(&[self.limits_voxels().into(), points, 4])?,
            voxel_of_start: layout.reserve(&[points, 4])?,
            start_of_voxel: layout.reserve(&[points.min(self.output.capacity()), 4])?,
            corners: layout.reserve(&[(!self.output.grid.is_bounded()).into(), 2 * AXES, 4])?,
        })
    }

    fn run(&self, gpu: &Gpu, _: &Exec, plan: &Plan, workspace: &Workspace) -> Result<()> {
        let points = self.point_rows();
        let mut params = VoxelParams {
            points: AnyFloats::new(&self.points),
            point_rows: points as u32,
            columns: self.columns() as u32,
            offsets: Strided::optional(&self.offsets),
            origin: self.origin,
            size: self.size,
            end: self.end.unwrap_or_default(),
            has_end: self.end.is_some(),
            corners: workspace.pointer(plan.corners),
            output: SiteList::new(&self.output, &self.report, Source::Voxels),
            dropped_key: self.dropped_key(),
            keys: plan.sort.keys(workspace),
            start_of_point: workspace.address(plan.start_of_point) as _,
            voxel_of_start: workspace.address(plan.voxel_of_start) as _,
            start_of_voxel: workspace.address(plan.start_of_voxel) as _,
            compaction: plan.compaction.params(workspace),
            hard: self.hard,
            max_points: self.max_points as u32,
            max_voxels: self.max_voxels as u32,
            reduction: self.reduction as i32,
            features: AnyFloats::optional(&self.features),
            voxels: AnyFloats::optional(&self.voxels),
            point_counts: Strided::optional(&self.point_counts),
            point_voxels: Strided::optional(&self.point_voxels),
            ..VoxelParams::default()
        };
        if plan.corners.bytes > 0 {
            fill(gpu, params.corners as usize, plan.corners.bytes, u32::MAX)?;
            gpu.launch(&kernels::VOXEL_CORNERS, Launch::striding(points.div_ceil(8)), &params)?;
        }
        gpu.launch(&kernels::VOXEL_KEYS, Launch::striding(points.max(1)), &params)?;
        (params.sorted_keys, params.sorted_points) = plan.sort.run(gpu, workspace, null_mut())?;
        if self.hard {
            gpu.launch(&kernels::VOXEL_STARTS, Launch::striding(points), &params)?;
        }
        if self.limits_voxels() {
            gpu.launch(&kernels::VOXEL_MARK, plan.compaction.launch(), &params)?;
            params.rank_of_point = workspace.address(plan.rank_of_point) as _;
            gpu.launch(&kernels::VOXEL_RANK, plan.compaction.launch(), &params)?;
        }
        gpu.launch(&kernels::VOXEL_MARK, plan.compaction.launch(), &params)?;
        gpu.launch(&kernels::VOXEL_NUMBER, plan.compaction.launch(), &params)?;
        plan.runs
            .run(gpu, workspace, params.sorted_keys, &kernels::VOXEL_PIECES, &mut params, |params| &mut params.runs)?;
        gpu.launch(
            &kernels::VOXEL_GATHER,
            Launch::striding(points.max(self.output.capacity() * self.columns())),
            &params,
        )
    }
}
