//! Row-major float64 arrays, random values, and the tolerances.

use half::{bf16, f16};
use tenon_core::DType;
use tenon_core::abi::TENON_FLAG_ALLOW_TF32;

pub use fastrand::Rng;

/// The seeds of a random test: `count` fixed ones, up to `TENON_TEST_MOST_SEEDS`, or only `TENON_TEST_SEED` to replay a failure.
pub fn seeds(count: u64) -> std::ops::Range<u64> {
    let setting = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().expect("a number"));
    let most = setting("TENON_TEST_MOST_SEEDS").unwrap_or(count);
    setting("TENON_TEST_SEED").map_or(0..count.min(most), |seed| seed..seed + 1)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    F32,
    Tf32,
    F16,
    BF16,
    F64,
}

impl Precision {
    pub const ALL: [Self; 5] = [Self::F32, Self::Tf32, Self::F16, Self::BF16, Self::F64];

    pub fn dtype(self) -> DType {
        [DType::F32, DType::F32, DType::F16, DType::BF16, DType::F64][self as usize]
    }

    pub fn flags(self) -> u32 {
        if self == Self::Tf32 { TENON_FLAG_ALLOW_TF32 } else { 0 }
    }

    /// The promised relative error in norm.
    pub fn tolerance(self) -> f64 {
        [1e-5, 1e-3, 1e-3, 8e-3, 1e-13][self as usize]
    }
}

/// What programs mask float32 features with.
pub const MASKING: [(Precision, f64); 4] = [
    (Precision::F32, f64::NEG_INFINITY),
    (Precision::F32, f32::MIN as f64),
    (Precision::Tf32, f64::NEG_INFINITY),
    (Precision::Tf32, f32::MIN as f64),
];

#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
}

impl Array {
    pub fn from_fn(shape: &[usize], value: impl FnMut(usize) -> f64) -> Self {
        Self { shape: shape.into(), values: (0..shape.iter().product()).map(value).collect() }
    }

    pub fn full(shape: &[usize], value: f64) -> Self {
        Self::from_fn(shape, |_| value)
    }

    /// Normal values that `dtype` holds exactly.
    pub fn normal(rng: &mut Rng, shape: &[usize], deviation: f64, dtype: DType) -> Self {
        let normal = |_| deviation * (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos();
        Self::from_fn(shape, normal).rounded(dtype)
    }

    pub fn map(mut self, function: impl Fn(f64) -> f64) -> Self {
        self.values.iter_mut().for_each(|value| *value = function(*value));
        self
    }

    pub fn rounded(self, dtype: DType) -> Self {
        self.map(|value| match dtype {
            DType::F16 => f16::from_f64(value).to_f64(),
            DType::BF16 => bf16::from_f64(value).to_f64(),
            DType::F32 => f64::from(value as f32),
            _ => value,
        })
    }

    fn flat(&self, index: &[usize]) -> usize {
        assert_eq!(index.len(), self.shape.len());
        index.iter().zip(&self.shape).fold(0, |flat, (&i, &size)| {
            assert!(i < size);
            flat * size + i
        })
    }

    /// Bounds the error in norm, and each element's so that one bad pixel fails. NaNs must be in the same places.
    #[track_caller]
    pub fn assert_close(&self, expected: &Self, tolerance: f64, what: &str) {
        assert_eq!(self.shape, expected.shape, "{what}");
        let finite = || self.values.iter().zip(&expected.values).filter(|(_, expected)| expected.is_finite());
        let norm = finite().map(|(_, e)| e * e).sum::<f64>().sqrt();
        let typical = norm / (finite().filter(|(_, e)| **e != 0.0).count().max(1) as f64).sqrt();
        for (index, (&got, &wanted)) in self.values.iter().zip(&expected.values).enumerate() {
            let close = wanted.is_finite() && (got - wanted).abs() <= 5.0 * tolerance * (wanted.abs() + typical);
            let same = got == wanted || (got.is_nan() && wanted.is_nan());
            assert!(close || same, "{what}: element {index} of {:?} is {got}, expected {wanted}", self.shape);
        }
        let error = finite().map(|(a, e)| (a - e) * (a - e)).sum::<f64>().sqrt();
        assert!(error <= tolerance * norm, "{what}: relative error {:e} is over {tolerance:e}", error / norm);
    }
}

impl<const N: usize> std::ops::Index<[usize; N]> for Array {
    type Output = f64;

    fn index(&self, index: [usize; N]) -> &f64 {
        &self.values[self.flat(&index)]
    }
}

impl<const N: usize> std::ops::IndexMut<[usize; N]> for Array {
    fn index_mut(&mut self, index: [usize; N]) -> &mut f64 {
        let flat = self.flat(&index);
        &mut self.values[flat]
    }
}
