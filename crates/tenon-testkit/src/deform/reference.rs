//! The formula, written to be checked by eye.

use super::{Case, Values};
use crate::Array;

/// Bilinear interpolation of one channel of one image, surrounded by zeros.
fn sample(input: &Array, image: usize, channel: usize, y: f64, x: f64) -> f64 {
    if y.is_nan() || x.is_nan() {
        return f64::NAN;
    }
    let mut sum = 0.0;
    for row in [y.floor(), y.floor() + 1.0] {
        for column in [x.floor(), x.floor() + 1.0] {
            if row >= 0.0 && row < input.shape[2] as f64 && column >= 0.0 && column < input.shape[3] as f64 {
                sum += (1.0 - (y - row).abs())
                    * (1.0 - (x - column).abs())
                    * input[[image, channel, row as usize, column as usize]];
            }
        }
    }
    sum
}

pub fn reference(case: &Case, values: &Values) -> Array {
    let ([batch, outputs, height, width], [kh, kw]) = (case.output_shape(), case.kernel);
    let (group_inputs, group_outputs) = (case.channels / case.groups, outputs / case.groups);
    let mut sums = Array::full(&case.output_shape(), 0.0);
    for (n, oy, ox) in (0..batch * height * width).map(|i| (i / width / height, i / width % height, i % width)) {
        for (c, i, j) in (0..case.channels * kh * kw).map(|k| (k / kw / kh, k / kw % kh, k % kw)) {
            let shift = c / (case.channels / case.offset_groups) * kh * kw + i * kw + j;
            let y = (oy * case.stride[0] + i * case.dilation[0]) as f64 - case.pad_begin[0] as f64
                + values.offset[[n, 2 * shift, oy, ox]];
            let x = (ox * case.stride[1] + j * case.dilation[1]) as f64 - case.pad_begin[1] as f64
                + values.offset[[n, 2 * shift + 1, oy, ox]];
            let sampled =
                sample(&values.input, n, c, y, x) * values.mask.as_ref().map_or(1.0, |mask| mask[[n, shift, oy, ox]]);
            for o in (0..group_outputs).map(|o| c / group_inputs * group_outputs + o) {
                sums[[n, o, oy, ox]] += values.weight[[o, c % group_inputs, i, j]] * sampled;
            }
        }
    }
    values.epilogue.apply(&sums)
}
