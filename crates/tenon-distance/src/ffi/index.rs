use tenon_core::abi::*;
use tenon_core::ffi::{destroy_handle, new_handle, read_handle, write_result};
use tenon_core::{Result, Tensor, growable, require, supported};
use tenon_runtime::Array;
use tenon_runtime::export::with_handles;

use crate::check::Rows;
use crate::index::Index;

/// Exact Euclidean searches among a cloud of points, or a batch of clouds. It keeps its own copy of them. The
/// n-th row that a cloud was ever given has the index n. A point that is not finite is nobody's neighbour, and has none.
///
/// Any number of threads may query it at once, and a change waits for them.
///
/// It lives on its points' device. On a GPU its memory is from the allocator of the call that last changed it, and every
/// call waits for its stream, except `_knn` and `_points` on the stream of that change. Those two, `_create` and `_add`
/// can be captured. An index that is made in a capture serves only that capture, and one that a later capture has
/// queried can no longer change.
pub struct tenon_distance_index {
    index: Index,
}

/// Remove the points outside the box instead.
pub const TENON_DISTANCE_INDEX_OUTSIDE: u64 = 1;
/// Remove only from the cloud that the call names.
pub const TENON_DISTANCE_INDEX_ONE_CLOUD: u64 = 2;
/// Keep only the neighbours within the radius.
pub const TENON_DISTANCE_INDEX_RADIUS: u64 = 4;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_distance_index_create_args {
    /// `sizeof(tenon_distance_index_create_args)`.
    pub struct_size: usize,
    /// [N, D] or [clouds, N, D], float32 or float64, with D 2 or 3.
    pub points: *const tenon_tensor,
    /// Optional int32: how many rows count, as one number or one for each cloud.
    pub count: *const tenon_tensor,
    /// Written.
    pub index: *mut *mut tenon_distance_index,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_distance_index_add_args {
    /// `sizeof(tenon_distance_index_add_args)`.
    pub struct_size: usize,
    /// The index.
    pub index: *const tenon_distance_index,
    /// As those that it was made from, with any N.
    pub points: *const tenon_tensor,
    /// Optional int32: how many rows count, as one number or one for each cloud.
    pub count: *const tenon_tensor,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_distance_index_remove_args {
    /// `sizeof(tenon_distance_index_remove_args)`.
    pub struct_size: usize,
    /// The index.
    pub index: *const tenon_distance_index,
    /// The box's lowest corner. Its faces belong to it, and may be infinite.
    pub lower: [f64; 3],
    /// Its highest corner.
    pub upper: [f64; 3],
    /// With `TENON_DISTANCE_INDEX_ONE_CLOUD`.
    pub cloud: i64,
    /// That and `TENON_DISTANCE_INDEX_OUTSIDE`, or 0.
    pub flags: u64,
    /// Optional, written: how many points went.
    pub removed: *mut i64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_distance_index_size_args {
    /// `sizeof(tenon_distance_index_size_args)`.
    pub struct_size: usize,
    /// The index.
    pub index: *const tenon_distance_index,
    /// Written: how many points all its clouds hold.
    pub size: *mut i64,
}

/// Nearest first, with ties to the lower index. A missing neighbour is -1 at infinite distance.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_distance_index_knn_args {
    /// `sizeof(tenon_distance_index_knn_args)`.
    pub struct_size: usize,
    /// The index.
    pub index: *const tenon_distance_index,
    /// [P, D] or [clouds, P, D], of the index's type.
    pub queries: *const tenon_tensor,
    /// Optional int32: how many rows count, as one number or one for each cloud.
    pub count: *const tenon_tensor,
    /// How many neighbours.
    pub k: i64,
    /// With `TENON_DISTANCE_INDEX_RADIUS`, the largest distance.
    pub radius: f64,
    /// That, or 0.
    pub flags: u64,
    /// Written: [..., P, k], of the index's type.
    pub distances: *mut *mut tenon_array,
    /// Written: int64 [..., P, k].
    pub indices: *mut *mut tenon_array,
}

/// Each query's results are nearest first, with ties to the lower index.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_distance_index_within_args {
    /// `sizeof(tenon_distance_index_within_args)`.
    pub struct_size: usize,
    /// The index.
    pub index: *const tenon_distance_index,
    /// [P, D] or [clouds, P, D], of the index's type.
    pub queries: *const tenon_tensor,
    /// Optional int32: how many rows count, as one number or one for each cloud.
    pub count: *const tenon_tensor,
    /// The largest distance.
    pub radius: f64,
    /// Written: int64 [clouds * P + 1]. Query q's results are those from entry q up to entry q + 1.
    pub offsets: *mut *mut tenon_array,
    /// Written: [results], of the index's type.
    pub distances: *mut *mut tenon_array,
    /// Written: int64 [results].
    pub indices: *mut *mut tenon_array,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_distance_index_points_args {
    /// `sizeof(tenon_distance_index_points_args)`.
    pub struct_size: usize,
    /// The index.
    pub index: *const tenon_distance_index,
    /// Contiguous int64 of any shape, which for a batch starts with the clouds.
    pub indices: *const tenon_tensor,
    /// Written: [..., D]. A point that the index does not hold is NaN.
    pub points: *mut *mut tenon_array,
}

growable!(
    tenon_distance_index_create_args => 32,
    tenon_distance_index_add_args => 32,
    tenon_distance_index_remove_args => 88,
    tenon_distance_index_size_args => 24,
    tenon_distance_index_knn_args => 72,
    tenon_distance_index_within_args => 64,
    tenon_distance_index_points_args => 32,
);

unsafe fn read_rows(name: &'static str, rows: *const tenon_tensor, count: *const tenon_tensor) -> Result<Rows> {
    // SAFETY: the C caller's promise.
    unsafe { Ok(Rows { tensor: Tensor::read(name, rows)?, count: Tensor::read_optional("count", count)? }) }
}

/// Writes all the arrays of `compute`, or none.
unsafe fn deliver<const N: usize>(
    targets: [*mut *mut tenon_array; N],
    compute: impl FnOnce() -> Result<[Array; N]>,
) -> Result<()> {
    require!(!targets.iter().any(|target| target.is_null()), "the place for a result is null");
    // SAFETY: the C caller's promise.
    targets.into_iter().zip(compute()?).for_each(|(target, array)| unsafe { target.write_unaligned(array.export()) });
    Ok(())
}

fn checked_radius(radius: f64) -> Result<f64> {
    require!(radius >= 0.0, "radius is {radius}; it must be 0 or more");
    Ok(radius)
}

/// Makes an index. On a GPU it needs an allocator, as every call on it does.
pub unsafe extern "C" fn tenon_distance_index_create(
    exec: *const tenon_exec,
    args: *const tenon_distance_index_create_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        with_handles("index_create", exec, args, error, |exec, args| {
            require!(!args.index.is_null(), "index is null");
            let index = Index::new(exec, &read_rows("points", args.points, args.count)?)?;
            write_result("index", args.index, new_handle(tenon_distance_index { index }))
        })
    }
}

/// Adds points. If it fails, the index is as before.
pub unsafe extern "C" fn tenon_distance_index_add(
    exec: *const tenon_exec,
    args: *const tenon_distance_index_add_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        with_handles("index_add", exec, args, error, |exec, args| {
            read_handle("index", args.index)?.index.add(exec, &read_rows("points", args.points, args.count)?)
        })
    }
}

