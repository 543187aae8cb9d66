//! The GPU's side of the operator contract, and what an operator launches its kernels on.

use std::cell::RefCell;
use std::fmt::Debug;

use tenon_core::ffi::fault_point;
use tenon_core::{Exec, Layout, Problem, Result, Tensor, Workspace};

use crate::queue::Queue;
use crate::{Kernel, Launch, Limits, Module, cublas};

/// The twin of [`tenon_core::OnCpu`].
pub trait OnGpu: Problem {
    type Plan: Debug;

    /// Makes no CUDA call.
    fn plan(&self, exec: &Exec, limits: &Limits, layout: &mut Layout) -> Result<Self::Plan>;

    /// Fills the regions that the plan took from [`Layout::keep`].
    fn pack(&self, _: &Gpu, _: &Self::Plan, _: &Workspace) -> Result<()> {
        Ok(())
    }

    /// Packs too, unless [`Workspace::is_packed`], and may do that in a launch that it needs anyway.
    fn run(&self, gpu: &Gpu, exec: &Exec, plan: &Self::Plan, workspace: &Workspace) -> Result<()>;
}

enum Target<'a> {
    Device(&'a Queue),
    List(&'a RefCell<Vec<(String, Launch)>>),
}

pub struct Gpu<'a> {
    limits: Limits,
    target: Target<'a>,
}

impl Gpu<'_> {
    /// Runs `work` on GPU `ordinal` and the stream of `exec`, and leaves the thread's context as it was.
    pub fn with<T>(ordinal: i32, exec: &Exec, work: impl FnOnce(&Gpu) -> Result<T>) -> Result<T> {
        Queue::with(ordinal, exec, |queue| work(&Gpu { limits: queue.limits(), target: Target::Device(queue) }))
    }

    /// The kernels that `work` would launch on such a GPU without cuBLAS. Needs no driver.
    pub fn list(limits: Limits, work: impl FnOnce(&Gpu) -> Result<()>) -> Result<Vec<(String, Launch)>> {
        let launches = RefCell::default();
        work(&Gpu { limits, target: Target::List(&launches) })?;
        Ok(launches.into_inner())
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    pub(crate) fn queue(&self) -> Option<&Queue> {
        if let Target::Device(queue) = self.target { Some(queue) } else { None }
    }

    pub fn load(&self, modules: &[&Module]) -> Result<()> {
        self.queue().map_or(Ok(()), |queue| modules.iter().try_for_each(|module| module.load_all(queue)))
    }

    /// Loads the shared kernels, and makes this thread's cuBLAS handle if the flags allow one.
    pub fn prepare_products(&self) -> Result<()> {
        self.queue().and_then(cublas::Handle::of);
        self.load(crate::kernels::ALL)
    }

    /// Refuses memory that this GPU cannot reach, on which a kernel would fault and ruin the context.
    pub fn expect_reachable<'t>(
        &self,
        tensors: impl Iterator<Item = &'t Tensor>,
        workspace: Option<usize>,
    ) -> Result<()> {
        self.queue().map_or(Ok(()), |queue| queue.expect_reachable(tensors, workspace))
    }

    /// Queues a kernel. An empty launch does nothing. The memory that `params` points at must have been admitted.
    pub fn launch<P: Copy>(&self, kernel: &Kernel<P>, launch: Launch, params: &P) -> Result<()> {
        fault_point();
        match self.target {
            _ if launch.blocks.contains(&0) => {}
            Target::Device(queue) => queue.launch(kernel, launch, params)?,
            Target::List(launches) => launches.borrow_mut().push((kernel.name().into(), launch)),
        }
        Ok(())
    }
}
