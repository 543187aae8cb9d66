//! Site sets from points and from dense tensors.

use std::sync::Arc;

use tenon_core::ffi::Growable;
use tenon_core::{DType, Exec, Problem, Result, Tensor, require};
use tenon_runtime::plan::run;
use tenon_runtime::{Array, Queue};

use super::watch::Watch;
use super::{Frame, List, SiteSet};
use crate::check::{DenseSites, MAX_ROWS, Voxelize};
use crate::ffi::*;
use crate::geometry::AXES;

/// Which optional results are wanted, and the features' type.
#[derive(Clone, Copy)]
pub struct VoxelOutputs {
    pub features: Option<DType>,
    pub voxels: bool,
    pub point_counts: bool,
    pub point_voxels: bool,
}

pub struct Voxels {
    pub sites: Arc<SiteSet>,
    pub features: Option<Array>,
    pub voxels: Option<Array>,
    pub point_counts: Option<Array>,
    pub point_voxels: Option<Array>,
}

/// `spatial_shape` replaces the grid's own, unless it is all zeros.
///
/// # Safety
/// The points and offsets of `settings` are as [`Tensor::read`] requires. Its outputs are ignored.
pub unsafe fn voxelize(
    frame: Arc<Frame>,
    exec: &Exec,
    settings: &tenon_sparse_voxelize_args,
    dimensions: usize,
    spatial_shape: [i64; AXES],
    wanted: VoxelOutputs,
) -> Result<Voxels> {
    // SAFETY: the caller's promise.
    let (points, offsets) = unsafe {
        (Tensor::read("points", settings.points)?, Tensor::read_optional("batch_offsets", settings.batch_offsets)?)
    };
    let ([rows, columns], queue) = (points.sizes("[N, F]")?, Queue::new(exec, points.device)?);
    let batch_size = offsets.map_or(1, |offsets| offsets.count().max(2) - 1);
    let limit = usize::try_from(settings.max_voxels).ok().filter(|&limit| limit > 0);
    let mut room = frame.next_room(limit.map_or(rows, |limit| rows.min(limit.saturating_mul(batch_size))))?;
    if wanted.voxels && limit.is_none() && frame.report().is_none() {
        // Room for a voxel's points for every point would be many times the result, so the voxels are counted first.
        let nothing = VoxelOutputs { features: None, voxels: false, point_counts: false, point_voxels: false };
        // SAFETY: the caller's promise.
        let counted = unsafe { voxelize(Arc::default(), exec, settings, dimensions, spatial_shape, nothing) }?;
        room.capacity = counted.sites.list.rows().max(1).min(rows);
    }
    let watch = Watch::for_list(&frame, &queue, &room)?;
    let mut list = List::with_room(&queue, &room, &watch, (dimensions, batch_size as i64, spatial_shape))?;

    let made = |dtype: Option<DType>, shape: &[usize]| dtype.map(|dtype| queue.empty(dtype, shape)).transpose();
    let kept_points = settings.max_points.max(0) as usize;
    let mut by_voxel = [
        made(wanted.features, &[room.capacity, columns])?,
        made(wanted.voxels.then_some(points.dtype), &[room.capacity, kept_points, columns])?,
        made(wanted.point_counts.then_some(DType::I32), &[room.capacity])?,
    ];
    let point_voxels = made(wanted.point_voxels.then_some(DType::I32), &[rows])?;
    let args = tenon_sparse_voxelize_args {
        coordinates: list.coordinates.raw(),
        count: watch.counts.raw(),
        features: Array::raw_or_null(&by_voxel[0]),
        voxels: Array::raw_or_null(&by_voxel[1]),
        point_counts: Array::raw_or_null(&by_voxel[2]),
        point_voxels: Array::raw_or_null(&point_voxels),
        report: watch.report.raw(),
        ..*settings
    };
    // SAFETY: the caller's promise, and the arrays are alive.
    let problem = unsafe { Voxelize::check(&args) }?;
    // Without bounds, voxels may lie beyond what the layers' unbounded grid holds.
    let sound = spatial_shape == [0; AXES] && problem.output.grid.is_bounded();
    if spatial_shape == [0; AXES] {
        list.spatial_shape = problem.output.spatial_shape();
    }
    run(problem, &queue.exec)?;

    let list = list.settled(&frame, &queue, &room, &watch)?;
    for array in by_voxel.iter_mut().flatten() {
        *array = queue.first_rows(array, list.rows())?;
    }
    let [features, voxels, point_counts] = by_voxel;
    Ok(Voxels { sites: SiteSet::new(frame, list, sound), features, voxels, point_counts, point_voxels })
}

/// The cells where some channel is not zero.
///
/// # Safety
/// `dense` is as [`Tensor::read`] requires.
pub unsafe fn dense_sites(
    frame: Arc<Frame>,
    exec: &Exec,
    dense: *const tenon_core::abi::tenon_tensor,
) -> Result<Arc<SiteSet>> {
    // SAFETY: the caller's promise.
    let tensor = unsafe { Tensor::read("dense", dense) }?;
    let shape = tensor.shape();
    require!((3..=2 + AXES).contains(&shape.len()), "dense has shape {shape:?}; it must be [batch, C, 1 to 4 sizes]");
    let spatial_shape = std::array::from_fn(|axis| shape.get(2 + axis).map_or(0, |&size| size as i64));
    let queue = Queue::new(exec, tensor.device)?;
    let room = frame.next_room((tensor.count() / shape[1].max(1)).min(MAX_ROWS))?;
    let watch = Watch::for_list(&frame, &queue, &room)?;
    let list = List::with_room(&queue, &room, &watch, (shape.len() - 2, shape[0] as i64, spatial_shape))?;
    let sites = list.raw();
    let args = tenon_sparse_dense_args { sites: &sites, dense, report: watch.report.raw(), ..Growable::new() };
    // SAFETY: the caller's promise, and the arrays are alive.
    run(unsafe { DenseSites::check(&args) }?, &queue.exec)?;
    let list = list.settled(&frame, &queue, &room, &watch)?;
    Ok(SiteSet::new(frame, list, true))
}
