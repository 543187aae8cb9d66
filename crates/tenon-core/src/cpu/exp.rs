//! float32 exponentials without a branch or a call, so that loops over them are vectorised.

/// e^x as `scale * (1 + rest)`, with a power of two for `scale`. Below -87 it stays at e^-87, the least normal result.
#[inline(always)]
fn split(x: f32) -> (f32, f32) {
    // Adding this leaves a number's nearest integer, plus the exponent's bias, in the last bits.
    const ROUND: f32 = (3 << 22) as f32 + 127.0;
    // ln 2 in two parts, of which the first has so few bits that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    let x = x.clamp(-87.0, 88.0);
    let rounded = x * std::f32::consts::LOG2_E + ROUND;
    let twos = rounded - ROUND;
    let r = x - twos * LN_2[0] - twos * LN_2[1];
    // In pairs, which a processor works on side by side.
    let square = r * r;
    let pair = |first: f32, second: f32| r * second.recip() + first.recip();
    let series = pair(2.0, 6.0) + square * pair(24.0, 120.0) + square * square * pair(720.0, 5040.0);
    (f32::from_bits(rounded.to_bits() << 23), r + square * series)
}

#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let (scale, rest) = split(x);
    scale * rest + scale
}

#[inline(always)]
pub fn exp_m1(x: f32) -> f32 {
    let (scale, rest) = split(x);
    scale * rest + (scale - 1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_are_within_two_last_places() {
        for x in (-87_000..88_000).map(|step| step as f32 / 1000.0).chain([1e-20, -1e-20, 3e-5]) {
            for (got, expected) in [(exp(x), f64::from(x).exp()), (exp_m1(x), f64::from(x).exp_m1())] {
                assert!((f64::from(got) - expected).abs() <= 2.4e-7 * expected.abs(), "{x}: {got}, not {expected}");
            }
        }
        assert!(exp(f32::NAN).is_nan() && exp_m1(f32::NEG_INFINITY) == -1.0);
    }
}
