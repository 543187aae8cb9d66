//! LightGlue on a GPU. Two kernels take the caller's points in, and the rest is a graph that serves any counts up to its
//! capacity, and any depth.

mod pass;

use tenon_core::{Exec, Result, Tensor};
use tenon_cuda::Launch;
use tenon_cuda::params::AnyFloats;
use tenon_dense::cuda::Pass;

use super::points::{expect_unit_length, not_finite};
use super::{Matched, Points, Rules};
use crate::backend::overflow;
use crate::kernels;
use crate::params::{PointsParams, Progress, SideParams};
use crate::replay::{Replays, await_report, clear, deliver, reachable};
pub use pass::Network;
use pass::{Buffers, Form};

/// Capacities are powers of two, from this one on.
const MIN_CAPACITY: usize = 512;

impl Points {
    /// In the order of `SideParams::fields`.
    fn fields(&self) -> impl Iterator<Item = &Tensor> {
        [&self.descriptors, &self.keypoints].into_iter().chain(self.frames.iter().flatten())
    }

    fn check_report(&self, report: &Progress, side: usize) -> Result<()> {
        if let Some((tensor, row)) = self.fields().zip(report.bad_rows[side]).find(|&(_, row)| row != 0) {
            return Err(not_finite(tensor.name, !row as usize));
        }
        expect_unit_length(self.descriptors.name, report.squares[side].into(), report.non_zero_rows[side] as usize)
    }
}

fn take_in(pass: Pass, network: &Network, points: &[Points; 2], threshold: f32, buffers: &Buffers) -> Result<()> {
    let (sizes, mut sides, mut copies) = (network.model.sizes, [SideParams::default(); 2], Vec::new());
    for (side, points) in sides.iter_mut().zip(points) {
        (side.count, side.image_size) =
            (points.count as u32, points.image_size.unwrap_or_default().map(|it| it as f32));
        for (field, tensor) in side.fields.iter_mut().zip(points.fields()) {
            let (tensor, copy) = reachable(pass, tensor)?;
            *field = AnyFloats::new(&tensor);
            copies.push(copy);
        }
    }
    let params = PointsParams {
        sides,
        capacity: buffers.states.sizes[1] as u32,
        threshold,
        progress: buffers.progress.address() as _,
        width: sizes.descriptor_width as u32,
        padded_width: buffers.descriptors.channels as u32,
        descriptors: buffers.descriptors.strided(),
        frequencies: network.model.frequencies.address() as _,
        angles: sizes.head_width as u32 / 2,
        coordinates: sizes.coordinates as u32,
        turns: buffers.turns.address() as _,
        origins: buffers.origins.address() as _,
    };
    clear(pass, &buffers.progress)?;
    pass.gpu.launch(&kernels::SURVEY, on_both_sides(1), &params)?;
    pass.gpu.launch(
        &kernels::EMBED.of(network.dtype.tag()),
        on_both_sides(32 * points[0].count.max(points[1].count)),
        &params,
    )
}

/// For a kernel that strides over the items of the side that its second axis names.
fn on_both_sides(items: usize) -> Launch {
    let mut launch = Launch::striding(items);
    launch.blocks[1] = 2;
    launch
}

pub fn match_points(replays: &Replays<Network>, exec: &Exec, points: &[Points; 2], rules: &Rules) -> Result<Matched> {
    let capacity = points[0].count.max(points[1].count).max(MIN_CAPACITY).next_power_of_two();
    replays.with(exec, Form { capacity, early_exit: rules.early_exit, pruning: rules.pruning }, |pass, replay| {
        let buffers = &replay.buffers;
        take_in(pass, &replays.model, points, rules.threshold, buffers)?;
        replay.start(pass)?;
        // At 12 bytes a match, copying as many as there can be costs less than a second wait.
        let most = points[0].count.min(points[1].count);
        let (pairs, scores) = (deliver(pass, &buffers.pairs, most)?, deliver(pass, &buffers.scores, most)?);
        let report: Progress = await_report(pass, &buffers.progress)?;
        (0..2).try_for_each(|side| points[side].check_report(&report, side))?;
        if report.has_overflowed != 0 {
            return Err(overflow(replays.model.dtype));
        }
        let found = 0..most.min(report.matches as usize);
        Ok(Matched { pairs: pairs.rows(found.clone()), scores: scores.rows(found), layers: report.layers as usize })
    })
}
