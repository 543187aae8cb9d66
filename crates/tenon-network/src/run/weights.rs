//! A node's constants on the device.

use std::mem::take;

use tenon_core::{DType, Result};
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
            |values: Option<Vec<f32>>| values.map(|it| queue.upload_weights(DType::F32, &[it.len()], it)).transpose();
        let weight = match &mut node.op {
            Op::Conv { weight, .. } => Some(queue.upload_weights(dtype, &weight.shape, take(&mut weight.values))?),
            _ => None,
        };
        Ok(Self { weight, scale: per_channel(node.finish.scale.take())?, bias: per_channel(node.finish.bias.take())? })
    }
}
