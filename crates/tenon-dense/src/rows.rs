//! What is done to each value or each row. These are plain loops, which the compiler vectorises.

use tenon_core::Activation;
use tenon_core::cpu::Isa;
use tenon_core::cpu::exp::exp;

/// Folds in as many separate chains as the widest vector has lanes.
#[inline(always)]
fn reduce(values: &[f32], start: f32, term: impl Fn(f32) -> f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let (mut chains, (whole, rest)) = ([start; 16], values.as_chunks::<16>());
    for chunk in whole {
        for lane in 0..16 {
            chains[lane] = join(chains[lane], term(chunk[lane]));
        }
    }
    // The compiler gives up on the loop above if it sees what becomes of the chains.
    let mut chains = std::hint::black_box(chains);
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            chains[lane] = join(chains[lane], chains[lane + half]);
        }
    }
    rest.iter().fold(chains[0], |total, &value| join(total, term(value)))
}

#[inline(always)]
fn total(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    reduce(values, 0.0, term, |a, b| a + b)
}

/// Passes over NaN.
#[inline(always)]
pub fn largest(values: &[f32]) -> f32 {
    reduce(values, f32::NEG_INFINITY, |value| value, |a, b| if b > a { b } else { a })
}

/// The term of a softmax for a value that is `distance` past the largest.
#[inline(always)]
pub fn weight(distance: f32) -> f32 {
    // Smaller terms cannot change a sum, and products with them would be subnormal, which is slow.
    if distance < -50.0 { 0.0 } else { exp(distance) }
}

/// Replaces each value by its [`weight`] beside the largest of them and `floor`. Returns that largest, and the new sum.
#[inline(always)]
pub fn exponentiate(values: &mut [f32], floor: f32) -> (f32, f32) {
    let top = largest(values).max(floor);
    for value in &mut *values {
        *value = weight(*value - top);
    }
    (top, total(values, |value| value))
}

/// The factor that gives a vector the length 1, or leaves one of no length alone.
#[inline(always)]
pub fn unit_factor(values: &[f32]) -> f32 {
    1.0 / total(values, |value| value * value).sqrt().max(1e-12)
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// By formula 7.1.26 of Abramowitz and Stegun, whose error function is within 1.5e-7.
#[inline(always)]
fn gelu(x: f32) -> f32 {
    // Further out the tail is lost in the rounding.
    let z = (x.abs() * std::f32::consts::FRAC_1_SQRT_2).min(6.0);
    let t = 1.0 / (1.0 + 0.327_591_1 * z);
    let series = [-1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6].iter().fold(1.061_405_4, |sum, c| sum * t + c);
    let tail = 0.5 * t * series * exp(-z * z);
    x * if x < 0.0 { tail } else { 1.0 - tail }
}

pub fn activate(isa: Isa, activation: Activation, values: &mut [f32]) {
    isa.vectorize(
        #[inline(always)]
        || tenon_core::cpu::activate(activation, values),
    )
}

/// Layer norm with PyTorch's epsilon, and then GELU, on rows as long as `scale`.
pub fn layer_norm_gelu(isa: Isa, values: &mut [f32], scale: &[f32], shift: &[f32]) {
    isa.vectorize(
        #[inline(always)]
        || {
            for row in values.chunks_exact_mut(scale.len()) {
                let mean = total(row, |value| value) / row.len() as f32;
                let variance = total(row, |value| (value - mean) * (value - mean)) / row.len() as f32;
                let factor = 1.0 / (variance + 1e-5).sqrt();
                for (value, (scale, shift)) in row.iter_mut().zip(scale.iter().zip(shift)) {
                    *value = gelu((*value - mean) * factor * scale + shift);
                }
            }
        },
    )
}

/// Rotary encoding: turns each pair of values by its (cosine, sine) in `turns`, which starts again with each head.
#[inline(always)]
pub fn rotate(values: &mut [f32], turns: &[f32]) {
    for head in values.chunks_exact_mut(turns.len()) {
        for ([x, y], [cosine, sine]) in head.as_chunks_mut().0.iter_mut().zip(turns.as_chunks().0) {
            (*x, *y) = (*x * cosine - *y * sine, *x * sine + *y * cosine);
        }
    }
}
