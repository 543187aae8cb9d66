//! ALIKED's launches, from the padded picture to the descriptors.

use std::mem::offset_of;

use tenon_core::memory::Operands;
use tenon_core::{DType, Device, Layout, Result};
use tenon_cuda::Launch;
use tenon_cuda::params::Divisor;
use tenon_cuda::sort::SortPlan;
use tenon_dense::cuda::{Finish, Pass, Rows};
use tenon_runtime::Array;
use tenon_runtime::plan::launch_over;

use crate::aliked::model::{Block, Model, PATCH, Unit};
use crate::aliked::picture::Frame;
use crate::aliked::{Lap, STEPS, offset_limit};
use crate::backend::Cuda;
use crate::deformable::{OFFSET_CHANNELS, convolve};
use crate::kernels;
use crate::params::*;
use crate::replay::{Recordable, clear, zeros};

/// Counting gives each thread several, for fewer atomic additions.
const COUNTED_PIXELS: usize = 4;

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
        steps: frame.padded.map(|side| Divisor::new(side - 1)),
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
        let scores = self.score(pass, form.frame, &levels, buffers)?;
        lap()?;
        detect(pass, form, &scores, buffers)?;
        drop(scores);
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

    fn score(&self, pass: Pass, frame: Frame, levels: &[Rows], buffers: &Buffers) -> Result<Array> {
        let ([first, second, last], shares) = (&self.score_head.layers, self.score_head.shares.iter().zip(levels));
        let shares = shares.map(|(share, level)| share.apply(pass, level, Finish::WIDE)).collect::<Result<Vec<_>>>()?;
        let scores = pass.queue.empty(DType::F32, &frame.size)?;
        let params = ScoreParams {
            shares: pyramid(frame, &shares),
            detection: buffers.detection.address() as _,
            scores: scores.address() as _,
            first: std::array::from_fn(|at| first[at]),
            second: std::array::from_fn(|at| second[at]),
            last: std::array::from_fn(|at| last[at]),
        };
        pass.gpu
            .launch(&kernels::SCORES, in_tiles(frame, [SCORE_TILE_HEIGHT, SCORE_TILE_WIDTH]), &params)
            .map(|()| scores)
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

fn in_tiles(Frame { size, .. }: Frame, [height, width]: [usize; 2]) -> Launch {
    Launch { blocks: [size[1].div_ceil(width), size[0].div_ceil(height), 1], ..Launch::blocks(1) }
}

fn detect(pass: Pass, Form { frame, capacity }: Form, scores: &Array, buffers: &Buffers) -> Result<()> {
    let (pixels, mut layout) = (frame.size[0] * frame.size[1], Layout::default());
    let (maxima, sort) = (layout.reserve(&[pixels, size_of::<f32>()])?, SortPlan::new(&mut layout, pixels, RANK_BITS)?);
    let Device::Cuda(ordinal) = pass.queue.device else { unreachable!("a pass is on a GPU") };
    launch_over(&Operands::default(), ordinal, &pass.queue.exec, &layout, |gpu, workspace| {
        let params = DetectParams {
            frame: frame.into(),
            detection: buffers.detection.address() as _,
            allowed: buffers.allowed.address() as _,
            scores: scores.address() as _,
            maxima: workspace.pointer(maxima),
            keys: sort.keys(workspace),
            order: std::ptr::null(),
            capacity: capacity as u32,
            keypoints: buffers.keypoints.address() as _,
            keypoint_scores: buffers.scores.address() as _,
        };
        gpu.launch(&kernels::MAXIMA, in_tiles(frame, [MAXIMA_TILE; 2]), &params)?;
        gpu.launch(&kernels::COUNT_CHOSEN, Launch::striding(pixels.div_ceil(COUNTED_PIXELS)), &params)?;
        gpu.launch(&kernels::RANK_KEYS, Launch::striding(pixels), &params)?;
        let (_, order) = sort.run(gpu, workspace, std::ptr::null_mut())?;
        gpu.launch(&kernels::REFINE, Launch::striding(32 * capacity), &DetectParams { order, ..params })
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
        let descriptors = Rows::new(queue, DType::F32, [1, capacity], self.model.descriptor_head.width)?;
        clear(pass, &padded.memory())?;
        clear(pass, &descriptors.memory())?;
        Ok(Buffers {
            detection,
            padded,
            allowed: zeros(pass, DType::U8, &[(frame.size[0] * frame.size[1]).next_multiple_of(4)])?,
            keypoints: zeros(pass, DType::F32, &[capacity, 2])?,
            scores: zeros(pass, DType::F32, &[capacity])?,
            descriptors: descriptors.counted(count),
        })
    }

    fn pass(&self, pass: Pass, form: Form, buffers: &Buffers) -> Result<()> {
        self.model.stages(pass, form, buffers, &mut || Ok(()))
    }
}
