//! The launches of each GPU route.

mod backward;
mod columns;
mod ordered;
mod packed;
mod points;
mod points_ordered;
mod scales;
mod spread;

use tenon_core::{Exec, Layout, Result, Workspace};
use tenon_cuda::OnGpu;
use tenon_cuda::{Gpu, Limits};

use crate::check::Conv;
use crate::plan::{Route, Work};
pub use backward::BackwardWork;
pub use points::PointSums;
pub use points_ordered::OrderedPoints;
pub use spread::SpreadRoute;

pub(crate) mod kernels {
    use tenon_cuda::{Family, Image, Kernel, Module};
    include!(concat!(env!("OUT_DIR"), "/kernels.rs"));
}

impl OnGpu for Conv {
    type Plan = Work;

    fn plan(&self, exec: &Exec, limits: &Limits, layout: &mut Layout) -> Result<Work> {
        let (shape, dtype) = (&self.shape, self.input.dtype);
        Work::new(shape, dtype, exec.allow_tf32, Route::choose(shape, dtype, exec.allow_tf32, limits), layout)
    }

    fn pack(&self, gpu: &Gpu, work: &Work, workspace: &Workspace) -> Result<()> {
        match work {
            Work::Nothing => Ok(()),
            Work::Packed(work) => packed::pack(gpu, self, work, workspace),
            Work::Columns(work) => crate::pack::cuda::matrix(gpu, self, work, workspace),
        }
    }

    fn run(&self, gpu: &Gpu, exec: &Exec, work: &Work, workspace: &Workspace) -> Result<()> {
        match work {
            Work::Nothing => Ok(()),
            Work::Packed(work) => packed::forward(gpu, self, work, workspace),
            Work::Columns(work) => columns::forward(gpu, self, exec, work, workspace),
        }
    }
}
