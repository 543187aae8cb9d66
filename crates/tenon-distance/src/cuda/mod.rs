//! The GPU back end: what its calls share.

mod backward;
mod matrix;
mod nearest;
pub mod search;
pub mod tree;

use tenon_core::DType;
use tenon_cuda::Launch;
use tenon_cuda::params::AnyFloats;

use crate::check::{Axes, Metric, Pairs, Rows};
use crate::params::*;

pub(crate) mod kernels {
    use tenon_cuda::{Family, Image, Kernel, Module};
    include!(concat!(env!("OUT_DIR"), "/kernels.rs"));
}

/// For a kernel whose blocks stride over `tiles`.
pub fn tile_launch(tiles: usize) -> Launch {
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
    pub(crate) fn metric_code(&self) -> i32 {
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
        match (self.metric, self.width() > MAX_PLAIN_TERMS as usize) {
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

    fn pair_params(&self, sides: [Side; 2], axes: &Axes) -> PairParams {
        PairParams {
            sides,
            axes: axes.into(),
            metric: self.metric_code(),
            p: self.metric.power(),
            ..PairParams::default()
        }
    }

    /// With nothing packed.
    fn in_place(&self, pairs: PairParams) -> InPlaceParams {
        let pairs = PairParams { sides: self.sides.each_ref().map(Side::from), ..pairs };
        InPlaceParams { pairs, sources: self.sides.each_ref().map(Matrices::from), team_lanes: 1 }
    }
}
