//! The GPU back end: what its calls share, and the matrix of distances.

mod backward;
mod nearest;
mod params;

use tenon_core::{DType, Exec, Layout, Region, Result, Workspace};
use tenon_cuda::operation::OnGpu;
use tenon_cuda::params::{AnyFloats, pointer};
use tenon_cuda::{Gpu, Launch, Limits};

use crate::check::{Axes, Cdist, Metric, Pairs, Rows};
use kernels::{MATRIX, PACK};
use params::*;

pub(crate) mod kernels {
    use tenon_cuda::{Image, Module};
    include!(concat!(env!("OUT_DIR"), "/kernels.rs"));
}

const TILE: usize = PAIR_TILE as usize;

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

/// Both sides' packed values, flags and lengths.
#[derive(Clone, Copy, Debug)]
pub struct PackPlan {
    regions: [[Region; 3]; 2],
    width: usize,
    row_major: bool,
}

impl PackPlan {
    fn new(pairs: &Pairs, row_major: bool, layout: &mut Layout) -> Result<Self> {
        let width = match pairs.metric {
            Metric::Hamming => pairs.width().div_ceil(4),
            _ => pairs.width().next_multiple_of(if row_major { 4 } else { 1 }),
        };
        let mut reserve = |side: &Rows| -> Result<_> {
            let (batch, rows) = (side.batch(), side.rows().next_multiple_of(TILE));
            let (values, flags) = (
                layout.reserve(&[batch, rows, width, pairs.real().size()])?,
                layout.reserve(&[batch, rows / PACK_ROWS as usize])?,
            );
            Ok([
                values,
                flags,
                layout.reserve(&[(pairs.metric == Metric::Cosine).into(), batch, rows, size_of::<f64>()])?,
            ])
        };
        Ok(Self { regions: [reserve(&pairs.sides[0])?, reserve(&pairs.sides[1])?], width, row_major })
    }

    fn run(&self, gpu: &Gpu, pairs: &Pairs, workspace: &Workspace) -> Result<[Side; 2]> {
        let sides = [0, 1].map(|side| {
            let (source, [packed, extreme, lengths]) =
                (&pairs.sides[side], self.regions[side].map(|region| workspace.address(region)));
            let (rows, padded_rows, count) =
                (source.rows() as u32, source.rows().next_multiple_of(TILE) as u32, pointer(&source.count));
            Side {
                packed: packed as _,
                extreme: extreme as _,
                lengths: lengths as _,
                count,
                rows,
                padded_rows,
                width: self.width as u32,
                ..Side::default()
            }
        });
        let (sources, source_width) = (pairs.sides.each_ref().map(Matrices::from), pairs.width() as u32);
        let params =
            PackParams { sources, sides, source_width, row_major: self.row_major, metric: pairs.metric_code() };
        let blocks = self.regions.iter().map(|[_, flags, _]| flags.bytes).sum();
        gpu.launch(&PACK, &format!("distance_pack_{}", pairs.real().tag()), tile_launch(blocks), &params)
            .map(|()| sides)
    }
}

impl OnGpu for Cdist {
    type Plan = PackPlan;

    fn plan(&self, _: &Exec, _: &Limits, layout: &mut Layout) -> Result<PackPlan> {
        PackPlan::new(&self.pairs, false, layout)
    }

    fn run(&self, gpu: &Gpu, _: &Exec, plan: &PackPlan, workspace: &Workspace) -> Result<()> {
        let (pairs, output) = (&self.pairs, with_strides(&self.output, self.output.strides()));
        let params = PairParams {
            output,
            ..pairs.pair_params(plan.run(gpu, pairs, workspace)?, &pairs.axes(Some(&self.output.tensor)))
        };
        let tiles = pairs.batch() * pairs.sides.iter().map(|side| side.rows().div_ceil(TILE)).product::<usize>();
        gpu.launch(&MATRIX, &format!("distance_matrix_{}", pairs.term()), tile_launch(tiles), &params)
    }
}
