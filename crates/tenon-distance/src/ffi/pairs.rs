use tenon_core::abi::*;
use tenon_core::growable;
use tenon_runtime::export::execute;
use tenon_runtime::export::query;

use crate::check::{Backward, Cdist, Knn, Match};

/// `(sum of |t|^p)^(1/p)` over the difference t of two rows. p = 0 counts its non-zeros; infinity takes its largest.
pub const TENON_DISTANCE_MINKOWSKI: i32 = 1;
/// The sum of the squared differences.
pub const TENON_DISTANCE_SQUARED_EUCLIDEAN: i32 = 2;
/// One minus the cosine of the angle; 1 for a zero row.
pub const TENON_DISTANCE_COSINE: i32 = 3;
/// The number of differing bits of uint8 rows. Distances are float32.
pub const TENON_DISTANCE_HAMMING: i32 = 4;

/// A GPU finds this many neighbours in one pass over all pairs. A larger k takes several.
pub const TENON_DISTANCE_MAX_K: i64 = 128;

/// A match must also be the best in the other direction.
pub const TENON_DISTANCE_MATCH_MUTUAL: u32 = 1;
/// A match's distance must be at most `max_distance`.
pub const TENON_DISTANCE_MATCH_MAX_DISTANCE: u32 = 2;

/// The distance of every row of `x1` from every row of `x2`. Leading sizes broadcast.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_distance_cdist_args {
    /// `sizeof(tenon_distance_cdist_args)`.
    pub struct_size: usize,
    /// [..., P, M], of a float type, or uint8, whose distances are float32.
    pub x1: *const tenon_tensor,
    /// [..., R, M], of the same type.
    pub x2: *const tenon_tensor,
    /// [..., P, R], of that type, or float32 beside a half type.
    pub output: *const tenon_tensor,
    /// From 0 to infinity. Only `TENON_DISTANCE_MINKOWSKI` reads it.
    pub p: f64,
    /// A `TENON_DISTANCE_*` metric.
    pub metric: i32,
    /// Must be 0.
    pub reserved: i32,
}

/// The gradients of `tenon_distance_cdist_forward`. They are zero where two rows are equal.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_distance_cdist_backward_args {
    /// `sizeof(tenon_distance_cdist_backward_args)`.
    pub struct_size: usize,
    pub x1: *const tenon_tensor,
    pub x2: *const tenon_tensor,
    /// The forward result: float64 beside float64 rows, and otherwise float32.
    pub distances: *const tenon_tensor,
    /// Of the shape and type of `distances`.
    pub grad_distances: *const tenon_tensor,
    /// Optional, written: of the shape and type of `x1`, summed over the sizes that it was broadcast to.
    pub grad_x1: *const tenon_tensor,
    /// Likewise for `x2`.
    pub grad_x2: *const tenon_tensor,
    /// From 0 to infinity. Only `TENON_DISTANCE_MINKOWSKI` reads it.
    pub p: f64,
    /// A `TENON_DISTANCE_*` metric.
    pub metric: i32,
    /// Must be 0.
    pub reserved: i32,
}

/// Each query's k nearest points, nearest first, with ties to the lower index and NaN last. Where there are too few
/// points, and in rows past `query_count`, the index is -1 and the distance infinite. Leading sizes broadcast.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_distance_knn_args {
    /// `sizeof(tenon_distance_knn_args)`.
    pub struct_size: usize,
    /// [..., P, M].
    pub queries: *const tenon_tensor,
    /// [..., R, M], of the same type.
    pub points: *const tenon_tensor,
    /// Optional: one int32 on the same device, how many rows count. The others are not read. It may
    /// instead have the leading sizes of its rows, with a count for each entry.
    pub query_count: *const tenon_tensor,
    pub point_count: *const tenon_tensor,
    /// Written: [..., P, k], of the rows' type, or float32 beside a half type.
    pub distances: *const tenon_tensor,
    /// Written: [..., P, k], int32 or int64.
    pub indices: *const tenon_tensor,
    /// From 0 to infinity. Only `TENON_DISTANCE_MINKOWSKI` reads it.
    pub p: f64,
    /// A `TENON_DISTANCE_*` metric.
    pub metric: i32,
    /// Must be 0.
    pub reserved: i32,
}

