//! `libtenon_deform.so`. A call flows one way: `ffi`, `check`, `plan`, then `cpu` or `cuda`.
//!
//! The product is the C ABI. The Rust items are public for tests, which force each route in turn.

pub mod check;
pub mod cpu;
pub mod cuda;
pub mod ffi;
pub mod plan;

use tenon_core::{Device, Exec, Result};
use tenon_cuda::{Gpu, Limits};

use check::Conv;
use plan::{Plan, Route};

/// The plan that the C calls use.
pub fn plan(conv: &Conv, exec: &Exec) -> Result<Plan> {
    let route = match conv.input.device {
        Device::Cpu => Route::Cpu,
        Device::Cuda(ordinal) => Route::choose(&conv.shape, conv.input.dtype, exec.allow_tf32, &Limits::of(ordinal)?),
    };
    Plan::new(&conv.shape, conv.input.dtype, exec, route)
}

pub fn forward(conv: &Conv, exec: &Exec, plan: &Plan) -> Result<()> {
    let operands = conv.operands();
    let mut workspace = operands.admit(exec, plan.workspace_bytes)?;
    match (&plan.work, conv.input.device) {
        (plan::Work::Nothing, _) => Ok(()),
        (plan::Work::Cpu(work), _) => cpu::forward(conv, exec, work, &mut workspace),
        (work, Device::Cuda(ordinal)) => Gpu::with(ordinal, exec, |gpu| {
            gpu.expect_reachable(operands.all(), workspace.start())?;
            cuda::forward(gpu, conv, exec, work, &workspace)
        }),
        (_, Device::Cpu) => unreachable!("a GPU plan for CPU tensors"),
    }
}
