//! The encoder: four blocks, each at a coarser level, of which the last two are deformable.

use std::ptr::null;

use tenon_core::abi::{TENON_ACTIVATION_SELU, tenon_epilogue, tenon_tensor};
use tenon_core::cpu::Isa;
use tenon_core::ffi::Growable;
use tenon_core::{Activation, DType, Device, Exec, Problem, Result, require};
use tenon_deform::ffi::tenon_deform_conv2d_args;
use tenon_dense::{Conv, Image};
use tenon_runtime::Array;

use super::picture::{Frame, Picture};
use super::{LEVELS, STEPS, width_step};
use crate::checkpoint::Checkpoint;

const FIRST_DEFORMABLE_LEVEL: usize = 2;
const BATCH_NORM_EPSILON: f32 = 1e-5;

/// A 3 x 3 convolution with its batch norm folded in, and SELU.
enum Unit {
    Plain(Conv),
    Deformable { offsets: Conv, weights: Vec<f32>, bias: Vec<f32> },
}

struct Block {
    units: [Unit; 2],
    shortcut: Option<Conv>,
    /// To the level's part of the feature vector.
    projection: Conv,
}

pub struct Encoder {
    blocks: Vec<Block>,
}

/// The levels that, enlarged and stacked, would be the feature map.
pub struct Pyramid<'a> {
    pub frame: Frame,
    /// The first level before its projection, which would double its size.
    pub finest: Image,
    pub projection: &'a Conv,
    pub coarser: Vec<Image>,
}

pub fn conv(file: &Checkpoint, isa: Isa, name: &str, sizes: [usize; 3], has_bias: bool, step: usize) -> Result<Conv> {
    let (weights, bias) = file.layer(name, &[sizes[0], sizes[1], sizes[2], sizes[2]], has_bias)?;
    Conv::new(isa, sizes, &weights, &bias, step)
}

impl Unit {
    fn new(file: &Checkpoint, isa: Isa, level: usize, index: usize, [outputs, inputs]: [usize; 2]) -> Result<Self> {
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
            return Conv::new(isa, [outputs, inputs, 3], &weights, &bias, step).map(Self::Plain);
        }
        let offsets = conv(file, isa, &format!("{name}.offset_conv"), [18, inputs, 3], true, step)?;
        Ok(Self::Deformable { offsets, weights, bias })
    }

    fn apply(&self, exec: &Exec, input: &Image, residual: Option<&Image>) -> Result<Image> {
        match self {
            Self::Plain(conv) => conv.apply(exec, input, residual, Activation::Selu),
            Self::Deformable { offsets, weights, bias } => {
                let mut offsets = offsets.apply(exec, input, None, Activation::None)?;
                let limit = input.height.max(input.width) as f32 / 4.0;
                offsets.values_mut().iter_mut().for_each(|offset| *offset = offset.clamp(-limit, limit));
                deform(exec, input, &offsets, weights, bias, residual)
            }
        }
    }
}

fn deform(
    exec: &Exec,
    input: &Image,
    offsets: &Image,
    weights: &[f32],
    bias: &[f32],
    residual: Option<&Image>,
) -> Result<Image> {
    let output = Image::by_rows(exec, [input.height, input.width, bias.len()], 0, |_, _, _| {})?;
    let shape = [bias.len() as i64, input.channels as i64, 3, 3];
    let constant = |values: &[f32], ndim| tenon_tensor {
        data: values.as_ptr() as _,
        device: Device::Cpu.to_abi(),
        ndim,
        dtype: DType::F32.to_abi(),
        shape: shape.as_ptr(),
        strides: null(),
        byte_offset: 0,
    };
    // SAFETY: all that the arguments point at outlives the call, which writes only `output`, and that is not yet shared.
    unsafe {
        let (views, residual) = ([input, offsets, &output].map(|it| it.view()), residual.map(|it| it.view()));
        let (weight, bias, residual) = (constant(weights, 4), constant(bias, 1), Array::raw_or_null(&residual));
        let epilogue = tenon_epilogue { bias: &bias, residual, activation: TENON_ACTIVATION_SELU, ..Growable::new() };
        let args = tenon_deform_conv2d_args {
            input: views[0].raw(),
            weight: &weight,
            offset: views[1].raw(),
            output: views[2].raw(),
            epilogue: &epilogue,
            stride: [1; 2],
            pad_begin: [1; 2],
            pad_end: [1; 2],
            dilation: [1; 2],
            groups: 1,
            offset_groups: 1,
            ..Growable::new()
        };
        tenon_runtime::plan::run(tenon_deform::check::Conv::check(&args)?, exec)?;
    }
    Ok(output)
}

impl Block {
    fn apply(&self, exec: &Exec, input: Image) -> Result<Image> {
        let hidden = self.units[0].apply(exec, &input, None)?;
        let shortcut = self.shortcut.as_ref().map(|conv| conv.apply(exec, &input, None, Activation::None));
        drop(input);
        self.units[1].apply(exec, &hidden, shortcut.transpose()?.as_ref())
    }
}

impl Encoder {
    /// Each level gives `part` channels of the feature vector.
    pub fn new(file: &Checkpoint, isa: Isa, part: usize) -> Result<Self> {
        let mut before = 3;
        let block = |level: usize| {
            let (number, step) = (level + 1, width_step(level));
            let [width] = file.sizes(&format!("block{number}.bn1.weight"))?;
            let inputs = std::mem::replace(&mut before, width);
            let shortcut = || conv(file, isa, &format!("block{number}.downsample"), [width, inputs, 1], true, step);
            Ok(Block {
                units: [Unit::new(file, isa, level, 1, [width, inputs])?, Unit::new(file, isa, level, 2, [width; 2])?],
                shortcut: (level > 0).then(shortcut).transpose()?,
                // The descriptor head projects single pixels.
                projection: conv(file, isa, &format!("conv{number}"), [part, width, 1], false, 1)?,
            })
        };
        Ok(Self { blocks: (0..LEVELS).map(block).collect::<Result<_>>()? })
    }

    pub fn encode(&self, exec: &Exec, picture: &Picture) -> Result<Pyramid<'_>> {
        let finest = self.blocks[0].apply(exec, picture.padded(exec)?)?;
        let (mut coarser, mut last) = (Vec::new(), None);
        for (level, block) in self.blocks.iter().enumerate().skip(1) {
            let pooled = last.take().as_ref().unwrap_or(&finest).pooled(exec, STEPS[level] / STEPS[level - 1])?;
            let encoded = last.insert(block.apply(exec, pooled)?);
            coarser.push(block.projection.apply(exec, encoded, None, Activation::Selu)?);
        }
        Ok(Pyramid { frame: picture.frame, finest, projection: &self.blocks[0].projection, coarser })
    }
}

impl Pyramid<'_> {
    /// Where a padded pixel's row (axis 0) or column lies in a coarser level, with the corners aligned: the index before
    /// it, and the weight of the one after.
    #[inline(always)]
    pub fn locate(&self, level: &Image, axis: usize, index: usize) -> (usize, f32) {
        let scale = ([level.height, level.width][axis] - 1) as f64 / (self.frame.padded[axis] - 1) as f64;
        let position = index as f64 * scale;
        (position as usize, (position - position as usize as f64) as f32)
    }
}
