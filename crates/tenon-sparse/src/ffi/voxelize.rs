use tenon_core::Problem;
use tenon_core::abi::*;
use tenon_core::ffi::{guard, write_result};
use tenon_core::growable;
use tenon_runtime::export::query;
use tenon_runtime::plan::run;

use crate::check::Voxelize;
use crate::handles::reporting;

/// spconv's rules: voxels are in the order of their first points, and keep their first `max_points` points.
pub const TENON_SPARSE_VOXELIZE_HARD: i32 = 1;
/// mmcv's rules: voxels are in the order of their coordinates, and keep all their points.
pub const TENON_SPARSE_VOXELIZE_DYNAMIC: i32 = 2;

/// Points to voxels in D = 1 to 4 dimensions, with the same result on every device.
///
/// A point's cell is `floor((p - range_min) / voxel_size)`, in float32 unless the points are float64. Points outside
/// the range, or whose position is not finite, are dropped. Positions are (x, y, z); coordinates are (batch, z, y, x).
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_voxelize_args {
    /// `sizeof(tenon_sparse_voxelize_args)`.
    pub struct_size: usize,
    /// [N, F], of a float type. The first D columns are the position.
    pub points: *const tenon_tensor,
    /// int32 [batch_size + 1] on the same device, from 0 up: sample b is the rows from entry b up to entry b + 1, and
    /// rows after the last are not read. Null means one sample of all rows.
    pub batch_offsets: *const tenon_tensor,
    /// Written: int32 [capacity, 1 + D].
    pub coordinates: *const tenon_tensor,
    /// Written: one int32, the number of voxels. Every output is zero past it.
    pub count: *const tenon_tensor,
    /// Optional, written: [capacity, F] of any float type, the `reduction` of each voxel's kept points.
    pub features: *const tenon_tensor,
    /// Optional, written, hard only: [capacity, max_points, F] of any float type, the kept points and then zeros.
    pub voxels: *const tenon_tensor,
    /// Optional, written: int32 [capacity], how many points each voxel keeps.
    pub point_counts: *const tenon_tensor,
    /// Optional, written: int32 [N], each point's voxel, even if that is full; or -1.
    pub point_voxels: *const tenon_tensor,
    /// Where faults in the data are recorded. If null, the call returns them: on a GPU it then needs an allocator, and waits.
    pub report: *const tenon_tensor,
    /// Positive.
    pub voxel_size: [f64; 4],
    /// The range is from `range_min` up to but not including `range_max`, and the grid covers it. If both are all zeros
    /// there are no bounds: cells may be up to 2^30 from the origin, and a farther point is a fault.
    pub range_min: [f64; 4],
    pub range_max: [f64; 4],
    /// Hard only; at least 1.
    pub max_points: i64,
    /// Hard only: once a sample has this many voxels, its further ones are skipped without a fault. 0 means no limit.
    pub max_voxels: i64,
    /// A `TENON_SPARSE_VOXELIZE_*` value.
    pub mode: i32,
    /// A `TENON_SPARSE_REDUCE_*` value, if there are `features`.
    pub reduction: i32,
    /// Unless all zeros, the grid's cells along (x, y, z), in the place of `range_max`: a point is kept if its cell is
    /// one of them. This is spconv's rule.
    pub grid_size: [i64; 4],
}

growable!(tenon_sparse_voxelize_args => 200);

/// Writes the four entries of the grid's `spatial_shape`, (z, y, x) and then zeros. Data pointers are ignored.
pub unsafe extern "C" fn tenon_sparse_voxelize_shape(
    args: *const tenon_sparse_voxelize_args,
    spatial_shape: *mut i64,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        guard(Voxelize::NAME, error, || {
            write_result("spatial_shape", spatial_shape.cast(), Voxelize::check(args)?.output.spatial_shape())
        })
    }
}

/// The workspace that `tenon_sparse_voxelize` needs.
pub unsafe extern "C" fn tenon_sparse_voxelize_workspace(
    exec: *const tenon_exec,
    args: *const tenon_sparse_voxelize_args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { query::<Voxelize>(exec, args, bytes, error) }
}

/// Writes the voxels.
pub unsafe extern "C" fn tenon_sparse_voxelize(
    exec: *const tenon_exec,
    args: *const tenon_sparse_voxelize_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { reporting::<Voxelize>(exec, args, error, |args| &mut args.report, run) }
}
