use tenon_core::abi::{tenon_error, tenon_exec, tenon_status, tenon_tensor};
use tenon_core::growable;
use tenon_runtime::export::execute;
use tenon_runtime::export::query;

use crate::check::{Sample, SampleBackward};

/// Reads a feature map at points, or in a patch around each. The map is surrounded by zeros.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_deform_sample_args {
    /// `sizeof(tenon_deform_sample_args)`.
    pub struct_size: usize,
    /// [N, C, H, W], of a float type.
    pub input: *const tenon_tensor,
    /// [N, P, 2]: (x, y) in pixels, with the centre of the top left pixel at (0, 0). int32 or int64 points read single
    /// pixels. Those of the input's type, or float32 beside a half type, read bilinearly, and NaN gives NaN.
    pub points: *const tenon_tensor,
    /// Of the input's type: [N, P, C], or [N, P, C, kh, kw] for patches. A patch starts (kh - 1) / 2 rows above its
    /// point and (kw - 1) / 2 columns to its left, rounded down.
    pub output: *const tenon_tensor,
}

/// The gradients of sampling. Each is optional and is overwritten.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_deform_sample_backward_args {
    /// `sizeof(tenon_deform_sample_backward_args)`.
    pub struct_size: usize,
    /// The forward call's arguments. Its `output` is ignored.
    pub forward: *const tenon_deform_sample_args,
    /// Like the forward call's output.
    pub grad_output: *const tenon_tensor,
    /// On a GPU its last bits vary from run to run, unless `TENON_FLAG_DETERMINISTIC` is set.
    pub grad_input: *const tenon_tensor,
    /// Only for points of a float type. At a whole number it is the forward difference.
    pub grad_points: *const tenon_tensor,
}

growable!(tenon_deform_sample_args => 32, tenon_deform_sample_backward_args => 40);

/// The workspace that `tenon_deform_sample_forward` needs.
pub unsafe extern "C" fn tenon_deform_sample_forward_workspace(
    exec: *const tenon_exec,
    args: *const tenon_deform_sample_args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { query::<Sample>(exec, args, bytes, error) }
}

/// Computes `args->output`.
pub unsafe extern "C" fn tenon_deform_sample_forward(
    exec: *const tenon_exec,
    args: *const tenon_deform_sample_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { execute::<Sample>(exec, args, error) }
}

/// The workspace that `tenon_deform_sample_backward` needs.
pub unsafe extern "C" fn tenon_deform_sample_backward_workspace(
    exec: *const tenon_exec,
    args: *const tenon_deform_sample_backward_args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { query::<SampleBackward>(exec, args, bytes, error) }
}

/// Computes the gradients that are not null.
pub unsafe extern "C" fn tenon_deform_sample_backward(
    exec: *const tenon_exec,
    args: *const tenon_deform_sample_backward_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { execute::<SampleBackward>(exec, args, error) }
}
