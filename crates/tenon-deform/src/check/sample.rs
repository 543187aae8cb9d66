//! Sampling at points.

use tenon_core::Problem;
use tenon_core::ffi::read_struct;
use tenon_core::memory::Operands;
use tenon_core::{DType, Device, Result, Tensor, require, supported};

use crate::ffi::{tenon_deform_sample_args, tenon_deform_sample_backward_args};

pub struct Sample {
    pub input: Tensor,
    pub points: Tensor,
    /// In a backward call, the incoming gradient.
    pub output: Tensor,
    pub patch: [usize; 2],
}

impl Sample {
    /// # Safety
    /// As for [`Problem::check`].
    unsafe fn with_output(args: &tenon_deform_sample_args, output: Tensor) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (input, points) = unsafe { (Tensor::read("input", args.input)?, Tensor::read("points", args.points)?) };
        let ([batch, channels, _, _], [_, count, _]) = (input.sizes("[N, C, H, W]")?, points.sizes("[N, P, 2]")?);
        input.expect_float()?;
        points.expect_shape(&[batch, count, 2], "an (x, y) for each point of each image")?;
        let mut sample = Self { input, points, output, patch: [1, 1] };
        if sample.is_bilinear() {
            points.expect_like_or_float32(&input)?
        } else {
            points.expect_on_device_of(&input)?
        }
        if let [_, _, _, height, width] = *output.shape() {
            sample.patch = [height, width];
        }
        let [height, width] = sample.patch;
        output.expect_beside(
            &[batch, count, channels, height, width][..if output.shape().len() == 5 { 5 } else { 3 }],
            input.dtype,
            &input,
        )?;
        supported!(
            [channels, count, height * width].iter().all(|&size| size <= i32::MAX as usize),
            "there are {channels} channels, {count} points and {height} by {width} pixels a patch; the limit for each is 2^31 - 1"
        );
        Ok(sample)
    }

    pub fn is_bilinear(&self) -> bool {
        !matches!(self.points.dtype, DType::I32 | DType::I64)
    }
}

impl Problem for Sample {
    type Args = tenon_deform_sample_args;
    const NAME: &'static str = "deform_sample";

    unsafe fn check(args: *const Self::Args) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            read_struct("args", args).and_then(|args| Self::with_output(&args, Tensor::read("output", args.output)?))
        }
    }

    fn device(&self) -> Device {
        self.input.device
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().reading([&self.input, &self.points]).writing([&self.output])
    }
}

pub struct SampleBackward {
    pub forward: Sample,
    pub grad_input: Option<Tensor>,
    pub grad_points: Option<Tensor>,
}

impl Problem for SampleBackward {
    type Args = tenon_deform_sample_backward_args;
    const NAME: &'static str = "deform_sample_backward";

    unsafe fn check(args: *const Self::Args) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (forward, grad_input, grad_points) = unsafe {
            let args = read_struct("args", args)?;
            (
                Sample::with_output(
                    &read_struct("args.forward", args.forward)?,
                    Tensor::read("grad_output", args.grad_output)?,
                )?,
                Tensor::read_optional("grad_input", args.grad_input)?,
                Tensor::read_optional("grad_points", args.grad_points)?,
            )
        };
        require!(
            grad_points.is_none() || forward.is_bilinear(),
            "grad_points is given, but points is {}, which has no gradient",
            forward.points.dtype
        );
        grad_input.iter().try_for_each(|gradient| gradient.expect_gradient_of(&forward.input))?;
        grad_points.iter().try_for_each(|gradient| gradient.expect_gradient_of(&forward.points))?;
        Ok(Self { forward, grad_input, grad_points })
    }

    fn device(&self) -> Device {
        self.forward.input.device
    }

    fn operands(&self) -> Operands<'_> {
        let Sample { input, points, output, .. } = &self.forward;
        Operands::default().reading([input, points, output]).writing(&self.grad_input).writing(&self.grad_points)
    }
}
