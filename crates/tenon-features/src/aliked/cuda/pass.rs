//! ALIKED's launches, from the padded picture to the descriptors.

use std::mem::offset_of;

use tenon_core::memory::Operands;
use tenon_core::{DType, Layout, Result};
use tenon_cuda::Launch;
use tenon_cuda::sort::SortPlan;
use tenon_dense::cuda::{Finish, Pass, Rows};
use tenon_runtime::Array;

use crate::aliked::model::{Block, Model, PATCH, Unit};
use crate::aliked::picture::Frame;
use crate::aliked::{Lap, STEPS, offset_limit};
use crate::backend::Cuda;
use crate::deformable::{OFFSET_CHANNELS, convolve};
use crate::kernels;
use crate::params::*;
use crate::replay::{Recordable, clear, zeros};

/// Kernels that add up over the pixels give each thread several, for fewer atomic additions.
const SUMMED_PIXELS: usize = 4;

pub struct Network {
    pub model: Model<Cuda>,
    pub dtype: DType,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Form {
    pub frame: Frame,
    /// For keypoints.
    pub capacity: usize,
}

pub struct Buffers {
    pub detection: Array,
    pub padded: Rows,
    pub allowed: Array,
    pub keypoints: Array,
    pub scores: Array,
    /// Counted by the detection.
    pub descriptors: Rows,
}

impl From<Frame> for FrameParams {
    fn from(Frame { size, padded, origin }: Frame) -> Self {
        let [size, padded, origin] = [size, padded, origin].map(|pair| pair.map(|value| value as u32));
        Self { size, padded, origin }
    }
}

fn pyramid(frame: Frame, levels: &[Rows]) -> PyramidParams {
    let (shifts, channels) = (STEPS.map(usize::ilog2), levels[0].channels as u32);
    PyramidParams {
        frame: frame.into(),
        levels: std::array::from_fn(|level| levels[level].strided().data),
        shifts,
        channels,
    }
}

impl Unit<Cuda> {
    fn apply(&self, pass: Pass, input: &Rows, residual: Option<&Rows>) -> Result<Rows> {
        let (offsets, filters) = match self {
            Self::Plain(layer) => return layer.apply(pass, input, Finish { residual, ..Finish::SELU }),
            Self::Deformable { offsets, filters } => (offsets, filters),
        };
        let offsets = offsets.apply(pass, input, Finish { limit: offset_limit(input.sizes), ..Finish::WIDE })?;
        let (output, weight) = (input.beside(pass.queue, input.dtype(), filters.outputs)?, filters.as_filters());
        let whole = |rows: &Rows| rows.as_image(rows.channels);
        let images = [whole(input), offsets.as_image(OFFSET_CHANNELS), whole(&output)];
        // SAFETY: the arrays are alive, and the output is new.
        unsafe { convolve(&pass.queue.exec, images, [weight.raw(), filters.bias.raw()], residual.map(whole)) }
            .map(|()| output)
    }
}

impl Block<Cuda> {
    fn apply(&self, pass: Pass, input: &Rows) -> Result<Rows> {
        let shortcut = self.shortcut.as_ref().map(|layer| layer.apply(pass, input, Finish::PLAIN)).transpose()?;
        self.units[1].apply(pass, &self.units[0].apply(pass, input, None)?, shortcut.as_ref())
    }
}

impl Model<Cuda> {
    pub(super) fn stages(&self, pass: Pass, form: Form, buffers: &Buffers, lap: Lap) -> Result<()> {
        let levels = self.encode(pass, &buffers.padded)?;
        lap()?;
        let logits = self.score(pass, form.frame, &levels)?;
        lap()?;
        detect(pass, form, &logits, buffers)?;
        drop(logits);
        lap()?;
        self.describe(pass, form.frame, &levels, buffers)?;
        lap()
    }

    /// Each level's part of the feature vector.
    fn encode(&self, pass: Pass, picture: &Rows) -> Result<Vec<Rows>> {
        let (mut levels, mut encoded) = (Vec::new(), picture.clone());
        for (level, block) in self.blocks.iter().enumerate() {
            if level > 0 {
                encoded = pass.pooled(&encoded, STEPS[level] / STEPS[level - 1])?;
            }
            encoded = block.apply(pass, &encoded)?;
            levels.push(block.projection.apply(pass, &encoded, Finish::SELU)?);
        }
        Ok(levels)
    }

    /// The scores before their sigmoid, in the first channel.
    fn score(&self, pass: Pass, frame: Frame, levels: &[Rows]) -> Result<Rows> {
        let ([first, second, last], shares) = (&self.score_head.layers, self.score_head.shares.iter().zip(levels));
        let mut shares =
            shares.map(|(share, level)| share.apply(pass, level, Finish::WIDE)).collect::<Result<Vec<_>>>()?;
        let launch = Launch::striding(shares[0].count() * shares[0].channels / 4);
        pass.gpu.launch(&kernels::SUM_SHARES, launch, &pyramid(frame, &shares))?;
        let mut hidden = shares.swap_remove(0);
        for (layer, finish) in [(first, Finish::SELU), (second, Finish::SELU), (last, Finish::PLAIN)] {
            hidden = layer.apply(pass, &hidden, finish)?;
        }
        Ok(hidden)
    }