/// Removes the points in a box. The others keep their indices.
pub unsafe extern "C" fn tenon_distance_index_remove(
    exec: *const tenon_exec,
    args: *const tenon_distance_index_remove_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        with_handles("index_remove", exec, args, error, |exec, args| {
            let (index, flags) = (&read_handle("index", args.index)?.index, args.flags);
            supported!(
                flags <= TENON_DISTANCE_INDEX_OUTSIDE | TENON_DISTANCE_INDEX_ONE_CLOUD,
                "args.flags is {flags:#x}, which has unknown bits"
            );
            let cloud = (flags & TENON_DISTANCE_INDEX_ONE_CLOUD != 0).then_some(args.cloud as usize);
            let removed =
                index.remove(exec, cloud, [args.lower, args.upper], flags & TENON_DISTANCE_INDEX_OUTSIDE == 0)?;
            if args.removed.is_null() { Ok(()) } else { write_result("removed", args.removed, removed as i64) }
        })
    }
}

/// Counts its points.
pub unsafe extern "C" fn tenon_distance_index_size(
    exec: *const tenon_exec,
    args: *const tenon_distance_index_size_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        with_handles("index_size", exec, args, error, |exec, args| {
            write_result("size", args.size, read_handle("index", args.index)?.index.size(exec)? as i64)
        })
    }
}

/// Finds each query's k nearest points. It needs an allocator.
pub unsafe extern "C" fn tenon_distance_index_knn(
    exec: *const tenon_exec,
    args: *const tenon_distance_index_knn_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        with_handles("index_knn", exec, args, error, |exec, args| {
            let (index, flags) = (&read_handle("index", args.index)?.index, args.flags);
            supported!(flags & !TENON_DISTANCE_INDEX_RADIUS == 0, "args.flags is {flags:#x}, which has unknown bits");
            require!(args.k >= 0, "k is {}; it cannot be negative", args.k);
            let radius = if flags == 0 { f64::INFINITY } else { checked_radius(args.radius)? };
            let queries = read_rows("queries", args.queries, args.count)?;
            deliver([args.distances, args.indices], || index.knn(exec, &queries, args.k as usize, radius))
        })
    }
}

/// Finds all the points within a radius of each query. It needs an allocator.
pub unsafe extern "C" fn tenon_distance_index_within(
    exec: *const tenon_exec,
    args: *const tenon_distance_index_within_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        with_handles("index_within", exec, args, error, |exec, args| {
            let (index, radius) = (&read_handle("index", args.index)?.index, checked_radius(args.radius)?);
            let queries = read_rows("queries", args.queries, args.count)?;
            deliver([args.offsets, args.distances, args.indices], || index.within(exec, &queries, radius))
        })
    }
}

/// Gives the coordinates of points by their indices. It needs an allocator.
pub unsafe extern "C" fn tenon_distance_index_points(
    exec: *const tenon_exec,
    args: *const tenon_distance_index_points_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        with_handles("index_points", exec, args, error, |exec, args| {
            let (index, indices) = (&read_handle("index", args.index)?.index, Tensor::read("indices", args.indices)?);
            deliver([args.points], || Ok([index.points(exec, &indices)?]))
        })
    }
}

/// Its results live on. Null is ignored.
pub unsafe extern "C" fn tenon_distance_index_destroy(index: *mut tenon_distance_index) {
    // SAFETY: the C caller's promise.
    unsafe { destroy_handle(index) }
}
