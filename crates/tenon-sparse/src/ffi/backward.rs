use tenon_core::abi::*;
use tenon_core::growable;
use tenon_runtime::export::execute;
use tenon_runtime::export::query;

use super::{tenon_sparse_conv_args, tenon_sparse_pool_args};
use crate::check::{ConvBackward, PoolBackward, ReduceBackward};
use crate::handles::execute_through;

/// The gradients of a convolution and its bias, with the same bits on every run. Each is optional and is overwritten.
/// It has the shape and type of what it is the gradient of, and any strides.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_conv_backward_args {
    /// `sizeof(tenon_sparse_conv_backward_args)`.
    pub struct_size: usize,
    /// The forward call's arguments, with the same map. Its `output` and `epilogue` are ignored.
    pub forward: *const tenon_sparse_conv_args,
    /// [output capacity, Co], of the features' type: the gradient of the sum, before any scale or activation.
    pub grad_output: *const tenon_tensor,
    pub grad_features: *const tenon_tensor,
    /// May be float32 beside a half type.
    pub grad_weight: *const tenon_tensor,
    /// [Co], of the features' type, or float32 beside a half type.
    pub grad_bias: *const tenon_tensor,
}

/// The gradient of pooling through a map.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_pool_backward_args {
    /// `sizeof(tenon_sparse_pool_backward_args)`.
    pub struct_size: usize,
    /// The forward call's arguments; its `epilogue` is ignored. A maximum's gradient goes to its `winners`, which
    /// also makes this an unpooling. Without them it goes to every input that equals the maximum, and only then are
    /// `features` and `output` read.
    pub forward: *const tenon_sparse_pool_args,
    /// [output capacity, C], of a float type.
    pub grad_output: *const tenon_tensor,
    /// Written: [input capacity, C], of the same type.
    pub grad_features: *const tenon_tensor,
}

/// The gradient of global pooling or of dynamic voxelisation, which both reduce N rows to M.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_reduce_backward_args {
    /// `sizeof(tenon_sparse_reduce_backward_args)`.
    pub struct_size: usize,
    /// int32 [N], the output of each row: the first column of the coordinates, or `point_voxels`. A row whose
    /// entry is not from 0 to M - 1 gets zeros.
    pub owners: *const tenon_tensor,
    /// Optional: one int32, how many of the N rows count.
    pub count: *const tenon_tensor,
    /// For a maximum: the forward call's [N, C] and [M, C]. The gradient goes to the first row that equals it.
    pub features: *const tenon_tensor,
    pub output: *const tenon_tensor,
    /// [M, C], of a float type.
    pub grad_output: *const tenon_tensor,
    /// Written: [N, C], of the same type.
    pub grad_features: *const tenon_tensor,
    /// A `TENON_SPARSE_REDUCE_*` value.
    pub reduction: i32,
    /// Must be 0.
    pub reserved: i32,
}

growable!(tenon_sparse_conv_backward_args => 48, tenon_sparse_pool_backward_args => 32, tenon_sparse_reduce_backward_args => 64);

/// The workspace that `tenon_sparse_conv_backward` needs.
pub unsafe extern "C" fn tenon_sparse_conv_backward_workspace(
    exec: *const tenon_exec,
    args: *const tenon_sparse_conv_backward_args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { query::<ConvBackward>(exec, args, bytes, error) }
}

/// Computes the gradients that are not null.
pub unsafe extern "C" fn tenon_sparse_conv_backward(
    exec: *const tenon_exec,
    args: *const tenon_sparse_conv_backward_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { execute_through::<ConvBackward>(exec, args, error) }
}

/// The workspace that `tenon_sparse_pool_backward` needs.
pub unsafe extern "C" fn tenon_sparse_pool_backward_workspace(
    exec: *const tenon_exec,
    args: *const tenon_sparse_pool_backward_args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { query::<PoolBackward>(exec, args, bytes, error) }
}

/// Computes `args->grad_features`.
pub unsafe extern "C" fn tenon_sparse_pool_backward(
    exec: *const tenon_exec,
    args: *const tenon_sparse_pool_backward_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { execute_through::<PoolBackward>(exec, args, error) }
}

/// The workspace that `tenon_sparse_reduce_backward` needs.
pub unsafe extern "C" fn tenon_sparse_reduce_backward_workspace(
    exec: *const tenon_exec,
    args: *const tenon_sparse_reduce_backward_args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { query::<ReduceBackward>(exec, args, bytes, error) }
}

/// Computes `args->grad_features`.
pub unsafe extern "C" fn tenon_sparse_reduce_backward(
    exec: *const tenon_exec,
    args: *const tenon_sparse_reduce_backward_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { execute::<ReduceBackward>(exec, args, error) }
}
