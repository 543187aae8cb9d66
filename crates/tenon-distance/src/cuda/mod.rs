//! The GPU back end: what its calls share.

mod backward;
mod matrix;
mod nearest;
mod pack;
mod params;

use tenon_core::DType;
use tenon_cuda::params::{AnyFloats, STAGE_STEPS, STEP_CHUNKS};
use tenon_cuda::tiles::Math;
use tenon_cuda::{Launch, Limits};

use crate::check::{Axes, Metric, Pairs, Rows};
use params::*;

pub(crate) mod kernels {
    use tenon_cuda::{Image, Module};
    include!(concat!(env!("OUT_DIR"), "/kernels.rs"));
}

const TILE: usize = PAIR_TILE as usize;
const STEP_WORDS: usize = 4 * STEP_CHUNKS as usize;
const STAGE_WORDS: usize = STAGE_STEPS as usize * STEP_WORDS;

/// A float32 sum of this many terms of one sign is within 1.6e-5; a longer one is compensated.
const MAX_PLAIN_TERMS: usize = 256;

/// For a kernel whose blocks stride over `tiles`.
fn tile_launch(tiles: usize) -> Launch {
    Launch::blocks(tiles.min(1 << 30))
}

impl From<&Axes> for BatchAxes {
    fn from(axes: &Axes) -> Self {
        let mut packed = Self { count: axes.count() as i64, ..Self::default() };
        for (size, strides) in axes.0.iter().filter(|axis| axis.0 > 1) {
            (packed.sizes[packed.rank as usize], packed.strides[packed.rank as usize]) =
                (*size as i64, strides.map(|stride| stride as i64));
            packed.rank += 1;
        }
        packed
    }
}

fn with_strides(rows: &Rows, strides: [isize; 2]) -> AnyFloats {
    AnyFloats { strides: [strides[0] as i64, strides[1] as i64, 0, 0, 0, 0], ..AnyFloats::new(&rows.tensor) }
}

impl From<&Rows> for Matrices {
    fn from(rows: &Rows) -> Self {
        Self { values: with_strides(rows, rows.strides()), axes: (&rows.axes()).into() }
    }
}

impl Pairs {
    fn metric_code(&self) -> i32 {
        match self.metric {
            Metric::Manhattan => METRIC_MANHATTAN,
            Metric::Euclidean => METRIC_EUCLIDEAN,
            Metric::Squared => METRIC_SQUARED,
            Metric::Chebyshev => METRIC_CHEBYSHEV,
            Metric::Cosine => METRIC_COSINE,
            Metric::Hamming => METRIC_HAMMING,
            Metric::NonZero => METRIC_NON_ZERO,
            Metric::Power(_) => METRIC_POWER,
        }
    }

    /// The part of a tile kernel's name that says how it adds up.
    fn term(&self) -> &'static str {
        match (self.metric, self.width() > MAX_PLAIN_TERMS) {
            _ if self.real() == DType::F64 => "careful_f64",
            (Metric::NonZero | Metric::Power(_), _) => "careful_f32",
            (Metric::Manhattan, false) => "absolute",
            (Metric::Manhattan, true) => "long_absolute",
            (Metric::Euclidean | Metric::Squared, false) => "square",
            (Metric::Euclidean | Metric::Squared, true) => "long_square",
            (Metric::Chebyshev, _) => "largest",
            (Metric::Cosine, _) => "product",
            (Metric::Hamming, _) => "bits",
        }
    }

    /// Whether tensor cores pay for these rows, and the error bounds of `kernels/distance/expanded.cuh` hold.
    fn suits_tensor_cores(&self, limits: &Limits) -> bool {
        let fits = Math::F32.pipe_bytes(limits, TILE) <= limits.shared_bytes;
        let rows = self.sides.map(|side| side.rows());
        let tiles = self.batch().saturating_mul(rows[0].div_ceil(TILE) * rows[1].div_ceil(TILE));
        self.real() == DType::F32
            && limits.image_arch >= 80
            && fits
            && (32..=1024).contains(&self.width())
            && rows.iter().all(|&rows| rows >= TILE / 2)
            && (1..1 << 28).contains(&tiles)
    }

    fn is_euclidean(&self) -> bool {
        matches!(self.metric, Metric::Euclidean | Metric::Squared)
    }

    fn pair_params(&self, sides: [Side; 2], axes: &Axes) -> PairParams {
        PairParams {
            sides,
            axes: axes.into(),
            metric: self.metric_code(),
            p: self.metric.power(),
            ..PairParams::default()
        }
    }
}
