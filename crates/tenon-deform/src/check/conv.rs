//! A convolution and its sizes.

use tenon_core::Problem;
use tenon_core::abi::{tenon_epilogue, tenon_tensor};
use tenon_core::ffi::read_struct;
use tenon_core::memory::Operands;
use tenon_core::{Device, Epilogue, Result, Tensor, Weights, gcd, require, supported};

use crate::ffi::tenon_deform_conv2d_args;

/// Keeps every pixel position, and its sum with an offset, inside 64 bits.
const MAX_PARAMETER: i64 = 1 << 48;

/// The sizes of a convolution. Pairs are (height, width).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub batch: usize,
    pub channels: usize,
    pub output_channels: usize,
    pub groups: usize,
    pub offset_groups: usize,
    pub input: [usize; 2],
    pub output: [usize; 2],
    pub kernel: [usize; 2],
    pub stride: [usize; 2],
    /// Above and to the left. Padding on the other sides only shows in `output`.
    pub pad: [usize; 2],
    pub dilation: [usize; 2],
}

impl Shape {
    pub fn taps(&self) -> usize {
        self.kernel[0] * self.kernel[1]
    }

    /// The farthest row or column that the padded input has, or that a window reaches.
    pub fn largest_extent(&self) -> usize {
        let along = |axis: usize| {
            let reach = self.output[axis] * self.stride[axis] + self.kernel[axis] * self.dilation[axis];
            reach.max(self.input[axis] + self.pad[axis])
        };
        along(0).max(along(1))
    }

    pub fn image_pixels(&self) -> usize {
        self.output[0] * self.output[1]
    }

    pub fn group_channels(&self) -> usize {
        self.channels / self.groups
    }

    pub fn group_output_channels(&self) -> usize {
        self.output_channels / self.groups
    }

    pub fn offset_group_channels(&self) -> usize {
        self.channels / self.offset_groups
    }

    pub fn is_depthwise(&self) -> bool {
        self.group_channels() == 1
    }

    /// Aligned runs of this many channels lie in one weight group and one offset group.
    pub fn segment_channels(&self) -> usize {
        gcd(self.group_channels(), self.offset_group_channels())
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Conv {
    pub shape: Shape,
    pub input: Tensor,
    pub weight: Tensor,
    pub offset: Tensor,
    pub mask: Option<Tensor>,
    pub output: Tensor,
    pub epilogue: Epilogue,
}

impl Problem for Conv {
    type Args = tenon_deform_conv2d_args;
    const NAME: &str = "deform_conv2d";

    unsafe fn check(args: *const Self::Args) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let args = read_struct("args", args)?;
            Self::with_output(&args, "output", args.output, args.epilogue)
        }
    }

    fn device(&self) -> Device {
        self.input.device
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .reading([&self.input, &self.weight, &self.offset])
            .reading(&self.mask)
            .finishing(&self.epilogue, &self.output)
    }
}

impl Conv {
    /// # Safety
    /// As for [`Problem::check`].
    pub(super) unsafe fn with_output(
        args: &tenon_deform_conv2d_args,
        name: &'static str,
        output: *const tenon_tensor,
        epilogue: *const tenon_epilogue,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let conv = unsafe {
            let (input, weight) = (Tensor::read("input", args.input)?, Tensor::read("weight", args.weight)?);
            Self {
                shape: shape_of(args, &input, &weight)?,
                input,
                weight,
                offset: Tensor::read("offset", args.offset)?,
                mask: Tensor::read_optional("mask", args.mask)?.filter(|mask| !matches!(mask.shape(), [_, 0 | 1])),
                output: Tensor::read(name, output)?,
                epilogue: Epilogue::read(epilogue)?,
            }
        };
        conv.check_tensors().map(|()| conv)
    }

    pub fn weights(&self) -> Weights {
        Weights::new(self.weight, self.shape.groups, 1)
    }

