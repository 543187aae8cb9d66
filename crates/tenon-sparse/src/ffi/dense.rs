use tenon_core::abi::*;
use tenon_core::growable;
use tenon_runtime::export::query;
use tenon_runtime::plan::run;

use super::tenon_sparse_sites;
use crate::check::{DenseSites, FromDense, ToDense};
use crate::handles::{reporting, reporting_or};

/// A sparse tensor on a bounded grid, and its dense form.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_dense_args {
    /// `sizeof(tenon_sparse_dense_args)`.
    pub struct_size: usize,
    pub sites: *const tenon_sparse_sites,
    /// [capacity, C], of a float type. `tenon_sparse_dense_sites` ignores it.
    pub features: *const tenon_tensor,
    /// [batch_size, C, the D sizes of `spatial_shape`], of the features' type.
    pub dense: *const tenon_tensor,
    /// Where faults in the data are recorded. If null, the call returns them: on a GPU it then needs an allocator, and waits.
    pub report: *const tenon_tensor,
}

growable!(tenon_sparse_dense_args => 40);

/// The workspace that `tenon_sparse_to_dense` needs.
pub unsafe extern "C" fn tenon_sparse_to_dense_workspace(
    exec: *const tenon_exec,
    args: *const tenon_sparse_dense_args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { query::<ToDense>(exec, args, bytes, error) }
}

/// Writes `dense`: the features at the sites, and zeros elsewhere. It and `tenon_sparse_from_dense` are each other's
/// gradients. With an allocator and no report, rows at one site are summed.
pub unsafe extern "C" fn tenon_sparse_to_dense(
    exec: *const tenon_exec,
    args: *const tenon_sparse_dense_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { reporting_or::<ToDense>(exec, args, error, |args| &mut args.report, run, ToDense::recover) }
}

/// The workspace that `tenon_sparse_from_dense` needs.
pub unsafe extern "C" fn tenon_sparse_from_dense_workspace(
    exec: *const tenon_exec,
    args: *const tenon_sparse_dense_args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { query::<FromDense>(exec, args, bytes, error) }
}

/// Writes `features`: the values of `dense` at the sites.
pub unsafe extern "C" fn tenon_sparse_from_dense(
    exec: *const tenon_exec,
    args: *const tenon_sparse_dense_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { reporting::<FromDense>(exec, args, error, |args| &mut args.report, run) }
}

/// The workspace that `tenon_sparse_dense_sites` needs.
pub unsafe extern "C" fn tenon_sparse_dense_sites_workspace(
    exec: *const tenon_exec,
    args: *const tenon_sparse_dense_args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { query::<DenseSites>(exec, args, bytes, error) }
}

/// Writes `sites`: the cells of `dense` where some channel is not zero, in row-major order.
pub unsafe extern "C" fn tenon_sparse_dense_sites(
    exec: *const tenon_exec,
    args: *const tenon_sparse_dense_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { reporting::<DenseSites>(exec, args, error, |args| &mut args.report, run) }
}
