//! The input's gradient from points in the deterministic mode; see `kernels/deform/points_ordered.cu`.

use std::ptr::null_mut;

use tenon_core::{Layout, Region, Result, Tensor, Workspace};
use tenon_cuda::params::Strided;
use tenon_cuda::sort::SortPlan;
use tenon_cuda::{Gpu, Launch};

use super::kernels;
use crate::check::Sample;
use crate::params::{PointBins, PointParams};

/// The images of a piece have about this many points, which bounds the workspace.
pub(super) const PIECE_POINTS: usize = 1 << 22;

/// What two passes of the sort tell apart, besides the points that are in no bin.
const FEW_BINS: usize = u16::MAX as usize;

#[derive(Clone, Copy, Debug)]
pub struct OrderedPoints {
    images: usize,
    bins: PointBins,
    sort: SortPlan,
    starts: Region,
}

/// The shifts and the counts of the smallest bins of which an image has at `most` so many, and a patch spans a few.
fn smallest_bins(size: [usize; 2], patch: [usize; 2], most: usize) -> ([u32; 2], [usize; 2]) {
    let mut shifts = patch.map(|extent| extent.ilog2().saturating_sub(1));
    loop {
        let counts = [0, 1].map(|axis| ((size[axis] + patch[axis] - 1) >> shifts[axis]) + 1);
        if counts[0].saturating_mul(counts[1]) <= most {
            return (shifts, counts);
        }
        let widens = counts[0] == 1 || (counts[1] > 1 && shifts[1] <= shifts[0]);
        shifts[usize::from(widens)] += 1;
    }
}

impl OrderedPoints {
    /// For a sample with at least one pixel and one output.
    pub fn new(sample: &Sample, piece_points: usize, layout: &mut Layout) -> Result<Self> {
        let ([batch, _, height, width], count) = (sample.input.sizes("")?, sample.points.shape()[1]);
        let images = batch.div_ceil(batch.div_ceil((piece_points / count).max(1)));
        let (shifts, counts) = smallest_bins([height, width], sample.patch, count.max(FEW_BINS / images));
        let (points, total) = (images * count, images * counts[0] * counts[1]);
        let bins = PointBins {
            points: points as u32,
            shifts,
            counts: counts.map(|count| count as u32),
            total: total as u32,
            ..PointBins::default()
        };
        let sort = SortPlan::up_to(layout, points, total as u64)?;
        Ok(Self { images, bins, sort, starts: layout.reserve(&[total + 1, size_of::<u32>()])? })
    }

    pub fn run(&self, sample: &Sample, grad_input: &Tensor, gpu: &Gpu, workspace: &Workspace) -> Result<()> {
        let batch = sample.input.shape()[0];
        for first in (0..batch).step_by(self.images) {
            let rest = Sample { points: sample.points.skip(first), output: sample.output.skip(first), ..*sample };
            let mut p = PointParams {
                batch: self.images.min(batch - first) as i64,
                grad_input: Strided::new(&grad_input.skip(first)),
                bins: PointBins {
                    keys: self.sort.keys(workspace),
                    starts: workspace.pointer(self.starts),
                    ..self.bins
                },
                ..rest.params()?
            };
            sample.launch(gpu, "bin", self.bins.points as usize, &p)?;
            let (keys, order) = self.sort.run(gpu, workspace, null_mut())?;
            (p.bins.keys, p.bins.order) = (keys.cast_mut(), order);
            gpu.launch(&kernels::POINTS_FIND_STARTS, Launch::striding(self.bins.total as usize + 1), &p)?;
            sample.launch(gpu, "gather", p.pixel_runs(), &p)?;
        }
        Ok(())
    }
}
