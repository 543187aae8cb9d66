//! Distances and their slopes by the formulas, and rows that make them hard.

use tenon_core::DType;

use crate::{Array, Rng};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Metric {
    Norm(f64),
    Squared,
    Cosine,
    Hamming,
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(x, y)| x * y).sum()
}

impl Metric {
    pub const FLOAT: [Self; 10] = {
        use Metric::*;
        [
            Norm(2.0),
            Norm(1.0),
            Norm(f64::INFINITY),
            Squared,
            Cosine,
            Norm(0.0),
            Norm(0.1),
            Norm(1.5),
            Norm(3.0),
            Norm(100.0),
        ]
    };

    /// The C ABI's metric and p.
    pub fn to_abi(self) -> (i32, f64) {
        match self {
            Self::Norm(p) => (1, p),
            Self::Squared => (2, 0.0),
            Self::Cosine => (3, 0.0),
            Self::Hamming => (4, 0.0),
        }
    }

    pub fn between(self, a: &[f64], b: &[f64]) -> f64 {
        let sizes = || a.iter().zip(b).map(|(x, y)| (x - y).abs());
        let largest = sizes().fold(0.0, f64::max);
        match self {
            _ if sizes().any(f64::is_nan) => f64::NAN,
            Self::Norm(0.0) => sizes().filter(|&t| t != 0.0).count() as f64,
            Self::Norm(p) if p.is_infinite() || largest == 0.0 || largest.is_infinite() => largest,
            Self::Norm(p) => largest * sizes().map(|t| (t / largest).powf(p)).sum::<f64>().powf(1.0 / p),
            Self::Squared => sizes().map(|t| t * t).sum(),
            Self::Cosine if dot(a, a) * dot(b, b) == 0.0 => 1.0,
            Self::Cosine => 1.0 - dot(a, b) / dot(a, a).sqrt() / dot(b, b).sqrt(),
            Self::Hamming => a.iter().zip(b).map(|(&x, &y)| f64::from((x as u8 ^ y as u8).count_ones())).sum(),
        }
    }

    /// The derivative of the distance by each element of `a`.
    pub fn slopes(self, a: &[f64], b: &[f64]) -> Vec<f64> {
        let (d, lengths) = (self.between(a, b), (self == Self::Cosine).then(|| [dot(a, a).sqrt(), dot(b, b).sqrt()]));
        let slope = |(x, y): (&f64, &f64)| match (self, x - y, lengths) {
            (_, _, Some([own, other])) if own * other != 0.0 => ((1.0 - d) * x / own - y / other) / own,
            (Self::Squared, t, _) => 2.0 * t,
            (Self::Norm(f64::INFINITY), t, _) if t != 0.0 && t.abs() == d => t.signum(),
            (Self::Norm(p), t, _) if t != 0.0 && p != 0.0 && p.is_finite() => t.signum() * (t.abs() / d).powf(p - 1.0),
            _ => 0.0,
        };
        a.iter().zip(b).map(slope).collect()
    }
}

/// Rows in two clusters `spread` apart, some of them copies or near copies of `others`, and one of them zero.
pub fn hard_rows(rng: &mut Rng, shape: &[usize], dtype: DType, spread: f64, others: &[f64]) -> Array {
    if dtype == DType::U8 {
        return Array::from_fn(shape, |_| rng.u8(..).into());
    }
    let (mut rows, width) = (Array::normal(rng, shape, 1.0, DType::F64), shape[shape.len() - 1].max(1));
    for (index, row) in rows.values.chunks_mut(width).enumerate() {
        let (centre, kind) = (if rng.bool() { spread } else { -spread }, rng.u8(0..8));
        let copied = others.chunks(width).nth(rng.usize(0..=others.len() / width)).filter(|_| kind < 2);
        for (column, value) in row.iter_mut().enumerate() {
            *value = if index == 5 {
                0.0
            } else {
                copied.map_or(*value + centre, |other| other[column] + f64::from(kind) * 1e-3 * *value)
            };
        }
    }
    rows.rounded(dtype)
}