    fn check_tensors(&self) -> Result<()> {
        let Shape { batch, output_channels, offset_groups, output: [height, width], kernel: [kh, kw], .. } = self.shape;
        self.input.expect_float()?;
        self.weight.expect_like(&self.input)?;

        let [_, offset_channels, ..] = self.offset.sizes::<4>("[N, 2 * offset_groups * kh * kw, Ho, Wo]")?;
        let per_group = 2 * self.shape.taps();
        require!(
            offset_channels > 0 && offset_channels.is_multiple_of(per_group),
            "offset has {offset_channels} channels; a {kh}x{kw} kernel needs a positive multiple of {per_group}"
        );
        require!(
            offset_channels / per_group == offset_groups,
            "offset has {offset_channels} channels; a {kh}x{kw} kernel needs {per_group} for each of the {offset_groups} offset_groups"
        );
        self.offset
            .expect_shape(&[batch, offset_channels, height, width], "with the input's batch and the output's size")?;
        self.offset.expect_like_or_float32(&self.input)?;
        if let Some(mask) = &self.mask {
            mask.expect_shape(
                &[batch, offset_channels / 2, height, width],
                "the offset's shape with half its channels",
            )?;
            mask.expect_like_or_float32(&self.input)?;
        }
        let reason = "given the input, weight, stride, padding and dilation";
        self.output.expect_shape(&[batch, output_channels, height, width], reason)?;
        self.output.expect_like(&self.input)?;
        self.epilogue.check(&self.output)
    }
}

fn shape_of(args: &tenon_deform_conv2d_args, input: &Tensor, weight: &Tensor) -> Result<Shape> {
    let pair = |name: &str, values: [i64; 2], least: i64| {
        require!(values.iter().all(|&value| value >= least), "{name} is {values:?}; each must be at least {least}");
        supported!(values.iter().all(|&value| value <= MAX_PARAMETER), "{name} is {values:?}; the limit is 2^48");
        Ok(values.map(|value| value as usize))
    };
    let (stride, dilation) = (pair("stride", args.stride, 1)?, pair("dilation", args.dilation, 1)?);
    let (pad, pad_end) = (pair("pad_begin", args.pad_begin, 0)?, pair("pad_end", args.pad_end, 0)?);
    require!(args.groups >= 1, "groups is {}; it must be at least 1", args.groups);
    require!(args.offset_groups >= 1, "offset_groups is {}; it must be at least 1", args.offset_groups);
    let (groups, offset_groups) = (args.groups as usize, args.offset_groups as usize);

    let [batch, channels, height, width] = input.sizes("[N, C, H, W]")?;
    let [output_channels, group_channels, kh, kw] = weight.sizes("[Co, C / groups, kh, kw]")?;
    require!(channels > 0, "input has 0 channels; it needs at least 1");
    require!(kh > 0 && kw > 0, "weight has a {kh}x{kw} kernel; each side must be at least 1");
    require!(
        group_channels.checked_mul(groups) == Some(channels),
        "input has {channels} channels; it must have groups ({groups}) times the weight's {group_channels}"
    );
    require!(
        output_channels.is_multiple_of(groups),
        "weight has {output_channels} output channels; groups ({groups}) must divide them"
    );
    require!(
        channels.is_multiple_of(offset_groups),
        "input has {channels} channels; offset_groups ({offset_groups}) must divide them"
    );

    let (input, kernel) = ([height, width], [kh, kw]);
    let output_size = |axis: usize| {
        let padded = (input[axis] + pad[axis] + pad_end[axis]) as i128;
        let window = dilation[axis] as i128 * (kernel[axis] as i128 - 1) + 1;
        // Truncating toward zero, as torchvision does, accepts a window that overhangs by less than the stride.
        let size = (padded - window) / stride[axis] as i128 + 1;
        require!(
            size >= 1,
            "input has a padded {} of {padded}; the dilated kernel needs {window}",
            ["height", "width"][axis]
        );
        Ok(size as usize)
    };
    let output = [output_size(0)?, output_size(1)?];
    Ok(Shape { batch, channels, output_channels, groups, offset_groups, input, output, kernel, stride, pad, dilation })
}
