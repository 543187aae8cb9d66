//! A loaded network. A frame that is new, or too large, runs layer by layer and waits for its counts. Those then size a
//! session, which serves the frames after it.

mod input;
mod layers;
mod session;
mod weights;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tenon_core::{DType, Device, Error, Exec, Result, require, supported};
use tenon_runtime::branches::Branches;
use tenon_runtime::plan::run;
use tenon_runtime::{Array, Context, Place, Queue};
use tenon_sparse::handles::{Frame, List};

use crate::graph::{Graph, Node};
use crate::passes::{Step, optimise};
use crate::pointwise::Pointwise;
pub use input::Input;
use input::{Buffers, Form};
use layers::{Computed, Pass};
use session::{Counts, Purpose, Session};
use weights::Weights;

pub const DEFAULT_MARGIN: f64 = 1.25;
/// Beyond these, the one that was used longest ago is freed.
const MAX_IDLE_SESSIONS: usize = 16;

/// The caller's own copy of a result.
pub struct Output {
    pub values: Array,
    /// With the grid, if it is a sparse tensor.
    pub indices: Option<(Array, [i64; 4])>,
}

impl Output {
    fn trimmed(mut copies: Vec<Self>, computed: &[Computed], rows: impl Fn(&List) -> usize) -> Vec<Self> {
        for (copy, sites) in copies.iter_mut().zip(computed).filter_map(|(copy, it)| Some((copy, it.sites.as_ref()?))) {
            for array in [&mut copy.values].into_iter().chain(copy.indices.as_mut().map(|(array, _)| array)) {
                *array = array.rows(0..rows(&sites.list).min(sites.list.rows()));
            }
        }
        copies
    }
}

pub struct LayerTime {
    pub name: String,
    pub shape: Vec<usize>,
    /// With its sites and its map, if it is the first to need them.
    pub time: Duration,
}

#[derive(Default)]
struct State {
    counts: Vec<(Form, Counts)>,
    idle: Vec<Session>,
}

