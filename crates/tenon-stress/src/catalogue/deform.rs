use tenon_core::DType;
use tenon_core::ffi::Growable;
use tenon_deform::ffi::*;

use super::{Entry, entries, epilogue};
use crate::scene::{Scene, noise};

/// With the shapes of the input, the weight, the offset, the mask and the output.
fn conv(s: &Scene, dtype: DType, usual: [i64; 5]) -> (tenon_deform_conv2d_args, [[i64; 4]; 5]) {
    let [n, c, co, h, w] = usual.map(|size| s.size(size));
    let (k, groups, offset_groups) = (s.size(3), s.choice(1, &[2, 8, 0, 3, -1]), s.choice(2, &[1, 1, 8, 0, 3]));
    let shifts = k.wrapping_mul(k).wrapping_mul(offset_groups);
    let shapes = [
        [n, c, h, w],
        [co, c / groups.max(1), k, k],
        [n, shifts.wrapping_mul(2), h, w],
        [n, shifts, h, w],
        [n, co, h, w],
    ];
    let [input, weight, offset, mask] = [0, 1, 2, 3].map(|which| s.input(dtype, &shapes[which]));
    // The padding keeps the output as large as the input, whatever the dilation.
    let dilation = s.int(1);
    let span = k.wrapping_sub(1).wrapping_mul(dilation);
    let args = tenon_deform_conv2d_args {
        input,
        weight,
        offset,
        mask,
        output: s.output(dtype, &shapes[4]),
        epilogue: epilogue(s, dtype, &shapes[4]),
        stride: [s.int(1), 1],
        pad_begin: [s.int(span / 2), span / 2],
        pad_end: [span - span / 2, s.int(span - span / 2)],
        dilation: [dilation; 2],
        groups,
        offset_groups,
        ..Growable::new()
    };
    (args, shapes)
}

fn conv_backward(s: &Scene, dtype: DType, sizes: [i64; 5]) -> tenon_deform_conv2d_backward_args {
    let (forward, shapes) = conv(s, dtype, sizes);
    let [grad_input, grad_weight, grad_offset, grad_mask] = [0, 1, 2, 3].map(|which| s.output(dtype, &shapes[which]));
    tenon_deform_conv2d_backward_args {
        forward: s.sized(forward),
        grad_output: s.input(dtype, &shapes[4]),
        grad_input,
        grad_weight,
        grad_offset,
        grad_mask,
        grad_bias: s.output(dtype, &shapes[4][1..2]),
        ..Growable::new()
    }
}

fn sample(s: &Scene) -> (tenon_deform_sample_args, tenon_deform_sample_backward_args) {
    let (dtype, [n, c, h, w, p, k]) = (s.float_type(), [2, 5, 4, 6, 7, 3].map(|size| s.size(size)));
    let forward = tenon_deform_sample_args {
        input: s.input(dtype, &[n, c, h, w]),
        points: s.tensor(dtype, &[n, p, 2], &|at| 6.0 * noise(at)),
        output: s.output(dtype, &[n, p, c, k, k]),
        ..Growable::new()
    };
    (
        forward,
        tenon_deform_sample_backward_args {
            forward: s.sized(forward),
            grad_output: forward.output,
            grad_input: s.output(dtype, &[n, c, h, w]),
            grad_points: s.output(dtype, &[n, p, 2]),
            ..Growable::new()
        },
    )
}

const SMALL: [i64; 5] = [2, 8, 8, 5, 6];
/// In float64, large enough for cuBLAS.
const FOR_CUBLAS: [i64; 5] = [1, 128, 256, 32, 32];

pub fn entries() -> Vec<Entry> {
    entries! {
        tenon_deform_conv2d_forward, tenon_deform_conv2d_forward_workspace: |s| conv(s, DType::F64, FOR_CUBLAS).0;
        tenon_deform_conv2d_backward, tenon_deform_conv2d_backward_workspace: |s| conv_backward(s, DType::F64, FOR_CUBLAS);
        tenon_deform_conv2d_forward, tenon_deform_conv2d_forward_workspace: |s| conv(s, s.float_type(), SMALL).0;
        tenon_deform_conv2d_backward, tenon_deform_conv2d_backward_workspace: |s| conv_backward(s, s.float_type(), SMALL);
        tenon_deform_sample_forward, tenon_deform_sample_forward_workspace: |s| sample(s).0;
        tenon_deform_sample_backward, tenon_deform_sample_backward_workspace: |s| sample(s).1;
    }.into()
}
