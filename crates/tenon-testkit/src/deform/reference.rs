//! The formula, written to be checked by eye.

use super::{Case, Values};
use crate::Array;

/// The row, column and weight of each pixel around a position that is inside the image.
fn corners(input: &Array, y: f64, x: f64) -> impl Iterator<Item = (usize, usize, f64)> {
    let all = [y.floor(), y.floor() + 1.0].into_iter().flat_map(move |row| [(row, x.floor()), (row, x.floor() + 1.0)]);
    all.filter(|(row, column)| {
        (0.0..input.shape[2] as f64).contains(row) && (0.0..input.shape[3] as f64).contains(column)
    })
    .map(move |(row, column)| (row as usize, column as usize, (1.0 - (y - row).abs()) * (1.0 - (x - column).abs())))
}

/// Bilinear interpolation of one channel of one image, surrounded by zeros.
pub fn sample(input: &Array, image: usize, channel: usize, y: f64, x: f64) -> f64 {
    if y.is_nan() || x.is_nan() {
        return f64::NAN;
    }
    corners(input, y, x).fold(0.0, |sum, (row, column, share)| sum + share * input[[image, channel, row, column]])
}

/// The mask's channel, and the row and column at which an output pixel samples channel c through tap (i, j).
fn position(case: &Case, values: &Values, [n, oy, ox]: [usize; 3], [c, i, j]: [usize; 3]) -> (usize, f64, f64) {
    let shift = (c / (case.channels / case.offset_groups) * case.kernel[0] + i) * case.kernel[1] + j;
    let along = |a: usize, pixel: usize, k: usize| {
        (pixel * case.stride[a] + k * case.dilation[a]) as f64 - case.pad_begin[a] as f64
            + values.offset[[n, 2 * shift + a, oy, ox]]
    };
    (shift, along(0, oy, i), along(1, ox, j))
}

pub fn reference(case: &Case, values: &Values) -> Array {
    let ([batch, outputs, height, width], [kh, kw]) = (case.output_shape(), case.kernel);
    let (group_inputs, group_outputs) = (case.channels / case.groups, outputs / case.groups);
    let mut sums = Array::full(&case.output_shape(), 0.0);
    for (n, oy, ox) in (0..batch * height * width).map(|i| (i / width / height, i / width % height, i % width)) {
        for (c, i, j) in (0..case.channels * kh * kw).map(|k| (k / kw / kh, k / kw % kh, k % kw)) {
            let (shift, y, x) = position(case, values, [n, oy, ox], [c, i, j]);
            let sampled =
                sample(&values.input, n, c, y, x) * values.mask.as_ref().map_or(1.0, |mask| mask[[n, shift, oy, ox]]);
            for o in (0..group_outputs).map(|o| c / group_inputs * group_outputs + o) {
                sums[[n, o, oy, ox]] += values.weight[[o, c % group_inputs, i, j]] * sampled;
            }
        }
    }
    values.epilogue.apply(&sums)
}

/// Of the input, weight, offset, mask and bias. Without a mask, its gradient is that of a mask of ones.
pub fn gradients(case: &Case, values: &Values, incoming: &Array) -> [Array; 5] {
    let ([batch, outputs, height, width], [kh, kw]) = (case.output_shape(), case.kernel);
    let (group_inputs, group_outputs) = (case.channels / case.groups, outputs / case.groups);
    let mask_shape = vec![batch, case.offset_groups * kh * kw, height, width];
    let [mut input, mut weight, mut offset, mut mask] =
        [&values.input.shape, &values.weight.shape, &values.offset.shape, &mask_shape]
            .map(|shape| Array::full(shape, 0.0));
    for (n, oy, ox) in (0..batch * height * width).map(|i| (i / width / height, i / width % height, i % width)) {
        for (c, i, j) in (0..case.channels * kh * kw).map(|k| (k / kw / kh, k / kw % kh, k % kw)) {
            let (shift, y, x) = position(case, values, [n, oy, ox], [c, i, j]);
            let (at, factor) = (
                |y, x| sample(&values.input, n, c, y, x),
                values.mask.as_ref().map_or(1.0, |mask| mask[[n, shift, oy, ox]]),
            );
            let (mut slope, sampled) = (0.0, at(y, x));
            for o in (0..group_outputs).map(|o| c / group_inputs * group_outputs + o) {
                slope += incoming[[n, o, oy, ox]] * values.weight[[o, c % group_inputs, i, j]];
                weight[[o, c % group_inputs, i, j]] += incoming[[n, o, oy, ox]] * factor * sampled;
            }
            mask[[n, shift, oy, ox]] += slope * sampled;
            offset[[n, 2 * shift, oy, ox]] += slope * factor * (at(y.floor() + 1.0, x) - at(y.floor(), x));
            offset[[n, 2 * shift + 1, oy, ox]] += slope * factor * (at(y, x.floor() + 1.0) - at(y, x.floor()));
            corners(&values.input, y, x)
                .for_each(|(row, column, share)| input[[n, c, row, column]] += slope * factor * share);
        }
    }
    let mut bias = Array::full(&[outputs], 0.0);
    incoming.values.iter().enumerate().for_each(|(i, value)| bias[[i / (height * width) % outputs]] += value);
    [input, weight, offset, mask, bias]
}
