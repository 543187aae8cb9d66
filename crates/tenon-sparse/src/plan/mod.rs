//! A convolution's route, tiles and workspace on each back end. Needs no GPU.

mod cpu;
mod cuda;
mod route;

pub(crate) use cpu::CpuPlan;
pub use cuda::*;
pub use route::*;
