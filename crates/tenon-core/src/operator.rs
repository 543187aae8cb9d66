//! The operator contract: check, plan, pack, run. `tenon_cuda::OnGpu` is the twin of [`OnCpu`], and
//! `tenon_runtime::Plan` drives both.

use std::fmt::Debug;

use crate::memory::Operands;
use crate::{Device, Exec, Layout, Result, Workspace};

/// A call's arguments, known to make sense.
pub trait Problem: Sized {
    type Args;
    /// What its messages start with.
    const NAME: &'static str;

    /// # Safety
    /// `args` is null or readable, and its tensors are as `Tensor::read` requires.
    unsafe fn check(args: *const Self::Args) -> Result<Self>;
    fn device(&self) -> Device;
    fn operands(&self) -> Operands<'_>;
}

pub trait OnCpu: Problem {
    type Plan: Debug;

    /// Looks at no value, and at addresses only if [`Exec::allocates_workspace`].
    fn plan(&self, exec: &Exec, layout: &mut Layout) -> Result<Self::Plan>;

    /// Fills the regions that the plan took from [`Layout::keep`].
    fn pack(&self, _: &Exec, _: &Self::Plan, _: &mut Workspace) -> Result<()> {
        Ok(())
    }

    /// Packs too, unless [`Workspace::is_packed`].
    fn run(&self, exec: &Exec, plan: &Self::Plan, workspace: &mut Workspace) -> Result<()>;
}
