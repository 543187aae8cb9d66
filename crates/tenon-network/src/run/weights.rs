//! A node's constants on the device.

use std::mem::take;

use half::{bf16, f16};
use tenon_core::{DType, Result, supported};
use tenon_runtime::{Array, Queue};

use crate::graph::{Node, Op};

pub struct Weights {
    pub weight: Option<Array>,
    /// Float32, whatever the network's type.
    pub scale: Option<Array>,
    pub bias: Option<Array>,
}

impl Weights {
    /// Takes the values out of the node.
    pub fn upload(node: &mut Node, queue: &Queue, dtype: DType) -> Result<Self> {
        let per_channel =
            |values: Option<Vec<f32>>| values.map(|it| upload(queue, DType::F32, &[it.len()], it)).transpose();
        let weight = match &mut node.op {
            Op::Conv { weight, .. } => Some(upload(queue, dtype, &weight.shape, take(&mut weight.values))?),
            _ => None,
        };
        Ok(Self { weight, scale: per_channel(node.finish.scale.take())?, bias: per_channel(node.finish.bias.take())? })
    }
}

fn upload(queue: &Queue, dtype: DType, shape: &[usize], mut values: Vec<f32>) -> Result<Array> {
    let overflowing = values.iter().find(|&&value| value.is_finite() && f16::from_f32(value).is_infinite());
    if let (DType::F16, Some(value)) = (dtype, overflowing) {
        supported!(false, "a weight of {value} does not fit float16; choose bfloat16 or float32");
    }
    let count = values.len();
    if dtype.is_half() {
        // In place, since each narrow value lies before the wide ones that are still to be read.
        for at in 0..count {
            let bits = if dtype == DType::F16 {
                f16::from_f32(values[at]).to_bits()
            } else {
                bf16::from_f32(values[at]).to_bits()
            };
            bytemuck::cast_slice_mut::<_, u16>(&mut values)[at] = bits;
        }
    }
    queue.upload(dtype, shape, &bytemuck::cast_slice(&values)[..count * dtype.size()])
}
