//! Dense layers, read out at the active sites. They walk whole grids, and know nothing of maps.

use std::collections::{HashMap, HashSet};

use super::{Case, Kind, Site, Values, indices};
use crate::Array;

/// Every (input cell, tap, output cell) of the dense layer, by input or output cell and then by tap.
fn connections(case: &Case) -> Vec<(Site, usize, Site)> {
    let transposed = matches!(case.kind, Kind::Transposed | Kind::Inverse);
    let (coarse, fine) =
        if transposed { (case.input_shape(), case.output_shape()) } else { (case.output_shape(), case.input_shape()) };
    let (taps, mut all) = (indices(case.kernel), Vec::new());
    for cell in indices(&[&[case.batch], &coarse[..]].concat()) {
        for (tap, k) in taps.iter().enumerate() {
            let along = |a: usize| match case.kind {
                Kind::Submanifold => cell[1 + a] + (k[a] - case.kernel[a] / 2) * case.dilation[a],
                _ => cell[1 + a] * case.stride[a] - case.padding[a] + k[a] * case.dilation[a],
            };
            if (0..k.len()).all(|a| (0..fine[a]).contains(&along(a))) {
                let other = [cell[0]].into_iter().chain((0..k.len()).map(along)).collect();
                all.push(if transposed { (cell.clone(), tap, other) } else { (other, tap, cell.clone()) });
            }
        }
    }
    all
}

fn rows_of(sites: &[Site]) -> HashMap<&Site, usize> {
    sites.iter().zip(0..).collect()
}

/// The cells whose window holds an input, in the documented order: by input row and then by tap.
pub fn output_sites(case: &Case, inputs: &[Site]) -> Vec<Site> {
    let (rows, mut seen) = (rows_of(inputs), HashSet::new());
    let mut reached: Vec<_> = connections(case)
        .into_iter()
        .filter_map(|(input, tap, output)| Some((*rows.get(&input)?, tap, output)))
        .collect();
    reached.sort();
    reached.into_iter().map(|(_, _, output)| output).filter(|output| seen.insert(output.clone())).collect()
}

/// (input row, tap, output row) wherever both cells are active; the dense layer's other inputs are zero.
pub fn active_connections(case: &Case, values: &Values) -> Vec<[usize; 3]> {
    let (inputs, outputs) = (rows_of(&values.inputs), rows_of(&values.outputs));
    connections(case)
        .iter()
        .filter_map(|(input, tap, output)| Some([*inputs.get(input)?, *tap, *outputs.get(output)?]))
        .collect()
}

pub fn convolve(case: &Case, values: &Values) -> Array {
    let (taps, group_inputs, group_outputs) =
        (indices(case.kernel).len(), case.channels / case.groups, case.output_channels / case.groups);
    let mut sums = Array::full(&[values.outputs.len(), case.output_channels], 0.0);
    for [input, tap, output] in active_connections(case, values) {
        for o in 0..case.output_channels {
            let weights = &values.weight.values[(o * taps + tap) * group_inputs..][..group_inputs];
            let features = &values.features.values[input * case.channels + o / group_outputs * group_inputs..];
            sums[[output, o]] += weights.iter().zip(features).map(|(w, x)| w * x).sum::<f64>();
        }
    }
    values.epilogue.apply(&sums)
}

/// `reduce` of each output's active inputs, or 0 where there are none.
pub fn pool(case: &Case, values: &Values, reduce: fn(&[f64]) -> f64) -> Array {
    let mut gathered = vec![Vec::new(); values.outputs.len() * case.channels];
    for [input, _, output] in active_connections(case, values) {
        (0..case.channels).for_each(|c| gathered[output * case.channels + c].push(values.features[[input, c]]));
    }
    Array::from_fn(&[values.outputs.len(), case.channels], |i| {
        if gathered[i].is_empty() { 0.0 } else { reduce(&gathered[i]) }
    })
}

/// Of the features, the weight and the bias.
pub fn gradients(case: &Case, values: &Values, incoming: &Array) -> [Array; 3] {
    let (taps, group_inputs, group_outputs) =
        (indices(case.kernel).len(), case.channels / case.groups, case.output_channels / case.groups);
    let [mut features, mut weight] = [&values.features, &values.weight].map(|array| Array::full(&array.shape, 0.0));
    for [input, tap, output] in active_connections(case, values) {
        for (o, c) in (0..case.output_channels * group_inputs).map(|i| (i / group_inputs, i % group_inputs)) {
            let (channel, at) = (o / group_outputs * group_inputs + c, (o * taps + tap) * group_inputs + c);
            features[[input, channel]] += incoming[[output, o]] * values.weight.values[at];
            weight.values[at] += incoming[[output, o]] * values.features[[input, channel]];
        }
    }
    let bias = Array::from_fn(&[case.output_channels], |o| (0..incoming.shape[0]).map(|row| incoming[[row, o]]).sum());
    [features, weight, bias]
}
