//! A warmed-up frame: input buffers, packed weights, one arena, and on a GPU one graph. It serves one call at a time.

use std::sync::Arc;

use tenon_core::{Device, Exec, Result};
use tenon_cuda::Limits;
use tenon_runtime::arena::Arena;
use tenon_runtime::branches::Branches;
use tenon_runtime::recorder::Recorder;
use tenon_runtime::{Graph, PackedWeights, Place, Queue};
use tenon_sparse::handles::{Frame, List};

use super::input::{Buffers, Form, Input, MAX_ROWS};
use super::layers::{Computed, Kept, Pass};
use super::{Network, Output};

/// For each multiprocessor. Branches gain a third at 125 rows and a sixth at 1,000, and take nearly three times the memory.
const MAX_BRANCHING_ROWS: usize = 2048;

/// The most that frames of one form have had: input rows, and sites in each list that a pass makes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Counts {
    pub rows: usize,
    pub lists: Vec<usize>,
}

/// What a session is good for. It stays with one stream, whose order protects the copies of its last results.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Purpose {
    pub form: Form,
    pub place: Place,
    pub allow_tf32: bool,
    pub threads: usize,
}

/// In the arena.
struct Finished {
    frame: Arc<Frame>,
    outputs: Vec<Computed>,
}

pub struct Session {
    pub purpose: Purpose,
    pub counts: Counts,
    recorded: Option<(Graph, Finished)>,
    arena: Arena,
    buffers: Buffers,
    packed: Vec<Option<PackedWeights>>,
}

fn pass(
    network: &Network,
    (exec, branches): (&Exec, &Branches),
    buffers: &Buffers,
    counts: &Counts,
    kept: Kept,
) -> Result<Finished> {
    let queue = Queue::new(exec, network.device)?;
    let frame = Arc::new(Frame::no_wait(&queue, counts.lists.clone(), network.margin)?);
    if let Device::Cuda(ordinal) = network.device
        && counts.rows <= MAX_BRANCHING_ROWS * Limits::of(ordinal, exec)?.multiprocessors
    {
        branches.enable();
    }
    let outputs = Pass::start(network, &queue, branches, &frame, buffers)?.run(Some(kept), |_, _| Ok(()))?;
    Ok(Finished { frame, outputs })
}

impl Session {
    pub fn new(network: &Network, settings: &Exec, purpose: Purpose, counts: Counts) -> Result<Self> {
        let recorder = Recorder::new(settings, network.device)?;
        let exec = recorder.exec();
        let capacity = ((counts.rows as f64 * network.margin).ceil() as usize).min(MAX_ROWS);
        let queue = Queue::new(exec, network.device)?;
        let buffers = Buffers::new(network, &queue, purpose.form, counts.rows, capacity)?;
        buffers.clear(&queue)?;
        let mut packed: Vec<_> = network.graph.nodes.iter().map(|_| None).collect();
        let arena = recorder.arena_for(|lent, branches| {
            pass(network, (lent, branches), &buffers, &counts, Kept { weights: &mut packed, pack_in: Some(exec) })
        })?;
        let mut session = Self { purpose, counts, recorded: None, arena, buffers, packed };
        if network.device != Device::Cpu {
            session.recorded = Some(recorder.record(|| session.pass_in_arena(network, exec))?);
        }
        Ok(session)
    }

    fn pass_in_arena(&mut self, network: &Network, exec: &Exec) -> Result<Finished> {
        let kept = Kept { weights: &mut self.packed, pack_in: None };
        // SAFETY: the results stay inside the session, and are copied before it runs again.
        unsafe {
            self.arena.run(exec, |lent, branches| pass(network, (lent, branches), &self.buffers, &self.counts, kept))
        }
    }

    pub fn capacity(&self) -> usize {
        self.buffers.capacity()
    }

    pub fn arena_bytes(&self) -> usize {
        self.arena.bytes
    }

    /// The input fits the capacity.
    pub fn run(&mut self, network: &Network, queue: &Queue, input: &Input) -> Result<Vec<Output>> {
        // SAFETY: the check below waits.
        unsafe { self.buffers.fill(queue, input) }?;
        let passed;
        let finished = if let Some((graph, finished)) = &self.recorded {
            // SAFETY: the session and the network hold all that it uses.
            unsafe { graph.replay_in(queue) }?;
            finished
        } else {
            passed = self.pass_in_arena(network, &queue.exec)?;
            &passed
        };
        // Queued before the wait, the copies cost the host no time of their own.
        let copies = network.copy_results(queue, &finished.outputs)?;
        let counted = finished.frame.check(queue)?;
        // The one count that is not the frame's is the input's.
        let rows = |list: &List| list.count.as_ref().and_then(|count| counted.of(count).next()).unwrap_or(input.rows());
        Ok(Output::trimmed(copies, &finished.outputs, rows))
    }
}
