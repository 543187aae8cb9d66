//! A convolution's route, tiles and workspace on each back end. Needs no GPU.

mod cpu;
mod cuda;

pub use cpu::CpuWork;
pub(crate) use cpu::MAX_TILE_PIXELS;
pub use cuda::*;
