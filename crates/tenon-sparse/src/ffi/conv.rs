use tenon_core::abi::*;
use tenon_core::growable;
use tenon_runtime::export::query;
use tenon_runtime::plan::run;

use super::{tenon_sparse_map, tenon_sparse_sites};
use crate::check::{Conv, GlobalPool, Pool};
use crate::handles::{execute_through, reporting};

/// The sum of the values that are there.
pub const TENON_SPARSE_REDUCE_SUM: i32 = 1;
/// Their mean; empty cells do not count.
pub const TENON_SPARSE_REDUCE_MEAN: i32 = 2;
/// A true maximum, and NaN if any value is. Like the others it is 0 where there are no values.
pub const TENON_SPARSE_REDUCE_MAX: i32 = 3;
/// Only for pooling through a map: the input that `winners` names. It is the gradient of an unpooling.
pub const TENON_SPARSE_REDUCE_WINNER: i32 = 4;

/// A convolution of any kind: the kind is the map's.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_conv_args {
    /// `sizeof(tenon_sparse_conv_args)`.
    pub struct_size: usize,
    pub map: *const tenon_sparse_map,
    /// [input capacity, C], of a float type.
    pub features: *const tenon_tensor,
    /// [Co, the D kernel sizes, C / groups], of the features' type. That is spconv 2's order; strides express any other.
    pub weight: *const tenon_tensor,
    /// [output capacity, Co], of the features' type.
    pub output: *const tenon_tensor,
    /// The bias and the rest of the epilogue, or null.
    pub epilogue: *const tenon_epilogue,
    /// At least 1.
    pub groups: i64,
}

/// Reduces, for each output row, the input rows that the map gives it.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_pool_args {
    /// `sizeof(tenon_sparse_pool_args)`.
    pub struct_size: usize,
    pub map: *const tenon_sparse_map,
    /// [input capacity, C], of a float type.
    pub features: *const tenon_tensor,
    /// [output capacity, C], of the features' type.
    pub output: *const tenon_tensor,
    /// Applied to the result, or null. A ReLU gives spconv's max pool.
    pub epilogue: *const tenon_epilogue,
    /// A `TENON_SPARSE_REDUCE_*` value.
    pub reduction: i32,
    /// Must be 0.
    pub reserved: i32,
    /// int32 [output capacity, C], a tap or -1. Optional for a maximum, which writes the first tap that gave it.
    pub winners: *const tenon_tensor,
}

/// Reduces the rows of each sample, which may be in any order.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_global_pool_args {
    /// `sizeof(tenon_sparse_global_pool_args)`.
    pub struct_size: usize,
    pub sites: *const tenon_sparse_sites,
    /// [capacity, C], of a float type.
    pub features: *const tenon_tensor,
    /// [batch_size, C], of the features' type.
    pub output: *const tenon_tensor,
    /// Where faults in the data are recorded. If null, the call returns them: on a GPU it then needs an allocator, and waits.
    pub report: *const tenon_tensor,
    /// A `TENON_SPARSE_REDUCE_*` value.
    pub reduction: i32,
    /// Must be 0.
    pub reserved: i32,
}

growable!(tenon_sparse_conv_args => 56, tenon_sparse_pool_args => 48, tenon_sparse_global_pool_args => 48);

/// The workspace that `tenon_sparse_conv_forward` needs.
pub unsafe extern "C" fn tenon_sparse_conv_forward_workspace(
    exec: *const tenon_exec,
    args: *const tenon_sparse_conv_args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { query::<Conv>(exec, args, bytes, error) }
}

/// Computes `args->output`.
pub unsafe extern "C" fn tenon_sparse_conv_forward(
    exec: *const tenon_exec,
    args: *const tenon_sparse_conv_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { execute_through::<Conv>(exec, args, error) }
}

/// The workspace that `tenon_sparse_pool_forward` needs.
pub unsafe extern "C" fn tenon_sparse_pool_forward_workspace(
    exec: *const tenon_exec,
    args: *const tenon_sparse_pool_args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { query::<Pool>(exec, args, bytes, error) }
}

/// Computes `args->output`.
pub unsafe extern "C" fn tenon_sparse_pool_forward(
    exec: *const tenon_exec,
    args: *const tenon_sparse_pool_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { execute_through::<Pool>(exec, args, error) }
}

/// The workspace that `tenon_sparse_global_pool_forward` needs.
pub unsafe extern "C" fn tenon_sparse_global_pool_forward_workspace(
    exec: *const tenon_exec,
    args: *const tenon_sparse_global_pool_args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { query::<GlobalPool>(exec, args, bytes, error) }
}

/// Computes `args->output`.
pub unsafe extern "C" fn tenon_sparse_global_pool_forward(
    exec: *const tenon_exec,
    args: *const tenon_sparse_global_pool_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { reporting::<GlobalPool>(exec, args, error, |args| &mut args.report, run) }
}