/// Matches each descriptor of `a` to its nearest in `b`, if that passes the tests asked for.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_distance_match_args {
    /// `sizeof(tenon_distance_match_args)`.
    pub struct_size: usize,
    /// [P, M].
    pub a: *const tenon_tensor,
    /// [R, M], of the same type.
    pub b: *const tenon_tensor,
    /// Optional, as in `tenon_distance_knn_args`.
    pub count_a: *const tenon_tensor,
    pub count_b: *const tenon_tensor,
    /// Optional: [P, 2] of a float type, where each descriptor of `a` is predicted to be in the other image.
    pub positions_a: *const tenon_tensor,
    /// With `positions_a`: [R, 2]. Only pairs within `radius` on both axes are candidates, in either direction.
    /// Positions are pixels, and are compared in float32.
    pub positions_b: *const tenon_tensor,
    /// Written: [P], int32 or int64, the row of `b` or -1.
    pub matches: *const tenon_tensor,
    /// Optional, written: [P, 2], the best and second best, whether or not they passed; as from `tenon_distance_knn`.
    pub distances: *const tenon_tensor,
    pub indices: *const tenon_tensor,
    pub radius: f64,
    /// The best distance must be below this times the second best. 0 means no such test.
    pub ratio: f64,
    pub max_distance: f64,
    /// From 0 to infinity. Only `TENON_DISTANCE_MINKOWSKI` reads it.
    pub p: f64,
    /// A `TENON_DISTANCE_*` metric.
    pub metric: i32,
    /// `TENON_DISTANCE_MATCH_*` bits.
    pub flags: u32,
}

growable!(tenon_distance_cdist_args => 48, tenon_distance_cdist_backward_args => 72, tenon_distance_knn_args => 72, tenon_distance_match_args => 120);

/// The workspace that `tenon_distance_cdist_forward` needs.
pub unsafe extern "C" fn tenon_distance_cdist_forward_workspace(
    exec: *const tenon_exec,
    args: *const tenon_distance_cdist_args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { query::<Cdist>(exec, args, bytes, error) }
}

/// Computes `args->output`.
pub unsafe extern "C" fn tenon_distance_cdist_forward(
    exec: *const tenon_exec,
    args: *const tenon_distance_cdist_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { execute::<Cdist>(exec, args, error) }
}

/// The workspace that `tenon_distance_cdist_backward` needs.
pub unsafe extern "C" fn tenon_distance_cdist_backward_workspace(
    exec: *const tenon_exec,
    args: *const tenon_distance_cdist_backward_args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { query::<Backward>(exec, args, bytes, error) }
}

/// Computes the gradients, with the same bits on every run.
pub unsafe extern "C" fn tenon_distance_cdist_backward(
    exec: *const tenon_exec,
    args: *const tenon_distance_cdist_backward_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { execute::<Backward>(exec, args, error) }
}

/// The workspace that `tenon_distance_knn` needs.
pub unsafe extern "C" fn tenon_distance_knn_workspace(
    exec: *const tenon_exec,
    args: *const tenon_distance_knn_args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { query::<Knn>(exec, args, bytes, error) }
}

/// Finds the neighbours without storing the matrix of distances.
pub unsafe extern "C" fn tenon_distance_knn(
    exec: *const tenon_exec,
    args: *const tenon_distance_knn_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { execute::<Knn>(exec, args, error) }
}

/// The workspace that `tenon_distance_match` needs.
pub unsafe extern "C" fn tenon_distance_match_workspace(
    exec: *const tenon_exec,
    args: *const tenon_distance_match_args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { query::<Match>(exec, args, bytes, error) }
}

/// Computes `args->matches`.
pub unsafe extern "C" fn tenon_distance_match(
    exec: *const tenon_exec,
    args: *const tenon_distance_match_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { execute::<Match>(exec, args, error) }
}
