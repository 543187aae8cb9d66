//! The epilogue on the CPU.

use super::{Floats, Real};
use crate::{Activation, Epilogue, Tensor};

const SELU_SCALE: f64 = 1.050_700_987_355_480_5;
const SELU_ALPHA: f64 = 1.673_263_242_354_377_2;

/// How many values of an operand are converted at a time.
const BATCH: usize = 64;

/// A tensor with its strides along the position axes and the channel axis.
#[derive(Clone, Copy)]
struct Operand {
    values: Floats,
    position_strides: [isize; 3],
    channel_stride: isize,
}

impl Operand {
    fn per_channel(tensor: &Tensor) -> Self {
        Self { values: Floats::new(tensor), position_strides: [0; 3], channel_stride: tensor.strides()[0] }
    }

    fn like_output(tensor: &Tensor) -> Self {
        let [first, channel_stride, second, third] = tensor.stride_array();
        Self { values: Floats::new(tensor), position_strides: [first, second, third], channel_stride }
    }

    #[inline(always)]
    fn offset(&self, position: [usize; 3], channel: usize) -> isize {
        let along = |axis: usize| position[axis] as isize * self.position_strides[axis];
        along(0) + along(1) + along(2) + channel as isize * self.channel_stride
    }

    #[inline(always)]
    fn combine<R: Real>(&self, position: [usize; 3], channel: usize, sums: &mut [R], with: impl Fn(R, R) -> R) {
        let mut values = [R::ZERO; BATCH];
        for (index, sums) in sums.chunks_mut(BATCH).enumerate() {
            let values = &mut values[..sums.len()];
            self.values.read(self.offset(position, channel + index * BATCH), self.channel_stride, values);
            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum = with(*sum, *value));
        }
    }
}

/// Applies an epilogue to sums and stores them in an output whose channels are its axis 1.
pub struct Finisher {
    scale: Option<Operand>,
    bias: Option<Operand>,
    residual: Option<Operand>,
    activation: Activation,
    output: Operand,
}

impl Finisher {
    pub fn new(epilogue: &Epilogue, output: &Tensor) -> Self {
        Self {
            scale: epilogue.scale.as_ref().map(Operand::per_channel),
            bias: epilogue.bias.as_ref().map(Operand::per_channel),
            residual: epilogue.residual.as_ref().map(Operand::like_output),
            activation: epilogue.activation,
            output: Operand::like_output(output),
        }
    }

    /// Finishes the channels from `channel` on at one `position`, which indexes axes 0, 2 and 3.
    #[inline(always)]
    pub fn finish<R: Real>(&self, position: [usize; 3], channel: usize, sums: &mut [R]) {
        self.apply(position, channel, sums);
        self.output.values.write(self.output.offset(position, channel), self.output.channel_stride, sums);
    }

    /// Stores zeros in place of results.
    pub fn clear(&self, position: [usize; 3], channels: usize) {
        for channel in (0..channels).step_by(BATCH) {
            let zeros = &[0.0f32; BATCH][..BATCH.min(channels - channel)];
            self.output.values.write(self.output.offset(position, channel), self.output.channel_stride, zeros);
        }
    }

    /// Like [`Self::finish`] for `count` positions along axis 3, whose sums start `pitch` apart.
    #[inline(always)]
    pub fn finish_run<R: Real>(
        &self,
        first: [usize; 3],
        count: usize,
        channels: std::ops::Range<usize>,
        sums: &mut [R],
        pitch: usize,
    ) {
        let position = |index: usize| [first[0], first[1], first[2] + index];
        let step = self.output.position_strides[2];
        if self.output.channel_stride == 1 || step != 1 {
            for index in 0..count {
                self.finish(position(index), channels.start, &mut sums[index * pitch..][..channels.len()]);
            }
            return;
        }
        // Storing a channel at a time keeps the writes adjacent.
        for index in 0..count {
            self.apply(position(index), channels.start, &mut sums[index * pitch..][..channels.len()]);
        }
        let Operand { values, channel_stride, .. } = self.output;
        values.write_turned(
            self.output.offset(first, channels.start),
            channel_stride,
            [count, channels.len()],
            sums,
            pitch,
        );
    }

    #[inline(always)]
    fn apply<R: Real>(&self, position: [usize; 3], channel: usize, sums: &mut [R]) {
        if let Some(scale) = &self.scale {
            scale.combine(position, channel, sums, |sum, scale| sum * scale);
        }
        for term in self.bias.iter().chain(&self.residual) {
            term.combine(position, channel, sums, |sum, term| sum + term);
        }
        activate(self.activation, sums);
    }
}

#[inline(always)]
pub fn activate<R: Real>(activation: Activation, values: &mut [R]) {
    let values = values.iter_mut();
    // Each comparison is false for NaN, which therefore passes through.
    match activation {
        Activation::None => {}
        Activation::Relu => values.for_each(|v| *v = if *v < R::ZERO { R::ZERO } else { *v }),
        Activation::LeakyRelu(slope) => {
            values.for_each(|v| *v = if *v < R::ZERO { *v * R::from_f64(slope) } else { *v })
        }
        Activation::Selu => {
            for v in values {
                *v = R::from_f64(SELU_SCALE) * if *v < R::ZERO { R::from_f64(SELU_ALPHA) * v.exp_m1() } else { *v };
            }
        }
        Activation::Silu => values.for_each(|v| *v = *v / (R::ONE + (-*v).exp())),
    }
}
