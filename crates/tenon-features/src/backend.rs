//! What a model's weights become on each device.

use std::sync::Arc;

use tenon_core::cpu::Isa;
use tenon_core::{DType, Device, Error, Exec, Result, Tensor, require, supported};
use tenon_dense::cuda::Layer;
use tenon_runtime::{Array, Context, Queue};

pub trait Backend {
    type Linear;
    type Conv;
    type Deformable;
    /// Of a few channels, in float32 and without a bias.
    type SmallConv;
    /// Float32.
    type Values;

    /// `shape` is [outputs, inputs], and `weight` takes one of each.
    fn linear(
        &self,
        shape: [usize; 2],
        weight: impl Fn(usize, usize) -> f32,
        bias: impl Fn(usize) -> f32,
    ) -> Result<Self::Linear>;
    /// As [`tenon_dense::Conv::new`].
    fn conv(&self, sizes: [usize; 3], weights: &[f32], bias: &[f32], step: usize) -> Result<Self::Conv>;
    fn small_conv(&self, sizes: [usize; 3], weights: Vec<f32>, step: usize) -> Result<Self::SmallConv>;
    fn deformable(&self, sizes: [usize; 3], weights: Vec<f32>, bias: Vec<f32>) -> Result<Self::Deformable>;
    fn values(&self, values: Vec<f32>) -> Result<Self::Values>;
    /// For the layers that stay float32 in a float16 model.
    fn wide(&self) -> Self;
}

pub struct Cpu(pub Isa);

impl Backend for Cpu {
    type Linear = tenon_dense::Linear;
    type Conv = tenon_dense::Conv;
    type SmallConv = tenon_dense::Conv;
    /// The weights and the bias.
    type Deformable = [Vec<f32>; 2];
    type Values = Vec<f32>;

    fn linear(
        &self,
        shape: [usize; 2],
        weight: impl Fn(usize, usize) -> f32,
        bias: impl Fn(usize) -> f32,
    ) -> Result<Self::Linear> {
        tenon_dense::Linear::new(self.0, shape, weight, bias)
    }

    fn conv(&self, sizes: [usize; 3], weights: &[f32], bias: &[f32], step: usize) -> Result<Self::Conv> {
        tenon_dense::Conv::new(self.0, sizes, weights, bias, step)
    }

    fn small_conv(&self, sizes: [usize; 3], weights: Vec<f32>, step: usize) -> Result<Self::SmallConv> {
        self.conv(sizes, &weights, &vec![0.0; sizes[0]], step)
    }

    fn deformable(&self, _: [usize; 3], weights: Vec<f32>, bias: Vec<f32>) -> Result<Self::Deformable> {
        Ok([weights, bias])
    }

    fn values(&self, values: Vec<f32>) -> Result<Self::Values> {
        Ok(values)
    }

    fn wide(&self) -> Self {
        Self(self.0)
    }
}

/// Uploads into memory that is the model's own.
pub struct Cuda {
    pub ordinal: i32,
    pub dtype: DType,
    queue: Arc<(Queue, Arc<Context>)>,
}

impl Cuda {
    fn new(exec: &Exec, ordinal: i32, dtype: DType) -> Result<Self> {
        let device = Device::Cuda(ordinal);
        // SAFETY: no stream is lent, and the context outlives the queue.
        unsafe {
            let context = Context::new(device, None)?;
            Ok(Self { ordinal, dtype, queue: Arc::new((Queue::new(&context.lend(exec)?, device)?, context)) })
        }
    }
}

impl Backend for Cuda {
    type Linear = Layer;
    type Conv = Layer;
    /// The weights, which travel among a kernel's parameters.
    type SmallConv = Vec<f32>;
    type Deformable = Layer;
    type Values = Array;

    fn linear(
        &self,
        [outputs, inputs]: [usize; 2],
        weight: impl Fn(usize, usize) -> f32,
        bias: impl Fn(usize) -> f32,
    ) -> Result<Layer> {
        Layer::new(&self.queue.0, self.dtype, [outputs, inputs, 1], |output, input, _| weight(output, input), bias)
    }

    fn conv(&self, sizes @ [_, inputs, kernel]: [usize; 3], weights: &[f32], bias: &[f32], _: usize) -> Result<Layer> {
        let weight =
            |output: usize, input: usize, tap: usize| weights[(output * inputs + input) * kernel * kernel + tap];
        Layer::new(&self.queue.0, self.dtype, sizes, weight, |output| bias[output])
    }

    fn small_conv(&self, _: [usize; 3], weights: Vec<f32>, _: usize) -> Result<Vec<f32>> {
        Ok(weights)
    }

    fn deformable(&self, sizes: [usize; 3], weights: Vec<f32>, bias: Vec<f32>) -> Result<Layer> {
        self.conv(sizes, &weights, &bias, 1)
    }

    fn values(&self, values: Vec<f32>) -> Result<Array> {
        self.queue.0.upload_weights(DType::F32, &[values.len()], values)
    }

    fn wide(&self) -> Self {
        Self { dtype: DType::F32, queue: self.queue.clone(), ..*self }
    }
}

/// Where a model is to run.
pub enum Target {
    Cpu(Cpu),
    Cuda(Cuda),
}

impl Target {
    pub fn new(exec: &Exec, device: Device, dtype: DType) -> Result<Self> {
        let Device::Cuda(ordinal) = device else {
            supported!(dtype == DType::F32, "dtype is {dtype}; on the CPU it must be float32");
            return Ok(Self::Cpu(Cpu(exec.isa)));
        };
        supported!([DType::F32, DType::F16].contains(&dtype), "dtype is {dtype}; it must be float32 or float16");
        Cuda::new(exec, ordinal, dtype).map(Self::Cuda)
    }
}

/// A model on a GPU copies what is on the host.
pub fn expect_readable(Tensor { name, device, .. }: &Tensor, model: Device) -> Result<()> {
    require!([model, Device::Cpu].contains(device), "{name} is on {device}; it must be on {model}, like the model");
    Ok(())
}

/// Weights and inputs are finite, so a result that is not has left its type's range.
pub fn overflow(dtype: DType) -> Error {
    let advice = if dtype == DType::F32 { "" } else { " in float16; load them as float32" };
    Error::Invalid(format!("the network overflows with these weights{advice}"))
}
