//! A model's pass on a GPU as one graph, over buffers and an arena of its own.

use std::sync::{Mutex, PoisonError};

use tenon_core::exec::CublasUse;
use tenon_core::{DType, Device, Exec, Result, Tensor, require};
use tenon_cuda::Gpu;
use tenon_cuda::sort::fill;
use tenon_dense::cuda::Pass;
use tenon_runtime::arena::Arena;
use tenon_runtime::branches::Branches;
use tenon_runtime::recorder::Recorder;
use tenon_runtime::{Array, Graph, Place, Queue};

/// Beyond these, the one that was used longest ago is freed.
const MAX_IDLE: usize = 8;

/// What a graph is recorded from.
pub trait Recordable {
    /// All that its launches and sizes depend on.
    type Form: Copy + PartialEq;
    /// What a call fills before a replay and reads after it. With them all zeros, `pass` must be harmless.
    type Buffers;

    fn buffers(&self, pass: Pass, form: Self::Form) -> Result<Self::Buffers>;
    fn pass(&self, pass: Pass, form: Self::Form, buffers: &Self::Buffers) -> Result<()>;
}

/// It serves one call at a time.
pub struct Replay<M: Recordable> {
    form: M::Form,
    graph: Graph,
    pub buffers: M::Buffers,
    _arena: Arena,
}

pub struct Replays<M: Recordable> {
    pub model: M,
    pub ordinal: i32,
    idle: Mutex<Vec<Replay<M>>>,
}

pub fn with_pass<T>(exec: &Exec, ordinal: i32, work: impl FnOnce(Pass) -> Result<T>) -> Result<T> {
    let queue = &Queue::new(exec, Device::Cuda(ordinal))?;
    Gpu::with(ordinal, exec, |gpu| work(Pass { gpu, queue }))
}

/// The array's bytes are a multiple of 4.
pub fn clear(pass: Pass, array: &Array) -> Result<()> {
    fill(pass.gpu, array.address(), array.tensor().count() * array.tensor().dtype.size(), 0)
}

pub fn zeros(pass: Pass, dtype: DType, shape: &[usize]) -> Result<Array> {
    let array = pass.queue.empty(dtype, shape)?;
    clear(pass, &array).map(|()| array)
}

/// A caller's tensor where the GPU can read it, and the copy if it was on the host.
pub fn reachable(pass: Pass, tensor: &Tensor) -> Result<(Tensor, Option<Array>)> {
    if tensor.device == Device::Cpu {
        return pass.queue.fetch(tensor).map(|copy| (*copy.tensor(), Some(copy)));
    }
    pass.gpu.expect_reachable([tensor].into_iter().filter(|it| !it.is_empty()), None).map(|()| (*tensor, None))
}

/// The caller's own copy of a buffer's first rows.
pub fn deliver(pass: Pass, buffer: &Array, rows: usize) -> Result<Array> {
    pass.queue.snapshot(buffer.rows(0..rows).tensor())
}

/// Waits, and returns the start of `report`.
pub fn await_report<Report: bytemuck::Pod>(pass: Pass, report: &Array) -> Result<Report> {
    let mut values = [Report::zeroed()];
    pass.queue.download(report.tensor(), &mut values).map(|()| values[0])
}

impl<M: Recordable> Replay<M> {
    fn record(model: &M, settings: &Exec, ordinal: i32, form: M::Form) -> Result<Self> {
        // One graph serves callers of any settings.
        let mut settings = *settings;
        (settings.allow_tf32, settings.deterministic, settings.cublas) = (false, false, CublasUse::Never);
        let recorder = Recorder::new(&settings, Device::Cuda(ordinal))?;
        let buffers = with_pass(recorder.exec(), ordinal, |pass| model.buffers(pass, form))?;
        let work = |lent: &Exec, _: &Branches| with_pass(lent, ordinal, |pass| model.pass(pass, form, &buffers));
        let arena = recorder.arena_for(work)?;
        // SAFETY: `work` returns nothing.
        let (graph, ()) = recorder.record(|| unsafe { arena.run(recorder.exec(), work) })?;
        Ok(Self { form, graph, buffers, _arena: arena })
    }

    pub fn start(&self, pass: Pass) -> Result<()> {
        // SAFETY: this and the model hold all that it uses, and `Replays::with` waits before it lets go of either.
        unsafe { self.graph.replay_in(pass.queue) }
    }
}

impl<M: Recordable> Replays<M> {
    pub fn new(model: M, ordinal: i32) -> Self {
        Self { model, ordinal, idle: Mutex::default() }
    }

    pub fn device(&self) -> Device {
        Device::Cuda(self.ordinal)
    }

    /// Lends `work` a replay of this form, and then waits, so that any stream may have it next.
    pub fn with<T>(&self, exec: &Exec, form: M::Form, work: impl FnOnce(Pass, &Replay<M>) -> Result<T>) -> Result<T> {
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        with_pass(exec, self.ordinal, |pass| {
            require!(
                !matches!(pass.queue.place()?, Place::Capture { .. }),
                "a model replays a graph of its own, and cannot be captured"
            );
            let found = {
                let mut idle = idle();
                idle.iter().rposition(|replay| replay.form == form).map(|at| idle.remove(at))
            };
            let replay = found.map_or_else(|| Replay::record(&self.model, exec, self.ordinal, form), Ok)?;
            let result = work(pass, &replay);
            pass.queue.synchronize()?;
            let mut idle = idle();
            idle.push(replay);
            let oldest = (idle.len() > MAX_IDLE).then(|| idle.remove(0));
            // Freeing waits for the GPU, which other threads need not.
            drop((idle, oldest));
            result
        })
    }
}
