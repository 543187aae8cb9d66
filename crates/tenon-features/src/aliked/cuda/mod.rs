//! ALIKED on a GPU. One kernel takes the caller's image in, and the rest is a graph for each size of image.

mod pass;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tenon_core::{Exec, Result, supported};
use tenon_cuda::Launch;
use tenon_cuda::params::AnyFloats;
use tenon_dense::cuda::{Pass, Rows};

use super::model::Model;
use super::picture::{FLOAT_RANGE, Frame, expect_no_stray};
use super::{Features, Lap, Picture, Selection};
use crate::backend::{Cuda, overflow};
use crate::kernels;
use crate::params::{Detection, PictureParams, Rule};
use crate::replay::{Recordable, Replays, await_report, clear, deliver, reachable, with_pass};
use pass::{Buffers, Form, Network};

/// A lane takes four channels of a descriptor.
const MAX_WIDTH: usize = 4 * 32;
/// The room for keypoints under a higher limit, until an image has more.
const FIRST_CAPACITY: usize = 8192;
/// Limits that differ a little share a graph.
const CAPACITY_STEP: usize = 4 * Rows::ROW_STEP;

pub struct Extractor {
    pub replays: Replays<Network>,
    capacity: AtomicUsize,
}

impl From<&Selection> for Rule {
    fn from(selection: &Selection) -> Self {
        let (threshold, most, is_top_k) = match *selection {
            Selection::Above { threshold, most } => (threshold.unwrap_or(-1.0), most, 0),
            Selection::Best(most) => (0.0, most, 1),
        };
        Self { threshold, most: most.try_into().unwrap_or(u32::MAX), is_top_k }
    }
}

fn take_in(pass: Pass, picture: &Picture, rule: Rule, buffers: &Buffers) -> Result<()> {
    let (image, mask) =
        (reachable(pass, &picture.image)?, picture.mask.map(|mask| reachable(pass, &mask)).transpose()?);
    let params = PictureParams {
        frame: picture.frame.into(),
        image: AnyFloats::new(&image.0),
        colours: picture.colours.map(|channel| channel as u32),
        range: [*FLOAT_RANGE.start(), *FLOAT_RANGE.end()],
        mask: AnyFloats::optional(&mask.as_ref().map(|mask| mask.0)),
        rule,
        padded: buffers.padded.strided().data,
        allowed: buffers.allowed.address() as _,
        detection: buffers.detection.address() as _,
    };
    clear(pass, &buffers.detection)?;
    pass.gpu.launch(
        &kernels::PICTURE.of(buffers.padded.dtype().tag()),
        Launch::striding(buffers.padded.count()),
        &params,
    )
}

fn first_features(pass: Pass, buffers: &Buffers, count: usize) -> Result<Features> {
    Ok(Features {
        keypoints: deliver(pass, &buffers.keypoints, count)?,
        scores: deliver(pass, &buffers.scores, count)?,
        descriptors: deliver(pass, &buffers.descriptors.memory(), count)?,
    })
}

impl Extractor {
    pub fn new(model: Model<Cuda>, on: &Cuda) -> Result<Self> {
        let width = model.descriptor_head.width;
        supported!(width <= MAX_WIDTH, "its descriptors are {width} wide; a GPU takes up to {MAX_WIDTH}");
        Ok(Self {
            replays: Replays::new(Network { model, dtype: on.dtype }, on.ordinal),
            capacity: FIRST_CAPACITY.into(),
        })
    }

    fn form(&self, frame: Frame, rule: Rule) -> Form {
        let most = (rule.most as usize).min(frame.size[0] * frame.size[1]).min(self.capacity.load(Relaxed));
        Form { frame, capacity: most.next_multiple_of(CAPACITY_STEP) }
    }

    /// Without a graph or results, on the caller's memory.
    pub fn run_in_stages(&self, exec: &Exec, picture: &Picture, selection: &Selection, lap: Lap) -> Result<()> {
        let (network, rule) = (&self.replays.model, Rule::from(selection));
        with_pass(exec, self.replays.ordinal, |pass| {
            let form = self.form(picture.frame, rule);
            let buffers = network.buffers(pass, form)?;
            take_in(pass, picture, rule, &buffers)?;
            network.model.stages(pass, form, &buffers, lap)
        })
    }

    pub fn extract(&self, exec: &Exec, picture: &Picture, selection: &Selection) -> Result<Features> {
        let (rule, [height, width]) = (Rule::from(selection), picture.frame.size);
        loop {
            let form = self.form(picture.frame, rule);
            let features = self.replays.with(exec, form, |pass, replay| {
                let buffers = &replay.buffers;
                take_in(pass, picture, rule, buffers)?;
                replay.start(pass)?;
                // The best k are nearly always k, so their copies need not wait for the count.
                let expected = (rule.most as usize).min(form.capacity);
                let early = (rule.is_top_k != 0).then(|| first_features(pass, buffers, expected)).transpose()?;
                let report: Detection = await_report(pass, &buffers.detection)?;
                expect_no_stray(report.stray)?;
                if report.has_overflowed != 0 {
                    return Err(overflow(self.replays.model.dtype));
                }
                let count = (rule.most.min(report.found) as usize).min(height * width);
                if count > form.capacity {
                    self.capacity.fetch_max(count + count / 4, Relaxed);
                    return Ok(None);
                }
                early.filter(|_| count == expected).map_or_else(|| first_features(pass, buffers, count), Ok).map(Some)
            })?;
            if let Some(features) = features {
                return Ok(features);
            }
        }
    }
}
