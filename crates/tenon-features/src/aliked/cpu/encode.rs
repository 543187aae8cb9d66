//! The encoder: four blocks, each at a coarser level, of which the last two are deformable.

use std::ptr::null;

use tenon_core::abi::tenon_tensor;
use tenon_core::{Activation, DType, Device, Exec, Result};
use tenon_dense::{Conv, Image};

use crate::aliked::model::{Block, Model, Unit};
use crate::aliked::picture::{Frame, Picture};
use crate::aliked::{STEPS, offset_limit};
use crate::backend::Cpu;
use crate::deformable::convolve;

/// The levels that, enlarged and stacked, would be the feature map.
pub struct Pyramid<'a> {
    pub frame: Frame,
    /// The first level before its projection, which would double its size.
    pub finest: Image,
    pub projection: &'a Conv,
    pub coarser: Vec<Image>,
}

impl Unit<Cpu> {
    fn apply(&self, exec: &Exec, input: &Image, residual: Option<&Image>) -> Result<Image> {
        match self {
            Self::Plain(conv) => conv.apply(exec, input, residual, Activation::Selu),
            Self::Deformable { offsets, filters: [weights, bias] } => {
                let mut offsets = offsets.apply(exec, input, None, Activation::None)?;
                let limit = offset_limit([input.height, input.width]);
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
    // SAFETY: the constants outlive the call, which writes only `output`, and that is not yet shared.
    unsafe {
        let views = [input, offsets, &output].map(|it| it.view());
        convolve(exec, views, [&constant(weights, 4), &constant(bias, 1)], residual.map(|it| it.view()))?;
    }
    Ok(output)
}

impl Block<Cpu> {
    fn apply(&self, exec: &Exec, input: Image) -> Result<Image> {
        let hidden = self.units[0].apply(exec, &input, None)?;
        let shortcut = self.shortcut.as_ref().map(|conv| conv.apply(exec, &input, None, Activation::None));
        drop(input);
        self.units[1].apply(exec, &hidden, shortcut.transpose()?.as_ref())
    }
}

impl Model<Cpu> {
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
