//! The path that every export takes: unpack and check, plan, admit the memory, run.

use tenon_core::abi::{tenon_device, tenon_error, tenon_exec, tenon_status};
use tenon_core::ffi::{guard, write_result};
use tenon_core::memory::Operands;
use tenon_core::{Device, Exec, Layout, Result, Workspace};

use crate::{Gpu, Limits};

/// A call's arguments, known to make sense.
pub trait Problem: Sized {
    type Args;
    /// What its messages start with.
    const NAME: &'static str;

    /// # Safety
    /// `args` is null or readable, and its tensors are as `Tensor::read` requires.
    unsafe fn read(args: *const Self::Args) -> Result<Self>;
    fn device(&self) -> Device;
    fn operands(&self) -> Operands<'_>;
}

pub trait OnCpu: Problem {
    type Plan;
    fn plan(&self, exec: &Exec, layout: &mut Layout) -> Result<Self::Plan>;
    fn run(&self, exec: &Exec, plan: &Self::Plan, workspace: &mut Workspace) -> Result<()>;
}

pub trait OnGpu: Problem {
    type Plan;
    /// Makes no CUDA call.
    fn plan(&self, exec: &Exec, limits: &Limits, layout: &mut Layout) -> Result<Self::Plan>;
    fn run(&self, gpu: &Gpu, exec: &Exec, plan: &Self::Plan, workspace: &Workspace) -> Result<()>;
}

pub fn run_on_cpu<P: OnCpu>(problem: &P, exec: &Exec, plan: &P::Plan, layout: &Layout) -> Result<()> {
    problem.run(exec, plan, &mut problem.operands().admit(exec, layout.bytes())?)
}

pub fn run_on_gpu<P: OnGpu>(problem: &P, ordinal: i32, exec: &Exec, plan: &P::Plan, layout: &Layout) -> Result<()> {
    let operands = problem.operands();
    let workspace = operands.admit(exec, layout.bytes())?;
    Gpu::with(ordinal, exec, |gpu| {
        gpu.expect_reachable(operands.all(), workspace.start())?;
        problem.run(gpu, exec, plan, &workspace)
    })
}

pub fn run<P: OnCpu + OnGpu>(problem: &P, exec: &Exec) -> Result<()> {
    let mut layout = Layout::default();
    match problem.device() {
        Device::Cpu => run_on_cpu(problem, exec, &OnCpu::plan(problem, exec, &mut layout)?, &layout),
        Device::Cuda(ordinal) => {
            let plan = OnGpu::plan(problem, exec, &Limits::of(ordinal, exec)?, &mut layout)?;
            run_on_gpu(problem, ordinal, exec, &plan, &layout)
        }
    }
}

fn workspace_bytes<P: OnCpu + OnGpu>(problem: &P, exec: &Exec) -> Result<usize> {
    let mut layout = Layout::default();
    match problem.device() {
        Device::Cpu => OnCpu::plan(problem, exec, &mut layout).map(drop)?,
        Device::Cuda(ordinal) => OnGpu::plan(problem, exec, &Limits::of(ordinal, exec)?, &mut layout).map(drop)?,
    }
    Ok(layout.bytes())
}

/// The body of a `_workspace` export.
///
/// # Safety
/// The pointers are a C caller's.
pub unsafe fn query<P: OnCpu + OnGpu>(
    exec: *const tenon_exec,
    args: *const P::Args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the caller's promise.
    unsafe {
        guard(P::NAME, error, || {
            let (exec, problem) = (Exec::read(exec)?, P::read(args)?);
            write_result("bytes", bytes, workspace_bytes(&problem, &exec)?)
        })
    }
}

/// The body of a compute export.
///
/// # Safety
/// The pointers are a C caller's.
pub unsafe fn execute<P: OnCpu + OnGpu>(
    exec: *const tenon_exec,
    args: *const P::Args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the caller's promise.
    unsafe { guard(P::NAME, error, || Exec::read(exec).and_then(|exec| run(&P::read(args)?, &exec))) }
}

/// The body of a `_prepare` export.
///
/// # Safety
/// The pointers are a C caller's.
pub unsafe fn prepare(
    exec: *const tenon_exec,
    device: tenon_device,
    error: *mut tenon_error,
    load: fn(&Gpu) -> Result<()>,
) -> tenon_status {
    // SAFETY: the caller's promise.
    unsafe {
        guard("prepare", error, || match (Exec::read(exec)?, Device::from_abi("device", device)?) {
            (_, Device::Cpu) => Ok(()),
            (exec, Device::Cuda(ordinal)) => Gpu::with(ordinal, &exec, load),
        })
    }
}
