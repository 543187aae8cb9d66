//! Features at points; see `kernels/sparse/interpolate.cu`.

use tenon_core::{Exec, Layout, Region, Result, Workspace};
use tenon_cuda::OnGpu;
use tenon_cuda::params::{AnyFloats, CHUNK_BYTES, Strided};
use tenon_cuda::sort::SortPlan;
use tenon_cuda::{Gpu, Launch, Limits};

use super::kernels;
use super::primitives::{HashPlan, RunPlan};
use crate::check::Interpolation;
use crate::params::{InterpolateParams, SiteList};
use crate::report::Source;

#[derive(Debug)]
pub struct Plan {
    hash: HashPlan,
    weights: Region,
    /// The corners' rows are the keys of the sort, if there is one.
    sort: Option<SortPlan>,
    rows: Region,
    runs: RunPlan,
}

impl<const BACKWARD: bool> Interpolation<BACKWARD> {
    fn chunks(&self) -> usize {
        (self.features.shape()[1] * self.features.dtype.size()).div_ceil(CHUNK_BYTES as usize)
    }
}

impl<const BACKWARD: bool> OnGpu for Interpolation<BACKWARD> {
    type Plan = Plan;

    fn plan(&self, _: &Exec, _: &Limits, layout: &mut Layout) -> Result<Plan> {
        let (corners, capacity) = (self.points.shape()[0] << self.shift, self.sites.capacity());
        let chunk_sum_bytes = CHUNK_BYTES as usize / self.features.dtype.size() * self.features.dtype.sum_type().size();
        Ok(Plan {
            runs: RunPlan::new(layout, corners, if BACKWARD { corners } else { 0 }, self.chunks(), chunk_sum_bytes)?,
            hash: HashPlan::for_index(layout, capacity, 1)?,
            weights: layout.reserve(&[corners, size_of::<f64>()])?,
            sort: BACKWARD.then(|| SortPlan::up_to(layout, corners, capacity as u64)).transpose()?,
            rows: layout.reserve(&[(!BACKWARD).into(), corners, size_of::<u64>()])?,
        })
    }

    fn run(&self, gpu: &Gpu, _: &Exec, plan: &Plan, workspace: &Workspace) -> Result<()> {
        let (sites, points, channels) = (
            SiteList::new(&self.sites, &self.report, Source::Interpolate),
            self.points.shape()[0],
            self.features.shape()[1],
        );
        let mut params = InterpolateParams {
            sites,
            hash: plan.hash.index(gpu, workspace, sites, None)?,
            points: AnyFloats::new(&self.points),
            batch_indices: Strided::optional(&self.batch_indices),
            point_rows: points as u32,
            channels: channels as u32,
            shift: self.shift as u32,
            origin: self.origin,
            scale: self.scale,
            rows: plan.sort.map_or(workspace.pointer(plan.rows), |sort| sort.keys(workspace)),
            weights: workspace.pointer(plan.weights),
            features: AnyFloats::new(&self.features),
            output: AnyFloats::new(&self.output),
            ..InterpolateParams::default()
        };
        gpu.launch(&kernels::INTERPOLATE_LOCATE, Launch::striding(points), &params)?;
        let tag = self.features.dtype.tag();
        let Some(sort) = &plan.sort else {
            return gpu.launch(
                &kernels::INTERPOLATE_FORWARD.of(tag),
                Launch::striding(points * self.chunks()),
                &params,
            );
        };
        let rows;
        (rows, params.sorted_corners) = sort.run(gpu, workspace, std::ptr::null_mut())?;
        plan.runs
            .run(gpu, workspace, rows, &kernels::INTERPOLATE_PIECES.of(tag), &mut params, |params| &mut params.runs)?;
        gpu.launch(
            &kernels::INTERPOLATE_BACKWARD.of(tag),
            Launch::striding(self.sites.capacity() * self.chunks()),
            &params,
        )
    }
}
