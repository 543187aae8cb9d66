//! The distance of one pair of packed rows, for the routes that have no block of them.

use pulp::Simd;
use tenon_core::cpu::Real;

use crate::check::Metric;
use crate::pack::cpu::{largest, length};

/// A smaller sum of squares may have lost terms to underflow.
#[inline(always)]
pub fn least_safe_sum<R: Real>() -> R {
    R::from_f64(if size_of::<R>() == 4 { 1e-25 } else { 1e-280 })
}

#[inline(always)]
pub fn is_doubtful<R: Real>(sum: R) -> bool {
    !(least_safe_sum::<R>() < sum && sum.to_f64().is_finite())
}

/// Scaling by the largest difference keeps every power in range.
#[cold]
pub fn carefully(metric: Metric, differences: impl Iterator<Item = f64> + Clone) -> f64 {
    let largest = || largest(differences.clone());
    match metric {
        Metric::NonZero => {
            differences.map(|t| if t.is_nan() { t } else { f64::from(t != 0.0) }).fold(0.0, |a, b| a + b)
        }
        Metric::Euclidean => length(differences),
        Metric::Squared => length(differences).powi(2),
        Metric::Power(p) => match largest() {
            largest if largest == 0.0 || !largest.is_finite() => largest,
            _ if p < 1.0 => differences.map(|t| t.abs().powf(p)).sum::<f64>().powf(p.recip()),
            largest => largest * differences.map(|t| (t.abs() / largest).powf(p)).sum::<f64>().powf(p.recip()),
        },
        _ => largest(),
    }
}

/// The Euclidean or squared distance of two rows whose squared differences add up to `sum`.
#[inline(always)]
pub fn from_squares<R: Real>(metric: Metric, sum: R, a: &[R], b: &[R]) -> R {
    if !is_doubtful(sum) {
        if metric == Metric::Euclidean { sum.sqrt() } else { sum }
    } else if sum == R::ZERO && a == b {
        sum
    } else {
        R::from_f64(carefully(metric, a.iter().zip(b).map(|(x, y)| x.to_f64() - y.to_f64())))
    }
}

/// `TERM` is 1 for |t|, 2 for t² and 3 for the product. Each lane adds up `run` terms in `R`, and runs add in float64.
#[inline(always)]
pub fn sum<S: Simd, R: Real, const TERM: u8>(simd: S, a: &[R], b: &[R], run: usize) -> R {
    let (lanes, mut rest) = (R::lanes::<S>(), R::ZERO);
    let (whole, b) = (a.len() / lanes * lanes, &b[..a.len()]);
    for (&x, &y) in a[whole..].iter().zip(&b[whole..]) {
        rest = match TERM {
            1 => rest + (x - y).abs(),
            2 => (x - y).mul_add_one::<S>(x - y, rest),
            _ => x.mul_add_one::<S>(y, rest),
        };
    }
    if whole == 0 {
        return rest;
    }
    let mut total = rest.to_f64();
    for (a, b) in a[..whole].chunks(run * lanes).zip(b.chunks(run * lanes)) {
        let mut sums = R::splat(simd, R::ZERO);
        for (a, b) in a.chunks_exact(lanes).zip(b.chunks_exact(lanes)) {
            let (x, y) = (R::load::<S>(a), R::load::<S>(b));
            let t = R::sub_vectors(simd, x, y);
            sums = match TERM {
                1 => R::add_vectors(simd, sums, R::abs_vector(simd, t)),
                2 => R::mul_add(simd, t, t, sums),
                _ => R::mul_add(simd, x, y, sums),
            };
        }
        total += R::total(simd, sums).to_f64();
    }
    R::from_f64(total)
}

/// As accurate as a block's. Runs are short enough that the sums of uint8 rows stay whole numbers under 2^24.
#[inline(always)]
pub fn between<S: Simd, R: Real>(simd: S, metric: Metric, a: &[R], b: &[R]) -> R {
    let run = 256 / R::lanes::<S>();
    match metric {
        Metric::Hamming if a.is_empty() => R::ZERO,
        Metric::Hamming => {
            let [a, b] = [a, b].map(bytemuck::cast_slice::<_, u64>);
            R::from_f32(a.iter().zip(b).map(|(x, y)| (x ^ y).count_ones()).sum::<u32>() as f32)
        }
        Metric::Euclidean | Metric::Squared => from_squares(metric, sum::<S, R, 2>(simd, a, b, run), a, b),
        Metric::Manhattan => sum::<S, R, 1>(simd, a, b, run),
        Metric::Cosine => R::from_f64((1.0 - sum::<S, R, 3>(simd, a, b, 4).to_f64()).clamp(0.0, 2.0)),
        _ => R::from_f64(carefully(metric, a.iter().zip(b).map(|(x, y)| x.to_f64() - y.to_f64()))),
    }
}
