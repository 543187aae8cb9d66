//! A convolution's weights as [group][output][tap][channel], whatever their strides.

use crate::Tensor;

#[derive(Clone, Copy, Debug)]
pub struct Weights {
    pub tensor: Tensor,
    pub groups: usize,
    pub group_outputs: usize,
    pub group_channels: usize,
    /// With leading sizes of 1.
    pub kernel: [usize; 4],
    /// The element offset of the first weight.
    pub origin: isize,
    pub group_stride: isize,
    pub output_stride: isize,
    pub tap_strides: [isize; 4],
    pub channel_stride: isize,
}

impl Weights {
    /// The output channels are axis 0, and every other axis but `channel_axis` is the kernel's.
    pub fn new(tensor: Tensor, groups: usize, channel_axis: usize) -> Self {
        let (shape, strides) = (tensor.shape(), tensor.strides());
        let (mut kernel, mut tap_strides, group_outputs) = ([1; 4], [0; 4], shape[0] / groups);
        for (slot, axis) in (0..4).rev().zip((1..shape.len()).rev().filter(|&axis| axis != channel_axis)) {
            (kernel[slot], tap_strides[slot]) = (shape[axis], strides[axis]);
        }
        Self {
            groups,
            group_outputs,
            group_channels: shape[channel_axis],
            kernel,
            origin: 0,
            group_stride: group_outputs as isize * strides[0],
            output_stride: strides[0],
            tap_strides,
            channel_stride: strides[channel_axis],
            tensor,
        }
    }

    pub fn taps(&self) -> usize {
        self.kernel.iter().product()
    }

    /// Each output channel reads only the input channel of the same number, so there is no matrix product.
    pub fn is_channelwise(&self) -> bool {
        self.group_channels == 1 && self.group_outputs == 1
    }

    /// The element offset of an output's first channel at one tap.
    pub fn offset(&self, group: usize, output: usize, mut tap: usize) -> isize {
        let mut offset = self.origin + group as isize * self.group_stride + output as isize * self.output_stride;
        for (size, stride) in self.kernel.iter().zip(self.tap_strides).rev() {
            (offset, tap) = (offset + (tap % size) as isize * stride, tap / size);
        }
        offset
    }

    /// With each group's outputs and channels exchanged, as the input's gradient needs them.
    pub fn transposed(self) -> Self {
        Self {
            group_outputs: self.group_channels,
            group_channels: self.group_outputs,
            output_stride: self.channel_stride,
            channel_stride: self.output_stride,
            ..self
        }
    }

    /// With the taps in reverse order.
    pub fn mirrored(self) -> Self {
        Self { origin: self.offset(0, 0, self.taps() - 1), tap_strides: self.tap_strides.map(|stride| -stride), ..self }
    }
}
