//! A checked `tenon_epilogue`.

use crate::abi::*;
use crate::ffi::read_struct;
use crate::{Error, Result, Tensor, require};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Activation {
    #[default]
    None,
    Relu,
    LeakyRelu(f64),
    Selu,
    Silu,
}

impl Activation {
    /// The `TENON_ACTIVATION_*` value and the negative slope.
    pub fn to_abi(self) -> (i32, f64) {
        match self {
            Self::None => (TENON_ACTIVATION_NONE, 0.0),
            Self::Relu => (TENON_ACTIVATION_RELU, 0.0),
            Self::LeakyRelu(slope) => (TENON_ACTIVATION_LEAKY_RELU, slope),
            Self::Selu => (TENON_ACTIVATION_SELU, 0.0),
            Self::Silu => (TENON_ACTIVATION_SILU, 0.0),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Epilogue {
    pub scale: Option<Tensor>,
    pub bias: Option<Tensor>,
    pub residual: Option<Tensor>,
    pub activation: Activation,
}

impl Epilogue {
    /// Null means no epilogue.
    ///
    /// # Safety
    /// `raw` is null or readable, and its tensors are as [`Tensor::read`] requires.
    pub unsafe fn read(raw: *const tenon_epilogue) -> Result<Self> {
        if raw.is_null() {
            return Ok(Self::default());
        }
        // SAFETY: the caller's promise.
        let raw = unsafe { read_struct("epilogue", raw) }?;
        require!(raw.reserved == 0, "epilogue.reserved is {}; it must be 0", raw.reserved);
        let slope = raw.negative_slope;
        require!(slope.is_finite(), "epilogue.negative_slope is {slope}; it must be finite");
        let activation = match raw.activation {
            TENON_ACTIVATION_NONE => Activation::None,
            TENON_ACTIVATION_RELU => Activation::Relu,
            TENON_ACTIVATION_LEAKY_RELU => Activation::LeakyRelu(slope),
            TENON_ACTIVATION_SELU => Activation::Selu,
            TENON_ACTIVATION_SILU => Activation::Silu,
            other => {
                let message = format!("epilogue.activation is {other}; it must be a TENON_ACTIVATION_* value, 0 to 4");
                return Err(Error::Unsupported(message));
            }
        };
        // SAFETY: the caller's promise.
        unsafe {
            Ok(Self {
                scale: Tensor::read_optional("scale", raw.scale)?,
                bias: Tensor::read_optional("bias", raw.bias)?,
                residual: Tensor::read_optional("residual", raw.residual)?,
                activation,
            })
        }
    }

    /// Checks the parts against an output whose channels are its axis 1.
    pub fn check(&self, output: &Tensor) -> Result<()> {
        self.per_channel().try_for_each(|tensor| tensor.expect_per_channel(output))?;
        if let Some(residual) = &self.residual {
            residual.expect_shape(output.shape(), "the output's shape")?;
            residual.expect_like(output)?;
        }
        Ok(())
    }

    pub fn per_channel(&self) -> impl Iterator<Item = &Tensor> {
        self.scale.iter().chain(&self.bias)
    }
}
