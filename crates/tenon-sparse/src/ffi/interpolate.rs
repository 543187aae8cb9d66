use tenon_core::abi::*;
use tenon_core::growable;
use tenon_runtime::export::query;
use tenon_runtime::plan::run;

use super::tenon_sparse_sites;
use crate::check::Interpolation;
use crate::handles::reporting;

/// The features of the cell that holds the point.
pub const TENON_SPARSE_INTERPOLATE_NEAREST: i32 = 1;
/// Linear along each axis between the centres of cells, divided by the weights of those that are sites.
pub const TENON_SPARSE_INTERPOLATE_LINEAR: i32 = 2;

/// Reads features back at points. A point with no site around it, or that is not finite, gets zeros.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_interpolate_args {
    /// `sizeof(tenon_sparse_interpolate_args)`.
    pub struct_size: usize,
    pub sites: *const tenon_sparse_sites,
    /// [N, D or more], of a float type, with the axes in the order of the coordinates. Cell i holds the positions
    /// `(point - origin) * scale` from i up to i + 1.
    pub points: *const tenon_tensor,
    /// int32 [N], each point's sample. Null means that all are in sample 0.
    pub batch_indices: *const tenon_tensor,
    /// [capacity, C], of a float type. The backward call writes its gradient here.
    pub features: *const tenon_tensor,
    /// [N, C], of the features' type. The backward call reads its gradient from here.
    pub output: *const tenon_tensor,
    /// Where faults in the sites are recorded. If null, the call returns them: on a GPU it then needs an allocator, and waits.
    pub report: *const tenon_tensor,
    pub origin: f64,
    pub scale: f64,
    /// A `TENON_SPARSE_INTERPOLATE_*` value.
    pub method: i32,
    /// Must be 0.
    pub reserved: i32,
}

growable!(tenon_sparse_interpolate_args => 80);

/// The workspace that `tenon_sparse_interpolate_forward` needs.
pub unsafe extern "C" fn tenon_sparse_interpolate_forward_workspace(
    exec: *const tenon_exec,
    args: *const tenon_sparse_interpolate_args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { query::<Interpolation<false>>(exec, args, bytes, error) }
}

/// Computes `args->output`.
pub unsafe extern "C" fn tenon_sparse_interpolate_forward(
    exec: *const tenon_exec,
    args: *const tenon_sparse_interpolate_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { reporting::<Interpolation<false>>(exec, args, error, |args| &mut args.report, run) }
}

/// The workspace that `tenon_sparse_interpolate_backward` needs.
pub unsafe extern "C" fn tenon_sparse_interpolate_backward_workspace(
    exec: *const tenon_exec,
    args: *const tenon_sparse_interpolate_args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { query::<Interpolation<true>>(exec, args, bytes, error) }
}

/// Computes the gradient of the features, with the same bits on every run.
pub unsafe extern "C" fn tenon_sparse_interpolate_backward(
    exec: *const tenon_exec,
    args: *const tenon_sparse_interpolate_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { reporting::<Interpolation<true>>(exec, args, error, |args| &mut args.report, run) }
}
