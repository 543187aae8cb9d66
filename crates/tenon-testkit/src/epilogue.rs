//! The epilogue's cases and reference.

use tenon_core::abi::tenon_epilogue;
use tenon_core::ffi::Growable;
use tenon_core::{Activation, DType, Device};

use crate::{Arrangement, Array, Placed, Rng};

#[derive(Clone, Copy, Debug, Default)]
pub struct EpilogueCase {
    pub scale: bool,
    pub bias: bool,
    pub residual: bool,
    pub activation: Activation,
    /// Scale and bias stay float32 beside half features.
    pub wide: bool,
}

impl EpilogueCase {
    pub const NONE: Self =
        Self { scale: false, bias: false, residual: false, activation: Activation::None, wide: false };

    pub const fn all(activation: Activation) -> Self {
        Self { scale: true, bias: true, residual: true, activation, wide: true }
    }

    pub fn random(rng: &mut Rng) -> Self {
        let activations =
            [Activation::None, Activation::Relu, Activation::LeakyRelu(0.1), Activation::Selu, Activation::Silu];
        let activation = rng.choice(activations).unwrap();
        Self { scale: rng.bool(), bias: rng.bool(), residual: rng.bool(), activation, wide: rng.bool() }
    }

    pub fn values(&self, rng: &mut Rng, output_shape: &[usize], dtype: DType) -> EpilogueValues {
        let channel_dtype = if self.wide { dtype.sum_type() } else { dtype };
        let channels = &output_shape[1..2];
        EpilogueValues {
            scale: self
                .scale
                .then(|| Array::normal(rng, channels, 0.3, DType::F64).map(|v| 1.0 + v).rounded(channel_dtype)),
            bias: self.bias.then(|| Array::normal(rng, channels, 1.0, channel_dtype)),
            residual: self.residual.then(|| Array::normal(rng, output_shape, 1.0, dtype)),
            activation: self.activation,
            dtype,
            channel_dtype,
        }
    }
}

#[derive(Clone)]
pub struct EpilogueValues {
    pub scale: Option<Array>,
    pub bias: Option<Array>,
    pub residual: Option<Array>,
    pub activation: Activation,
    dtype: DType,
    channel_dtype: DType,
}

pub struct PlacedEpilogue {
    pub raw: Box<tenon_epilogue>,
    pub scale: Option<Placed>,
    pub bias: Option<Placed>,
    pub residual: Option<Placed>,
}

impl EpilogueValues {
    pub fn apply(&self, sums: &Array) -> Array {
        let inner: usize = sums.shape[2..].iter().product();
        Array::from_fn(&sums.shape, |flat| {
            let channel = flat / inner % sums.shape[1];
            let part = |array: &Option<Array>, index: usize, absent| {
                array.as_ref().map_or(absent, |array| array.values[index])
            };
            let x = part(&self.scale, channel, 1.0) * sums.values[flat]
                + part(&self.bias, channel, 0.0)
                + part(&self.residual, flat, 0.0);
            match self.activation {
                Activation::Relu if x < 0.0 => 0.0,
                Activation::LeakyRelu(slope) if x < 0.0 => slope * x,
                Activation::Selu if x < 0.0 => 1.0507009873554805 * 1.6732632423543772 * x.exp_m1(),
                Activation::Selu => 1.0507009873554805 * x,
                Activation::Silu => x / (1.0 + (-x).exp()),
                _ => x,
            }
        })
    }

    pub fn place(&self, device: Device, arrangement: Arrangement) -> PlacedEpilogue {
        let place =
            |array: &Option<Array>, dtype| array.as_ref().map(|array| Placed::new(array, dtype, device, arrangement));
        let (scale, bias) = (place(&self.scale, self.channel_dtype), place(&self.bias, self.channel_dtype));
        let (residual, (activation, negative_slope)) = (place(&self.residual, self.dtype), self.activation.to_abi());
        let raw = Box::new(tenon_epilogue {
            scale: Placed::optional(&scale),
            bias: Placed::optional(&bias),
            residual: Placed::optional(&residual),
            activation,
            negative_slope,
            ..tenon_epilogue::new()
        });
        PlacedEpilogue { raw, scale, bias, residual }
    }
}
