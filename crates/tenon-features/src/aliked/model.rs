//! ALIKED's layers from a checkpoint, with the batch norms folded in.

use tenon_core::{Result, require, supported};

use super::{LEVELS, STEPS};
use crate::backend::Backend;
use crate::checkpoint::{self, Checkpoint};
use crate::deformable::OFFSET_CHANNELS;

const FIRST_DEFORMABLE_LEVEL: usize = 2;
const BATCH_NORM_EPSILON: f32 = 1e-5;
/// Of the score head's first layer.
pub const SCORE_CHANNELS: usize = 8;
/// The pixels around a keypoint that say where to sample.
pub const PATCH: usize = 9;

/// A 3 x 3 convolution, and SELU.
pub enum Unit<B: Backend> {
    Plain(B::Conv),
    Deformable { offsets: B::Conv, filters: B::Deformable },
}

/// One level of the encoder.
pub struct Block<B: Backend> {
    pub units: [Unit<B>; 2],
    pub shortcut: Option<B::Conv>,
    /// To the level's part of the feature vector.
    pub projection: B::Conv,
}

/// Its first layer is linear, so each level passes its share of that before it is enlarged.
pub struct ScoreHead<B: Backend> {
    pub shares: Vec<B::Conv>,
    pub layers: [B::SmallConv; 3],
}

/// A keypoint's patch says where to sample, and the samples make its descriptor.
pub struct DescriptorHead<B: Backend> {
    pub width: usize,
    pub samples: usize,
    pub offsets: [B::Linear; 2],
    pub encoding: B::Linear,
    pub aggregation: B::Linear,
}

pub struct Model<B: Backend> {
    pub blocks: Vec<Block<B>>,
    pub score_head: ScoreHead<B>,
    pub descriptor_head: DescriptorHead<B>,
}

/// What the width of a level is a multiple of.
const fn width_step(level: usize) -> usize {
    STEPS[LEVELS - 1] / STEPS[level]
}

fn conv<B: Backend>(
    file: &Checkpoint,
    on: &B,
    name: &str,
    sizes: [usize; 3],
    has_bias: bool,
    step: usize,
) -> Result<B::Conv> {
    let (weights, bias) = file.layer(name, &[sizes[0], sizes[1], sizes[2], sizes[2]], has_bias)?;
    on.conv(sizes, &weights, &bias, step)
}

impl<B: Backend> Unit<B> {
    fn new(file: &Checkpoint, on: &B, level: usize, index: usize, [outputs, inputs]: [usize; 2]) -> Result<Self> {
        let [name, norm] = ["conv", "bn"].map(|kind| format!("block{}.{kind}{index}", level + 1));
        let (is_plain, step) = (level < FIRST_DEFORMABLE_LEVEL, width_step(level));
        let part = if is_plain { "weight" } else { "regular_conv.weight" };
        let mut weights = file.values(&format!("{name}.{part}"), &[outputs, inputs, 3, 3])?;
        let statistic = |part: &str| file.values(&format!("{norm}.{part}"), &[outputs]);
        let ((gain, mut bias), means) = (file.layer(&norm, &[outputs], true)?, statistic("running_mean")?);
        for (output, variance) in statistic("running_var")?.into_iter().enumerate() {
            require!(variance >= 0.0, "'{norm}.running_var' has a negative value");
            let scale = gain[output] / (variance + BATCH_NORM_EPSILON).sqrt();
            weights[output * inputs * 9..][..inputs * 9].iter_mut().for_each(|weight| *weight *= scale);
            bias[output] -= means[output] * scale;
        }
        if is_plain {
            return on.conv([outputs, inputs, 3], &weights, &bias, step).map(Self::Plain);
        }
        let offsets = conv(file, on, &format!("{name}.offset_conv"), [OFFSET_CHANNELS, inputs, 3], true, step)?;
        Ok(Self::Deformable { offsets, filters: on.deformable([outputs, inputs, 3], weights, bias)? })
    }
}

