//! A linear layer, or a convolution with a kernel of 1 or 3, a stride of 1, and the padding that keeps the size.

use tenon_core::memory::room_for;
use tenon_core::{DType, Result};
use tenon_cuda::params::{CHUNK_BYTES, Divisor};
use tenon_runtime::{Array, Queue};

use super::{Pass, Route, Rows};
use crate::params::LayerParams;

/// Its inputs and outputs are padded with zeros to what [`Rows`] take.
pub struct Layer {
    /// [outputs, kernel, kernel, inputs].
    pub weights: Array,
    /// Float32.
    pub bias: Array,
    pub outputs: usize,
    pub inputs: usize,
    pub(super) kernel: usize,
}

/// Rotary encoding of the first `outputs`.
#[derive(Clone, Copy)]
pub struct Rotation<'a> {
    /// Float32 [segments, rows, a head's width], which is a power of two: a (cosine, sine) for each pair of channels.
    pub turns: &'a Array,
    /// Int32: each row's turns within its segment.
    pub origins: &'a Array,
    pub outputs: usize,
}

/// selu(rotation(clamp(sums + bias)) + residual)
#[derive(Clone, Copy)]
pub struct Finish<'a> {
    pub limit: f32,
    pub rotation: Option<Rotation<'a>>,
    /// Of the input's type. It may be the output.
    pub residual: Option<&'a Rows>,
    pub applies_selu: bool,
    /// Whether a new output is float32, whatever the input.
    pub is_wide: bool,
}

impl Finish<'_> {
    pub const PLAIN: Self =
        Self { limit: f32::INFINITY, rotation: None, residual: None, applies_selu: false, is_wide: false };
    pub const WIDE: Self = Self { is_wide: true, ..Self::PLAIN };
    pub const SELU: Self = Self { applies_selu: true, ..Self::PLAIN };
}

impl Layer {
    /// `weight` takes an output, an input and a tap.
    pub fn new(
        queue: &Queue,
        dtype: DType,
        sizes @ [_, _, kernel]: [usize; 3],
        weight: impl Fn(usize, usize, usize) -> f32,
        bias: impl Fn(usize) -> f32,
    ) -> Result<Self> {
        let ([outputs, inputs], taps) =
            ([0, 1].map(|axis| sizes[axis].next_multiple_of(Rows::CHANNEL_STEP)), kernel * kernel);
        let mut weights = room_for(outputs * taps * inputs)?;
        for (output, tap) in (0..outputs * taps).map(|at| (at / taps, at % taps)) {
            weights.extend(
                (0..inputs)
                    .map(|input| if output < sizes[0] && input < sizes[1] { weight(output, input, tap) } else { 0.0 }),
            );
        }
        let biases = (0..outputs).map(|output| if output < sizes[0] { bias(output) } else { 0.0 }).collect();
        let weights = queue.upload_weights(dtype, &[outputs, kernel, kernel, inputs], weights)?;
        Ok(Self { weights, bias: queue.upload_weights(DType::F32, &[outputs], biases)?, outputs, inputs, kernel })
    }

    /// As a tensor [outputs, inputs, kernel, kernel], for an operator.
    pub fn as_filters(&self) -> Array {
        let Self { outputs, inputs, kernel, .. } = *self;
        let strides = [kernel * kernel * inputs, 1, kernel * inputs, inputs].map(|stride| stride as isize);
        self.weights.view(self.weights.tensor().dtype, 0, &[outputs, inputs, kernel, kernel], &strides)
    }

    pub fn apply(&self, pass: Pass, input: &Rows, finish: Finish) -> Result<Rows> {
        let output = input.beside(pass.queue, if finish.is_wide { DType::F32 } else { input.dtype() }, self.outputs)?;
        self.apply_into(pass, input, finish, &output).map(|()| output)
    }

    /// Writes the rows that the input has in use.
    pub fn apply_into(&self, pass: Pass, input: &Rows, finish: Finish, output: &Rows) -> Result<()> {
        self.apply_by(Route::choose(self, input, &pass.gpu.limits()), pass, input, finish, output)
    }

    pub fn apply_by(&self, route: Route, pass: Pass, input: &Rows, finish: Finish, output: &Rows) -> Result<()> {
        let dtype = self.weights.tensor().dtype;
        assert_eq!(
            (input.dtype(), input.channels, input.sizes, output.channels),
            (dtype, self.inputs, output.sizes, self.outputs)
        );
        let mut params = LayerParams {
            input: input.params(),
            weights: self.weights.address() as _,
            bias: self.bias.address() as _,
            outputs: self.outputs as u32,
            taps: (self.kernel * self.kernel) as u32,
            tap_chunks: Divisor::new(self.inputs * dtype.size() / CHUNK_BYTES as usize),
            limit: finish.limit,
            residual: finish.residual.map(Rows::params).unwrap_or_default(),
            applies_selu: finish.applies_selu,
            output: output.params(),
            is_wide: output.dtype() == DType::F32,
            ..LayerParams::default()
        };
        if let Some(Rotation { turns, origins, outputs }) = finish.rotation {
            (params.turns, params.origins) = (turns.address() as _, origins.address() as _);
            (params.head_width, params.turned_outputs) = (turns.tensor().shape()[2] as u32, outputs as u32);
        }
        route.launch(pass.gpu, dtype, params)
    }
}
