//! Drives the operator contract: plan a checked problem, pack its weights, admit its memory, run it.

use tenon_core::allocator::Block;
use tenon_core::memory::Operands;
use tenon_core::workspace::PackKey;
use tenon_core::{Device, Exec, Layout, OnCpu, Result, Workspace, require};
use tenon_cuda::{Gpu, Launch, Limits, OnGpu};

/// A problem that runs on both back ends.
pub trait Operator: OnCpu + OnGpu {}
impl<P: OnCpu + OnGpu> Operator for P {}

/// A back end's route and tiles.
pub enum Route<P: Operator> {
    Cpu(<P as OnCpu>::Plan),
    Gpu { ordinal: i32, limits: Limits, plan: <P as OnGpu>::Plan },
}

/// How to run one problem, any number of times. The tensors' values may change between runs.
pub struct Plan<P: Operator> {
    problem: P,
    /// The settings that it was made for.
    exec: Exec,
    route: Route<P>,
    layout: Layout,
}

/// A layer's weights as its kernels read them. They serve any plan of that layer which [`Plan::takes`] them.
pub struct PackedWeights {
    memory: Block,
    device: Device,
    bytes: usize,
    key: PackKey,
}

impl<P: Operator> Plan<P> {
    pub fn new(problem: P, exec: &Exec) -> Result<Self> {
        Self::for_limits(problem, exec, |ordinal| Limits::of(ordinal, exec))
    }

    /// For any GPU, present or not.
    pub fn for_limits(problem: P, exec: &Exec, limits: impl FnOnce(i32) -> Result<Limits>) -> Result<Self> {
        let mut layout = Layout::default();
        let route = match problem.device() {
            Device::Cpu => Route::Cpu(OnCpu::plan(&problem, exec, &mut layout)?),
            Device::Cuda(ordinal) => {
                let limits = limits(ordinal)?;
                Route::Gpu { ordinal, limits, plan: OnGpu::plan(&problem, exec, &limits, &mut layout)? }
            }
        };
        Ok(Self { problem, exec: *exec, route, layout })
    }

    pub fn route(&self) -> &Route<P> {
        &self.route
    }

    pub fn workspace(&self) -> &Layout {
        &self.layout
    }

    /// The name and shape of each kernel that a run launches, with or without kept weights. Needs no driver.
    pub fn launches(&self, packed: bool) -> Result<Vec<(String, Launch)>> {
        let Route::Gpu { limits, plan, .. } = &self.route else { return Ok(Vec::new()) };
        let workspace = Workspace::imagined(&self.layout, packed);
        Gpu::list(*limits, |gpu| OnGpu::run(&self.problem, gpu, &self.exec, plan, &workspace))
    }

    /// Packs the weights as they are now, in the order of `exec`'s stream and in memory from its allocator.
    pub fn pack(&self, exec: &Exec) -> Result<PackedWeights> {
        let (device, bytes) = (self.problem.device(), self.layout.packed_bytes());
        let packed =
            PackedWeights { memory: exec.allocate(device, bytes)?, device, bytes, key: self.layout.pack_key() };
        let exec = &self.exec.in_place_of(exec);
        self.beside(exec, &packed, false, |exec, mut workspace| match &self.route {
            Route::Cpu(plan) => OnCpu::pack(&self.problem, exec, plan, &mut workspace),
            Route::Gpu { ordinal, plan, .. } => on_gpu(&self.problem.operands(), *ordinal, exec, &workspace, |gpu| {
                OnGpu::pack(&self.problem, gpu, plan, &workspace)
            }),
        })?;
        Ok(packed)
    }

    /// Other numbers of rows or pixels can mean other tiles, and so another order of the weights.
    pub fn takes(&self, weights: &PackedWeights) -> bool {
        (weights.device, weights.bytes, weights.key)
            == (self.problem.device(), self.layout.packed_bytes(), self.layout.pack_key())
    }

    /// Takes the stream and the memory from `exec`; the other settings are the plan's.
    pub fn run(&self, exec: &Exec) -> Result<()> {
        let exec = &self.exec.in_place_of(exec);
        match &self.route {
            Route::Cpu(plan) => run_on_cpu(&self.problem, exec, plan, &self.layout),
            Route::Gpu { ordinal, plan, .. } => run_on_gpu(&self.problem, *ordinal, exec, plan, &self.layout),
        }
    }

    /// The same with kept weights, for which the workspace needs no room.
    pub fn run_packed(&self, exec: &Exec, weights: &PackedWeights) -> Result<()> {
        require!(self.takes(weights), "the weights were packed for another plan; pack them again");
        self.beside(&self.exec.in_place_of(exec), weights, true, |exec, mut workspace| match &self.route {
            Route::Cpu(plan) => OnCpu::run(&self.problem, exec, plan, &mut workspace),
            Route::Gpu { ordinal, plan, .. } => on_gpu(&self.problem.operands(), *ordinal, exec, &workspace, |gpu| {
                OnGpu::run(&self.problem, gpu, exec, plan, &workspace)
            }),
        })
    }

    fn beside(
        &self,
        exec: &Exec,
        weights: &PackedWeights,
        is_packed: bool,
        work: impl FnOnce(&Exec, Workspace) -> Result<()>,
    ) -> Result<()> {
        let (start, bytes) = (weights.memory.address(), self.layout.scratch_bytes());
        exec.with_workspace(weights.device, bytes, |exec| {
            let scratch = self.problem.operands().admit(exec, bytes)?;
            // SAFETY: the block is the weights' own, and is written only by `pack`, before anything else has it.
            work(exec, unsafe { scratch.with_weights(start..start + weights.bytes, is_packed) })
        })
    }
}

/// Plans a problem and runs it once.
pub fn run<P: Operator>(problem: P, exec: &Exec) -> Result<()> {
    Plan::new(problem, exec)?.run(exec)
}

pub fn run_on_cpu<P: OnCpu>(problem: &P, exec: &Exec, plan: &P::Plan, layout: &Layout) -> Result<()> {
    exec.with_workspace(Device::Cpu, layout.bytes(), |exec| {
        problem.run(exec, plan, &mut problem.operands().admit(exec, layout.bytes())?.divided(layout))
    })
}

pub fn run_on_gpu<P: OnGpu>(problem: &P, ordinal: i32, exec: &Exec, plan: &P::Plan, layout: &Layout) -> Result<()> {
    launch_over(&problem.operands(), ordinal, exec, layout, |gpu, workspace| problem.run(gpu, exec, plan, workspace))
}

/// Admits a caller's tensors and a workspace, and lets `work` launch kernels on them.
pub fn launch_over<T>(
    operands: &Operands,
    ordinal: i32,
    exec: &Exec,
    layout: &Layout,
    work: impl FnOnce(&Gpu, &Workspace) -> Result<T>,
) -> Result<T> {
    exec.with_workspace(Device::Cuda(ordinal), layout.bytes(), |exec| {
        let workspace = operands.admit(exec, layout.bytes())?.divided(layout);
        on_gpu(operands, ordinal, exec, &workspace, |gpu| work(gpu, &workspace))
    })
}

fn on_gpu<T>(
    operands: &Operands,
    ordinal: i32,
    exec: &Exec,
    workspace: &Workspace,
    work: impl FnOnce(&Gpu) -> Result<T>,
) -> Result<T> {
    Gpu::with(ordinal, exec, |gpu| {
        gpu.expect_reachable(operands.all(), workspace.start())?;
        work(gpu)
    })
}
