//! The launches of each GPU route.

mod columns;
mod packed;
pub mod params;

use tenon_core::{Exec, Result, Workspace};
use tenon_cuda::Gpu;

use crate::check::Conv;
use crate::plan::Work;

pub(crate) mod kernels {
    use tenon_cuda::{Image, Module};
    include!(concat!(env!("OUT_DIR"), "/kernels.rs"));
}

pub(crate) fn forward(gpu: &Gpu, conv: &Conv, exec: &Exec, work: &Work, workspace: &Workspace) -> Result<()> {
    match work {
        Work::Packed(work) => packed::forward(gpu, conv, work, workspace),
        Work::Columns(work) => columns::forward(gpu, conv, exec, work, workspace),
        Work::Nothing | Work::Cpu(_) => unreachable!("not a GPU plan"),
    }
}