    fn describe(&self, pass: Pass, frame: Frame, levels: &[Rows], buffers: &Buffers) -> Result<()> {
        let (head, descriptors, dtype) = (&self.descriptor_head, &buffers.descriptors, levels[0].dtype());
        let mut params = DescribeParams {
            pyramid: pyramid(frame, levels),
            detection: buffers.detection.address() as _,
            keypoints: buffers.keypoints.address() as _,
            samples: head.samples as u32,
            ..DescribeParams::default()
        };
        let launch = |kernel, rows: &Rows, params| {
            let launch = Launch::striding(32 * rows.count() * rows.channels / head.width);
            pass.gpu.launch(kernel, launch, &DescribeParams { vectors: rows.strided().data, ..params })
        };
        let [of_patches, of_samples] = [&kernels::PATCHES, &kernels::SAMPLES].map(|family| family.of(dtype.tag()));
        let patches = descriptors.beside(pass.queue, dtype, PATCH * head.width)?;
        launch(&of_patches, &patches, params)?;
        let hidden = head.offsets[0].apply(pass, &{ patches }, Finish::SELU)?;
        let shifts =
            head.offsets[1].apply(pass, &hidden, Finish { limit: offset_limit(frame.size), ..Finish::WIDE })?;
        params.shifts = shifts.strided();

        let samples = descriptors.beside(pass.queue, dtype, head.samples * head.width)?;
        launch(&of_samples, &samples, params)?;
        let encoded = head.encoding.apply(pass, &samples.recut(head.width)?, Finish::SELU)?;
        head.aggregation.apply_into(pass, &encoded.recut(samples.channels)?, Finish::PLAIN, descriptors)?;
        launch(&kernels::NORMALISE, descriptors, params)
    }
}

fn detect(pass: Pass, Form { frame, capacity }: Form, logits: &Rows, buffers: &Buffers) -> Result<()> {
    let (pixels, mut layout) = (frame.size[0] * frame.size[1], Layout::default());
    let [scores, unhidden, maxima] = [(); 3].map(|()| layout.reserve(&[pixels, size_of::<f32>()]));
    let (scores, unhidden, maxima, sort) =
        (scores?, unhidden?, maxima?, SortPlan::new(&mut layout, pixels, RANK_BITS)?);
    pass.queue.exec.with_workspace(pass.queue.device, layout.bytes(), |exec| {
        let (gpu, workspace) = (pass.gpu, &Operands::default().admit(exec, layout.bytes())?);
        let params = DetectParams {
            frame: frame.into(),
            detection: buffers.detection.address() as _,
            logits: logits.strided(),
            allowed: buffers.allowed.address() as _,
            scores: workspace.pointer(scores),
            unhidden: workspace.pointer(unhidden),
            maxima: workspace.pointer(maxima),
            keys: sort.keys(workspace),
            order: std::ptr::null(),
            capacity: capacity as u32,
            keypoints: buffers.keypoints.address() as _,
            keypoint_scores: buffers.scores.address() as _,
        };
        let (each_pixel, summing) = (Launch::striding(pixels), Launch::striding(pixels.div_ceil(SUMMED_PIXELS)));
        gpu.launch(&kernels::SCORES, summing, &params)?;
        gpu.launch(&kernels::MAXIMA, each_pixel, &DetectParams { unhidden: params.scores, ..params })?;
        for kernel in [[&kernels::UNHIDDEN, &kernels::MAXIMA]; 2].as_flattened() {
            gpu.launch(kernel, each_pixel, &params)?;
        }
        gpu.launch(&kernels::COUNT_CHOSEN, summing, &params)?;
        gpu.launch(&kernels::RANK_KEYS, each_pixel, &params)?;
        let (_, order) = sort.run(gpu, workspace, std::ptr::null_mut())?;
        gpu.launch(&kernels::REFINE, Launch::striding(capacity), &DetectParams { order, ..params })
    })
}

impl Recordable for Network {
    type Form = Form;
    type Buffers = Buffers;

    fn buffers(&self, pass: Pass, Form { frame, capacity }: Form) -> Result<Buffers> {
        let (queue, detection) = (pass.queue, zeros(pass, DType::U8, &[size_of::<Detection>()])?);
        let (padded, count) = (
            Rows::new(queue, self.dtype, frame.padded, Rows::CHANNEL_STEP)?,
            detection.address() + offset_of!(Detection, count),
        );
        clear(pass, &padded.memory())?;
        Ok(Buffers {
            detection,
            padded,
            allowed: zeros(pass, DType::U8, &[(frame.size[0] * frame.size[1]).next_multiple_of(4)])?,
            keypoints: queue.empty(DType::F32, &[capacity, 2])?,
            scores: queue.empty(DType::F32, &[capacity])?,
            descriptors: Rows::new(queue, DType::F32, [1, capacity], self.model.descriptor_head.width)?.counted(count),
        })
    }

    fn pass(&self, pass: Pass, form: Form, buffers: &Buffers) -> Result<()> {
        self.model.stages(pass, form, buffers, &mut || Ok(()))
    }
}
