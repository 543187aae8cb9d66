//! Calling the C ABI as a C program would.

use tenon_core::OnCpu;
use tenon_core::abi::{TENON_OK, tenon_error, tenon_exec, tenon_status};
use tenon_core::cpu::Isa;
use tenon_core::ffi::Growable;
use tenon_core::{Device, Exec, Layout};
use tenon_cuda::OnGpu;
use tenon_runtime::plan::run_on_cpu;
use tenon_runtime::plan::run_on_gpu;

use tenon_runtime::{Context, Operator, Plan};

use crate::{Array, Buffer, Placed, gpu};

type Query<A> = unsafe extern "C" fn(*const tenon_exec, *const A, *mut usize, *mut tenon_error) -> tenon_status;
type Export<A> = unsafe extern "C" fn(*const tenon_exec, *const A, *mut tenon_error) -> tenon_status;

#[derive(Debug, PartialEq, Eq)]
pub struct Failure {
    pub status: tenon_status,
    pub message: String,
}

impl Failure {
    #[track_caller]
    pub fn assert_is(&self, status: tenon_status, text: &str) {
        assert!(
            self.status == status && self.message.contains(text),
            "expected status {status} and {text:?}, got {self:?}"
        );
    }
}

pub fn call(export: impl FnOnce(*mut tenon_error) -> tenon_status) -> Result<(), Failure> {
    let mut error = tenon_error { status: -1, driver_code: -1, message: [1; 1016] };
    let status = export(&mut error);
    assert_eq!(status, error.status);
    let bytes = error.message.iter().map(|&c| c as u8).take_while(|&byte| byte != 0).collect();
    if status == TENON_OK { Ok(()) } else { Err(Failure { status, message: String::from_utf8(bytes).unwrap() }) }
}

/// A `tenon_exec` on this thread's stream, with a guarded and poisoned workspace of exactly the size asked for.
pub struct Runner {
    pub raw: tenon_exec,
    pub device: Device,
    workspace: Option<Buffer>,
}

impl Runner {
    pub fn new(device: Device, flags: u32) -> Self {
        let stream = if device == Device::Cpu { std::ptr::null_mut() } else { gpu::Stream::own().cast() };
        Self { raw: tenon_exec { flags, stream, ..tenon_exec::new() }, device, workspace: None }
    }

    pub fn reserve(&mut self, bytes: usize) {
        // Poison would hide a read of unwritten workspace from a sanitizer.
        let bare = self.device != Device::Cpu && std::env::var_os("TENON_TEST_NO_POISON").is_some();
        let workspace = self
            .workspace
            .insert(bare.then(|| Buffer::unused(bytes)).flatten().unwrap_or_else(|| Buffer::new(self.device, bytes)));
        (self.raw.workspace, self.raw.workspace_bytes) = (workspace.address() as _, bytes);
    }

    pub fn exec(&self) -> Exec {
        // SAFETY: the workspace lives as long as `self`, which tests keep until their calls are done.
        unsafe { Exec::read(&self.raw) }.unwrap()
    }

    /// Runs `problem` on the CPU with one instruction set.
    pub fn run_with_isa<P: OnCpu>(&mut self, problem: &P, isa: Isa) {
        let exec = |runner: &Self| {
            let mut exec = runner.exec();
            exec.isa = isa;
            exec
        };
        let mut layout = Layout::default();
        let plan = problem.plan(&exec(self), &mut layout).unwrap();
        self.reserve(layout.bytes());
        run_on_cpu(problem, &exec(self), &plan, &layout).unwrap();
        self.finish();
    }

    /// Provides the workspace for a GPU plan of the test's choosing, and returns what queues it.
    pub fn prepare_plan<'a, P: OnGpu, F>(&mut self, problem: &'a P, plan: F) -> impl Fn() + use<'a, P, F>
    where
        F: FnOnce(&mut Layout) -> tenon_core::Result<P::Plan>,
    {
        let mut layout = Layout::default();
        let plan = plan(&mut layout).unwrap();
        self.reserve(layout.bytes());
        let exec = self.exec();
        move || run_on_gpu(problem, 0, &exec, &plan, &layout).unwrap()
    }

    /// Also runs it once.
    pub fn run_plan<'a, P: OnGpu>(
        &'a mut self,
        problem: &'a P,
        plan: impl FnOnce(&mut Layout) -> tenon_core::Result<P::Plan> + 'a,
    ) -> impl Fn() + 'a
    where
        P::Plan: 'a,
    {
        let queue = self.prepare_plan(problem, plan);
        queue();
        self.finish();
        queue
    }

    /// Packs the weights, and runs a kept plan twice while the originals are NaN.
    pub fn run_with_kept_weights<P: Operator>(&self, problem: P, weight: &Placed) {
        // SAFETY: the runner's stream outlives the context, which outlives the `Exec`.
        let context = unsafe { Context::new(self.device, Some(self.raw.stream as usize)) }.unwrap();
        let raw = context.lend_to(tenon_exec { workspace: std::ptr::null_mut(), ..self.raw });
        // SAFETY: as above.
        let exec = unsafe { Exec::read(&raw) }.unwrap();
        let (plan, values) = (Plan::new(problem, &exec).unwrap(), weight.read());
        let packed = plan.pack(&exec).unwrap();
        self.finish();
        weight.write(&Array::full(&values.shape, f64::NAN));
        (0..2).for_each(|_| plan.run_packed(&exec, &packed).unwrap());
        self.finish();
        weight.write(&values);
    }

    /// Waits for the GPU and checks the workspace's guard bands.
    pub fn finish(&self) {
        if self.device != Device::Cpu {
            crate::gpu::synchronize();
        }
        self.workspace.iter().for_each(Buffer::assert_guards);
    }

    /// Asks for the workspace, and provides it. Threads that call at once must all do so before any starts: otherwise
    /// initcheck can lose track of a kernel's writes to it.
    pub fn provide<A>(&mut self, query: Query<A>, args: &A) -> Result<(), Failure> {
        let mut bytes = usize::MAX;
        // SAFETY: tests build `args` from tensors that they keep alive.
        call(|error| unsafe { query(&self.raw, args, &mut bytes, error) }).map(|()| self.reserve(bytes))
    }

    /// Makes the call, and waits for it.
    pub fn call<A>(&self, export: Export<A>, args: &A) -> Result<(), Failure> {
        // SAFETY: as above.
        call(|error| unsafe { export(&self.raw, args, error) }).map(|()| self.finish())
    }

    pub fn run<A>(&mut self, query: Query<A>, export: Export<A>, args: &A) -> Result<(), Failure> {
        self.provide(query, args)?;
        self.call(export, args)
    }
}
