//! Copies of both sides, in the layouts that a call's kernels read.

use tenon_core::{Layout, Region, Result, Workspace};
use tenon_cuda::Gpu;
use tenon_cuda::params::pointer;
use tenon_cuda::tiles::Math;

use crate::check::{Metric, Pairs, Rows};
use crate::cuda::kernels;
use crate::cuda::tile_launch;
use crate::params::*;
use crate::plan::{STAGE_WORDS, TILE};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Direct,
    /// Also for a product, with the second side as its weights, or each side in turn.
    Expanded {
        math: Math,
        both_ways: bool,
    },
    Gradient,
}

#[derive(Clone, Copy, Debug)]
struct Regions {
    packed: Region,
    extreme: Region,
    lengths: Region,
    straight: Region,
    weights: Region,
    squares: Region,
}

#[derive(Clone, Copy, Debug)]
pub struct PackPlan {
    regions: [Regions; 2],
    pub width: usize,
    purpose: Purpose,
}

impl From<&Rows> for Side {
    /// With nothing packed.
    fn from(source: &Rows) -> Self {
        Self {
            count: pointer(&source.count),
            count_stride: source.count_stride() as i64,
            rows: source.rows() as u32,
            padded_rows: source.rows().next_multiple_of(TILE) as u32,
            width: source.columns() as u32,
            ..Self::default()
        }
    }
}

impl PackPlan {
    pub fn new(pairs: &Pairs, purpose: Purpose, layout: &mut Layout) -> Result<Self> {
        let width = match pairs.metric {
            Metric::Hamming => pairs.width().div_ceil(4),
            _ => pairs.width().next_multiple_of(if purpose == Purpose::Gradient { 4 } else { 1 }),
        };
        let mut reserve = |side: usize| -> Result<_> {
            let (batch, rows) = (pairs.sides[side].batch(), pairs.sides[side].rows().next_multiple_of(TILE));
            let (pitch, passes) = match purpose {
                Purpose::Expanded { math, both_ways } => {
                    (width.next_multiple_of(STAGE_WORDS), math.passes() * usize::from(both_ways || side == 1))
                }
                _ => (0, 0),
            };
            Ok(Regions {
                packed: layout.reserve(&[batch, rows, width, pairs.real().size()])?,
                extreme: layout.reserve(&[batch, rows / PACK_ROWS as usize])?,
                lengths: layout.reserve(&[(pairs.metric == Metric::Cosine).into(), batch, rows, size_of::<f64>()])?,
                straight: layout.reserve(&[batch, rows, pitch, size_of::<f32>()])?,
                weights: layout.reserve(&[passes, batch, rows, pitch, size_of::<f32>()])?,
                squares: layout.reserve(&[(purpose != Purpose::Direct).into(), batch, rows, size_of::<f32>()])?,
            })
        };
        Ok(Self { regions: [reserve(0)?, reserve(1)?], width, purpose })
    }

    pub fn run(&self, gpu: &Gpu, pairs: &Pairs, workspace: &Workspace) -> Result<[Side; 2]> {
        let sides = [0, 1].map(|side| {
            let regions = &self.regions[side];
            Side {
                packed: workspace.pointer(regions.packed),
                extreme: workspace.pointer(regions.extreme),
                lengths: workspace.pointer(regions.lengths),
                straight: workspace.pointer(regions.straight),
                weights: workspace.pointer(regions.weights),
                squares: workspace.pointer(regions.squares),
                width: self.width as u32,
                pitch: self.width.next_multiple_of(STAGE_WORDS) as u32,
                ..Side::from(&pairs.sides[side])
            }
        });
        let params = PackParams {
            sources: pairs.sides.each_ref().map(Matrices::from),
            sides,
            source_width: pairs.width() as u32,
            row_major: self.purpose == Purpose::Gradient,
            split_weights: matches!(self.purpose, Purpose::Expanded { math: Math::F32, .. }),
            metric: pairs.metric_code(),
        };
        let blocks = self.regions.iter().map(|regions| regions.extreme.bytes).sum();
        gpu.launch(&kernels::PACK.of(pairs.real().tag()), tile_launch(blocks), &params).map(|()| sides)
    }
}