/// Each level gives `part` channels of the feature vector.
fn blocks<B: Backend>(file: &Checkpoint, on: &B, part: usize) -> Result<Vec<Block<B>>> {
    let mut before = 3;
    let block = |level: usize| {
        let (number, step) = (level + 1, width_step(level));
        let [width] = file.sizes(&format!("block{number}.bn1.weight"))?;
        let inputs = std::mem::replace(&mut before, width);
        let shortcut = || conv(file, on, &format!("block{number}.downsample"), [width, inputs, 1], true, step);
        Ok(Block {
            units: [Unit::new(file, on, level, 1, [width, inputs])?, Unit::new(file, on, level, 2, [width; 2])?],
            shortcut: (level > 0).then(shortcut).transpose()?,
            // The descriptor head projects single pixels.
            projection: conv(file, on, &format!("conv{number}"), [part, width, 1], false, 1)?,
        })
    };
    (0..LEVELS).map(block).collect()
}

impl<B: Backend> ScoreHead<B> {
    fn new(file: &Checkpoint, on: &B, part: usize) -> Result<Self> {
        let first = file.values("score_head.0.weight", &[SCORE_CHANNELS, LEVELS * part, 1, 1])?;
        let share = |level| {
            let weights: Vec<_> = first.chunks(part).skip(level).step_by(LEVELS).flatten().copied().collect();
            on.conv([SCORE_CHANNELS, part, 1], &weights, &[0.0; SCORE_CHANNELS], width_step(level))
        };
        // Maxima of float16 scores would tie.
        let layer = |index: usize, outputs, inputs| {
            let weights = file.values(&format!("score_head.{index}.weight"), &[outputs, inputs, 3, 3])?;
            on.small_conv([outputs, inputs, 3], weights, width_step(0))
        };
        Ok(Self {
            shares: (0..LEVELS).map(share).collect::<Result<_>>()?,
            layers: [layer(2, 4, SCORE_CHANNELS)?, layer(4, 4, 4)?, layer(6, 1, 4)?],
        })
    }
}

impl<B: Backend> DescriptorHead<B> {
    fn new(file: &Checkpoint, on: &B, samples: usize, width: usize) -> Result<Self> {
        let shifts = 2 * samples;
        let (first, first_bias) = file.layer("desc_head.offset_conv.0", &[shifts, width, 3, 3], true)?;
        let (second, second_bias) = file.layer("desc_head.offset_conv.2", &[shifts, shifts, 1, 1], true)?;
        let encoding = file.values("desc_head.sf_conv.weight", &[width, width, 1, 1])?;
        let aggregation = file.values("desc_head.agg_weights", &[samples, width, width])?;
        // A patch has its channels last.
        let by_pixel = |output: usize, input: usize| first[(output * width + input % width) * PATCH + input / width];
        Ok(Self {
            width,
            samples,
            offsets: [
                on.linear([shifts, PATCH * width], by_pixel, |o| first_bias[o])?,
                on.linear([shifts, shifts], |o, i| second[o * shifts + i], |o| second_bias[o])?,
            ],
            encoding: on.linear([width, width], |o, i| encoding[o * width + i], |_| 0.0)?,
            aggregation: on.linear([width, samples * width], |o, i| aggregation[i * width + o], |_| 0.0)?,
        })
    }
}

impl<B: Backend> Model<B> {
    pub fn load(file: Vec<u8>, on: &B) -> Result<Self> {
        const ANCHOR: &str = "desc_head.agg_weights";
        checkpoint::open(file, "ALIKED", ANCHOR, |file| {
            let [samples, width, _] = file.sizes(ANCHOR)?;
            supported!(width % 32 == 0, "'{ANCHOR}' has {width} channels; they must be a multiple of 32");
            Ok(Self {
                blocks: blocks(file, on, width / LEVELS)?,
                score_head: ScoreHead::new(file, on, width / LEVELS)?,
                descriptor_head: DescriptorHead::new(file, on, samples, width)?,
            })
        })
    }
}
