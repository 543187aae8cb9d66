//! The network's one operator of its own; see `kernels/network/pointwise.cu`.

use std::f32::consts::FRAC_1_SQRT_2;

use tenon_core::abi::*;
use tenon_core::cpu::Floats;
use tenon_core::memory::Operands;
use tenon_core::{Device, Exec, Layout, OnCpu, Problem, Result, Tensor, Workspace};
use tenon_cuda::params::AnyFloats;
use tenon_cuda::{Gpu, Launch, Limits, OnGpu};

use crate::params::*;

pub mod kernels {
    #[allow(unused_imports)]
    use tenon_cuda::{Family, Image, Kernel, Module};
    include!(concat!(env!("OUT_DIR"), "/kernels.rs"));
}

impl Function {
    pub const NONE: Self = Self::plain(FUNCTION_NONE);

    pub const fn plain(code: i32) -> Self {
        Self { code, constants: [0.0; 2] }
    }

    /// Its `TENON_ACTIVATION_*` value, if a convolution can finish with it.
    pub fn in_epilogue(self) -> Option<i32> {
        match self.code {
            FUNCTION_NONE => Some(TENON_ACTIVATION_NONE),
            FUNCTION_RELU => Some(TENON_ACTIVATION_RELU),
            FUNCTION_LEAKY_RELU => Some(TENON_ACTIVATION_LEAKY_RELU),
            FUNCTION_SELU => Some(TENON_ACTIVATION_SELU),
            FUNCTION_SILU => Some(TENON_ACTIVATION_SILU),
            _ => None,
        }
    }

    fn apply(self, x: f32) -> f32 {
        let [first, second] = self.constants;
        let softplus = || if x > 20.0 { x } else { x.exp().ln_1p() };
        match self.code {
            FUNCTION_RELU if x < 0.0 => 0.0,
            FUNCTION_LEAKY_RELU if x < 0.0 => x * first,
            FUNCTION_SELU => 1.050701 * if x < 0.0 { 1.6732632 * x.exp_m1() } else { x },
            FUNCTION_SILU => x / (1.0 + (-x).exp()),
            FUNCTION_SIGMOID => 1.0 / (1.0 + (-x).exp()),
            FUNCTION_TANH => x.tanh(),
            FUNCTION_GELU => x / 2.0 * (1.0 + libm::erff(x * FRAC_1_SQRT_2)),
            FUNCTION_GELU_BY_TANH => x / 2.0 * (1.0 + (0.7978846 * (x + 0.044715 * x * x * x)).tanh()),
            FUNCTION_ELU if x < 0.0 => first * x.exp_m1(),
            FUNCTION_CLIP if x < first => first,
            FUNCTION_CLIP if x > second => second,
            FUNCTION_HARD_SWISH => x * (x + 3.0).clamp(0.0, 6.0) / 6.0,
            FUNCTION_SOFTPLUS => softplus(),
            FUNCTION_MISH => x * softplus().tanh(),
            _ => x,
        }
    }
}

/// The graph has checked it: the tensors have one shape of 2 to 6 axes, and `scale` and `bias` come only with 2.
#[derive(Clone, Copy)]
pub struct Pointwise {
    pub input: Tensor,
    pub output: Tensor,
    /// Contiguous float32.
    pub scale: Option<Tensor>,
    pub bias: Option<Tensor>,
    pub residual: Option<Tensor>,
    pub function: Function,
}

impl Pointwise {
    pub fn copy(input: &Tensor, output: &Tensor) -> Self {
        Self { input: *input, output: *output, scale: None, bias: None, residual: None, function: Function::NONE }
    }

    /// One run of the last axis.
    fn line(&self, line: usize) {
        const PIECE: usize = 256;
        let (&length, outer) = self.output.shape().split_last().expect("there are two axes at least");
        let start = |tensor: &Tensor| {
            let axes = outer.iter().zip(tensor.strides()).rev();
            axes.fold((line, 0), |(rest, at), (size, stride)| (rest / size, at + (rest % size) as isize * stride)).1
        };
        let (mut values, mut others) = ([0f32; PIECE], [0f32; PIECE]);
        for first in (0..length).step_by(PIECE) {
            let values = &mut values[..PIECE.min(length - first)];
            let place = |tensor: &Tensor| {
                let stride = tensor.strides()[tensor.shape().len() - 1];
                (first as isize * stride + if tensor.shape().len() > 1 { start(tensor) } else { 0 }, stride)
            };
            let (at, stride) = place(&self.input);
            Floats::new(&self.input).read(at, stride, values);
            for (operand, multiplies) in [(&self.scale, true), (&self.bias, false), (&self.residual, false)] {
                let Some(operand) = operand else { continue };
                let (at, stride) = place(operand);
                Floats::new(operand).read(at, stride, &mut others[..values.len()]);
                for (value, other) in values.iter_mut().zip(&others) {
                    *value = if multiplies { *value * other } else { *value + other };
                }
            }
            if self.function != Function::NONE {
                values.iter_mut().for_each(|value| *value = self.function.apply(*value));
            }
            let (at, stride) = place(&self.output);
            Floats::new(&self.output).write(at, stride, values);
        }
    }
}

impl Problem for Pointwise {
    type Args = Self;
    const NAME: &str = "network_pointwise";

    unsafe fn check(args: *const Self) -> Result<Self> {
        // SAFETY: the caller's promise.
        Ok(unsafe { *args })
    }

    fn device(&self) -> Device {
        self.output.device
    }

    fn operands(&self) -> Operands<'_> {
        let optional = [&self.scale, &self.bias, &self.residual].into_iter().flatten();
        Operands::default().reading([&self.input]).reading(optional).writing([&self.output])
    }
}

impl OnCpu for Pointwise {
    type Plan = ();

    fn plan(&self, _: &Exec, _: &mut Layout) -> Result<()> {
        Ok(())
    }

    fn run(&self, exec: &Exec, (): &(), _: &mut Workspace) -> Result<()> {
        const LINES: usize = 256;
        let lines = self.output.count() / self.output.shape().last().map_or(1, |&length| length.max(1));
        exec.threads.for_work(16 * self.output.count()).for_each((0..lines).step_by(LINES), |first| {
            (first..lines.min(first + LINES)).for_each(|line| self.line(line))
        })
    }
}

impl OnGpu for Pointwise {
    type Plan = ();

    fn plan(&self, _: &Exec, _: &Limits, _: &mut Layout) -> Result<()> {
        Ok(())
    }

    fn run(&self, gpu: &Gpu, _: &Exec, (): &(), _: &Workspace) -> Result<()> {
        let (shape, address) = (self.output.shape(), |tensor: Option<Tensor>| tensor.map_or(0, |t| t.address()) as _);
        let params = PointwiseParams {
            input: AnyFloats::new(&self.input),
            residual: AnyFloats::optional(&self.residual),
            output: AnyFloats::new(&self.output),
            scale: address(self.scale),
            bias: address(self.bias),
            count: self.output.count() as i64,
            sizes: std::array::from_fn(|axis| shape.get(axis).map_or(1, |&size| size as u32)),
            rank: shape.len() as u32,
            function: self.function,
        };
        gpu.launch(&kernels::POINTWISE, Launch::striding(self.output.count()), &params)
    }
}
