//! A convolution's gradients.

use tenon_core::Problem;
use tenon_core::ffi::read_struct;
use tenon_core::memory::Operands;
use tenon_core::{Device, Result, Tensor, Weights, require, supported};

use super::Conv;
use crate::ffi::tenon_deform_conv2d_backward_args;

#[derive(Clone, Copy, Debug)]
pub struct Backward {
    /// Its output is the incoming gradient.
    pub conv: Conv,
    pub input: Option<Tensor>,
    pub weight: Option<Tensor>,
    pub offset: Option<Tensor>,
    pub mask: Option<Tensor>,
    pub bias: Option<Tensor>,
}

/// Small groups are multiplied several at a time, as a band whose weights are zero between its groups. A pixel's
/// columns are [band][tap][channel], except on the GPU's tile route.
#[derive(Clone, Copy, Debug)]
pub struct Bands {
    pub count: usize,
    pub groups: usize,
    pub channels: usize,
    pub outputs: usize,
}

impl Backward {
    /// Of up to `channels` channels, or else of one group.
    pub fn bands(&self, channels: usize) -> Bands {
        let shape = &self.conv.shape;
        let most = channels / shape.group_channels();
        let groups = (1..=most).rfind(|&groups| shape.groups.is_multiple_of(groups)).unwrap_or(1);
        Bands {
            count: shape.groups / groups,
            groups,
            channels: groups * shape.group_channels(),
            outputs: groups * shape.group_output_channels(),
        }
    }

    pub fn weight_view(&self) -> Option<Weights> {
        self.weight.map(|weight| Weights::new(weight, self.conv.shape.groups, 1))
    }

    /// Whether anything needs the gradient of the samples.
    pub fn reaches_samples(&self) -> bool {
        self.input.is_some() || self.offset.is_some() || self.mask.is_some()
    }
}

impl Problem for Backward {
    type Args = tenon_deform_conv2d_backward_args;
    const NAME: &str = "deform_conv2d_backward";

    unsafe fn check(args: *const Self::Args) -> Result<Self> {
        // SAFETY: the caller's promise.
        let problem = unsafe {
            let args = read_struct("args", args)?;
            Self {
                conv: Conv::with_output(
                    &read_struct("forward", args.forward)?,
                    "grad_output",
                    args.grad_output,
                    std::ptr::null(),
                )?,
                input: Tensor::read_optional("grad_input", args.grad_input)?,
                weight: Tensor::read_optional("grad_weight", args.grad_weight)?,
                offset: Tensor::read_optional("grad_offset", args.grad_offset)?,
                mask: Tensor::read_optional("grad_mask", args.grad_mask)?,
                bias: Tensor::read_optional("grad_bias", args.grad_bias)?,
            }
        };
        let Self { conv, input, weight, offset, mask, bias } = &problem;
        require!(mask.is_none() || conv.mask.is_some(), "grad_mask is given, but the convolution has no mask");
        for (gradient, of) in [(input, Some(conv.input)), (offset, Some(conv.offset)), (mask, conv.mask)] {
            gradient.zip(of).map_or(Ok(()), |(gradient, of)| gradient.expect_gradient_of(&of))?;
        }
        weight.iter().try_for_each(|weight| weight.expect_gradient_of_weight(&conv.weight))?;
        bias.iter().try_for_each(|bias| bias.expect_per_channel(&conv.output))?;
        let widths = [conv.shape.channels.saturating_mul(conv.shape.taps()), conv.shape.output_channels];
        supported!(
            widths.iter().all(|&width| width < 1 << 30),
            "weight has shape {:?}; the limit is 2^30 outputs, and as many channels times taps",
            conv.weight.shape()
        );
        Ok(problem)
    }

    fn device(&self) -> Device {
        self.conv.device()
    }

    fn operands(&self) -> Operands<'_> {
        let conv = &self.conv;
        Operands::default()
            .reading([&conv.input, &conv.weight, &conv.offset, &conv.output])
            .reading(&conv.mask)
            .writing([&self.input, &self.weight, &self.offset, &self.mask, &self.bias].into_iter().flatten())
    }
}
