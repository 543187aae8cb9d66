//! A convolution's route, tiles and workspace on each back end. Needs no GPU.

mod cpu;
mod cuda;

pub(crate) use cpu::CpuPlan;
pub use cuda::*;
