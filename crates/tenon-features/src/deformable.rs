//! ALIKED's deformable layers, through the operator of `libtenon_deform`.

use tenon_core::abi::{TENON_ACTIVATION_SELU, tenon_epilogue, tenon_tensor};
use tenon_core::ffi::Growable;
use tenon_core::{Exec, Problem, Result};
use tenon_deform::check::Conv;
use tenon_deform::ffi::tenon_deform_conv2d_args;
use tenon_runtime::Array;

/// Of a 3 x 3 kernel.
pub const OFFSET_CHANNELS: usize = 18;

/// output = SELU(convolution + bias + residual), of the input's size.
///
/// # Safety
/// The weight and the bias are readable, and nothing else is using the output.
pub unsafe fn convolve(
    exec: &Exec,
    [input, offset, output]: [Array; 3],
    [weight, bias]: [*const tenon_tensor; 2],
    residual: Option<Array>,
) -> Result<()> {
    let epilogue = tenon_epilogue {
        bias,
        residual: Array::raw_or_null(&residual),
        activation: TENON_ACTIVATION_SELU,
        ..Growable::new()
    };
    let args = tenon_deform_conv2d_args {
        input: input.raw(),
        weight,
        offset: offset.raw(),
        output: output.raw(),
        epilogue: &epilogue,
        stride: [1; 2],
        pad_begin: [1; 2],
        pad_end: [1; 2],
        dilation: [1; 2],
        groups: 1,
        offset_groups: 1,
        ..Growable::new()
    };
    // SAFETY: the caller's promise, and the arrays are alive.
    tenon_runtime::plan::run(unsafe { Conv::check(&args) }?, exec)
}
