//! A convolution's route, tiles and workspace on each back end. Needs no GPU.

mod cpu;
mod cuda;
mod fused;

pub use cpu::CpuWork;
pub(crate) use cpu::MAX_TILE_PIXELS;
pub use cuda::*;
pub use fused::{FusedForm, fused_widths};
