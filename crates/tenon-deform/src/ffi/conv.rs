use tenon_core::abi::{tenon_epilogue, tenon_error, tenon_exec, tenon_status, tenon_tensor};
use tenon_core::growable;
use tenon_runtime::export::execute;
use tenon_runtime::export::query;

use crate::check::{Backward, Conv};

/// A 2-D deformable convolution, with torchvision's conventions. Pairs are (height, width).
///
/// Shapes are given in NCHW order whatever the layout; the strides say how a tensor is stored. K is kh * kw.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_deform_conv2d_args {
    /// `sizeof(tenon_deform_conv2d_args)`.
    pub struct_size: usize,
    /// [N, C, H, W], of a float type.
    pub input: *const tenon_tensor,
    /// [Co, C / groups, kh, kw], of the input's type.
    pub weight: *const tenon_tensor,
    /// [N, 2 * offset_groups * K, Ho, Wo]: a (row, column) shift in pixels for each offset group and tap.
    /// Of the input's type, or float32 beside a half type.
    pub offset: *const tenon_tensor,
    /// [N, offset_groups * K, Ho, Wo], of the input's type, or float32 beside a half type.
    /// Null, or a placeholder of shape [N, 0] or [N, 1], means no mask.
    pub mask: *const tenon_tensor,
    /// [N, Co, Ho, Wo], of the input's type, where
    /// Ho = (H + pad_begin + pad_end - dilation * (kh - 1) - 1) / stride + 1.
    pub output: *const tenon_tensor,
    /// The bias and the rest of the epilogue, or null.
    pub epilogue: *const tenon_epilogue,
    /// At least 1.
    pub stride: [i64; 2],
    /// Zeros above and to the left.
    pub pad_begin: [i64; 2],
    /// Zeros below and to the right.
    pub pad_end: [i64; 2],
    /// At least 1.
    pub dilation: [i64; 2],
    /// Weight groups, at least 1.
    pub groups: i64,
    /// At least 1.
    pub offset_groups: i64,
}

/// The gradients of a deformable convolution and its bias. Each is optional and is overwritten. It has the shape and
/// type of what it is the gradient of, and any strides.
///
/// At a whole-number position the offset's gradient is the forward difference, with zeros outside the image.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_deform_conv2d_backward_args {
    /// `sizeof(tenon_deform_conv2d_backward_args)`.
    pub struct_size: usize,
    /// The forward call's arguments. Its `output` and `epilogue` are ignored.
    pub forward: *const tenon_deform_conv2d_args,
    /// [N, Co, Ho, Wo], of the input's type: the gradient of the sum, before any scale or activation.
    pub grad_output: *const tenon_tensor,
    /// On a GPU its last bits vary from run to run, unless `TENON_FLAG_DETERMINISTIC` is set.
    pub grad_input: *const tenon_tensor,
    /// May be float32 beside a half type.
    pub grad_weight: *const tenon_tensor,
    pub grad_offset: *const tenon_tensor,
    /// Only with a mask.
    pub grad_mask: *const tenon_tensor,
    /// [Co], of the input's type, or float32 beside a half type.
    pub grad_bias: *const tenon_tensor,
}

growable!(tenon_deform_conv2d_args => 136, tenon_deform_conv2d_backward_args => 64);

/// Writes to `bytes` how much workspace `tenon_deform_conv2d_forward` needs with the same arguments, flags and
/// thread count. Data pointers, the stream and the workspace are ignored.
pub unsafe extern "C" fn tenon_deform_conv2d_forward_workspace(
    exec: *const tenon_exec,
    args: *const tenon_deform_conv2d_args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { query::<Conv>(exec, args, bytes, error) }
}

/// Computes `args->output`. On a GPU the work is queued on `exec->stream` and the call does not wait for it.
pub unsafe extern "C" fn tenon_deform_conv2d_forward(
    exec: *const tenon_exec,
    args: *const tenon_deform_conv2d_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { execute::<Conv>(exec, args, error) }
}

/// The workspace that `tenon_deform_conv2d_backward` needs.
pub unsafe extern "C" fn tenon_deform_conv2d_backward_workspace(
    exec: *const tenon_exec,
    args: *const tenon_deform_conv2d_backward_args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { query::<Backward>(exec, args, bytes, error) }
}

/// Computes the gradients that are not null.
pub unsafe extern "C" fn tenon_deform_conv2d_backward(
    exec: *const tenon_exec,
    args: *const tenon_deform_conv2d_backward_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { execute::<Backward>(exec, args, error) }
}