pub struct Network {
    /// Its constants have moved to `weights`.
    pub graph: Graph,
    pub device: Device,
    pub dtype: DType,
    margin: f64,
    steps: Vec<Step>,
    state: Mutex<State>,
    weights: Vec<Weights>,
}

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Network {
    /// Without a `dtype` it has the file's. Its memory is its own, not `exec`'s.
    pub fn new(mut graph: Graph, exec: &Exec, device: Device, dtype: Option<DType>, margin: f64) -> Result<Self> {
        let dtype = dtype.unwrap_or(graph.dtype);
        supported!(dtype == DType::F32 || dtype.is_half(), "dtype is {dtype}; it must be float32, float16 or bfloat16");
        require!((1.0..=1024.0).contains(&margin), "margin is {margin}; it must be from 1 to 1024");
        let steps = optimise(&mut graph);
        // SAFETY: no stream is lent, and the context outlives the queue.
        let (_context, queue) = unsafe {
            let context = Context::new(device, None)?;
            Queue::new(&context.lend(exec)?, device).map(|queue| (context, queue))?
        };
        let upload = |node: &mut Node| {
            Weights::upload(node, &queue, dtype).map_err(|error| error.within(format_args!("layer '{}'", node.name)))
        };
        let weights = graph.nodes.iter_mut().map(upload).collect::<Result<_>>()?;
        Ok(Self { graph, device, dtype, margin, steps, state: Mutex::default(), weights })
    }

    pub fn channels(&self) -> usize {
        self.graph.rows(Graph::INPUT).expect("the input is sparse").1
    }

    /// Of the sessions that no call is using.
    pub fn arena_bytes(&self) -> usize {
        lock(&self.state).idle.iter().map(Session::arena_bytes).sum()
    }

    /// With `fixed`, a frame past the capacities is an error.
    pub fn run(&self, queue: &Queue, input: &Input, fixed: bool) -> Result<Vec<Output>> {
        let (place, exec) = (queue.place()?, &queue.exec);
        require!(
            !matches!(place, Place::Capture { .. }),
            "a network replays a graph of its own, and cannot be captured"
        );
        let threads = if self.device == Device::Cpu { exec.threads.count() } else { 0 };
        let purpose = Purpose { form: input.form, place, allow_tf32: exec.allow_tf32, threads };
        if let Some(mut session) = self.session(exec, purpose)? {
            let (rows, capacity) = (input.rows(), session.capacity());
            let result = if rows <= capacity {
                session.run(self, queue, input)
            } else {
                Err(Error::CapacityExceeded(format!("the input has {rows} rows; the capacity is {capacity}")))
            };
            if fixed || !matches!(result, Err(Error::CapacityExceeded(_))) {
                self.put_back(session);
                return match result {
                    // Only a frame that waits can take them.
                    Err(Error::RepeatedSites(_)) => {
                        self.run_exactly(queue, input, |_, _| Ok(())).map(|(outputs, _)| outputs)
                    }
                    result => result,
                };
            }
        }
        require!(
            !fixed,
            "there are no capacities to fix yet; first run a sample with this batch size and kind of input"
        );
        let (outputs, counts) = self.run_exactly(queue, input, |_, _| Ok(()))?;
        let counts = self.learn(input.form, counts);
        self.put_back(Session::new(self, exec, purpose, counts)?);
        Ok(outputs)
    }

    /// Waits after each layer.
    pub fn time_layers(&self, queue: &Queue, input: &Input) -> Result<Vec<LayerTime>> {
        let (mut times, mut since) = (Vec::new(), Instant::now());
        self.run_exactly(queue, input, |node, result| {
            queue.synchronize()?;
            let name = node.map_or("input", |node| &node.name).into();
            times.push(LayerTime { name, shape: result.tensor().shape().into(), time: since.elapsed() });
            since = Instant::now();
            Ok(())
        })?;
        Ok(times)
    }

    /// None until a frame of this form has run.
    fn session(&self, exec: &Exec, purpose: Purpose) -> Result<Option<Session>> {
        let mut state = lock(&self.state);
        let Some((_, counts)) = state.counts.iter().find(|(form, _)| *form == purpose.form).cloned() else {
            return Ok(None);
        };
        let found = state.idle.iter().rposition(|session| session.purpose == purpose).map(|at| state.idle.remove(at));
        drop(state);
        found
            .filter(|session| session.counts == counts)
            .map_or_else(|| Session::new(self, exec, purpose, counts), Ok)
            .map(Some)
    }

    fn put_back(&self, session: Session) {
        let mut state = lock(&self.state);
        state.idle.push(session);
        let oldest = (state.idle.len() > MAX_IDLE_SESSIONS).then(|| state.idle.remove(0));
        // Freeing waits for the GPU, which other threads need not.
        drop((state, oldest));
    }

    fn learn(&self, form: Form, seen: Counts) -> Counts {
        let counts = &mut lock(&self.state).counts;
        let Some((_, most)) = counts.iter_mut().find(|(known, _)| *known == form) else {
            counts.push((form, seen.clone()));
            return seen;
        };
        most.rows = most.rows.max(seen.rows);
        most.lists.iter_mut().zip(seen.lists).for_each(|(most, seen)| *most = seen.max(*most));
        most.clone()
    }

    /// `after` sees the first features, and then each node's result.
    fn run_exactly(
        &self,
        queue: &Queue,
        input: &Input,
        mut after: impl FnMut(Option<&Node>, &Array) -> Result<()>,
    ) -> Result<(Vec<Output>, Counts)> {
        let lists = Arc::new(Mutex::new(Vec::new()));
        let seen = lists.clone();
        let frame = Arc::new(Frame::calibrating(Box::new(move |_, count| lock(&seen).push(count))));
        let buffers = Buffers::new(self, queue, input.form, input.rows(), input.rows())?;
        // SAFETY: the queue is waited for at once.
        unsafe { buffers.fill(queue, input) }.and_then(|()| queue.synchronize())?;
        let branches = &Branches::default();
        let pass = Pass::start(self, queue, branches, &frame, &buffers)?;
        after(None, pass.value(Graph::INPUT))?;
        let computed = pass.run(None, |node, it| after(Some(node), it))?;
        let lists = lock(&lists).clone();
        Ok((self.copy_results(queue, &computed)?, Counts { rows: input.rows(), lists }))
    }

    /// Contiguous copies from the queue's allocator, with any rows past the counts.
    fn copy_results(&self, queue: &Queue, computed: &[Computed]) -> Result<Vec<Output>> {
        let copy = |array: &Array| {
            let (source, target) = (array.tensor(), queue.empty(array.tensor().dtype, array.tensor().shape())?);
            if source.is_row_major() {
                // SAFETY: its memory is reused only in this queue's order.
                unsafe { queue.overwrite(&target, source) }?;
            } else {
                run(Pointwise::copy(source, target.tensor()), &queue.exec)?;
            }
            Ok(target)
        };
        let output = |Computed { values, sites }: &Computed, sparse: bool| {
            let list = sites.as_ref().filter(|_| sparse).map(|sites| &sites.list);
            let indices = list.map(|list| copy(&list.coordinates).map(|it| (it, list.spatial_shape))).transpose()?;
            Ok(Output { values: copy(values)?, indices })
        };
        computed.iter().zip(&self.graph.outputs).map(|(computed, declared)| output(computed, declared.sparse)).collect()
    }
}
