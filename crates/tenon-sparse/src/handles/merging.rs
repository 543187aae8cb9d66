//! The operators on sites that repeat: sum each site's rows, run on the distinct sites, and give each row its site's result.

use tenon_core::abi::{tenon_error, tenon_exec, tenon_status};
use tenon_core::ffi::guard;
use tenon_core::{Activation, Epilogue, Error, Exec, Problem, Result, Tensor};
use tenon_runtime::plan::{Operator, run};
use tenon_runtime::{Array, Queue};

use super::distinct::Distinct;
use super::watch::Watch;
use super::{Frame, List};
use crate::check::*;
use crate::report::Report;

/// Temporaries, which are freed in the queue's order.
pub struct Merger {
    queue: Queue,
    arrays: Vec<Array>,
}

impl Merger {
    fn new(problem: &impl Problem, exec: &Exec) -> Result<Self> {
        let queue = Queue::new(exec, problem.device())?;
        problem.operands().admit(&queue.exec, 0).map(|_| Self { queue, arrays: Vec::new() })
    }

    /// With a row for each site. Without groups that is `rows` itself.
    fn room(&mut self, groups: Option<Groups>, rows: Tensor) -> Result<Tensor> {
        let Some(groups) = groups else { return Ok(rows) };
        self.arrays.push(self.queue.empty(rows.dtype, &[groups.sites, rows.shape()[1]])?);
        Ok(*self.arrays[self.arrays.len() - 1].tensor())
    }

    fn merged(&mut self, groups: Option<Groups>, rows: Tensor, most_rows: usize) -> Result<Tensor> {
        let sums = self.room(groups, rows)?;
        groups.into_iter().try_for_each(|groups| self.run(Merge { groups, rows, sums, most_rows })).map(|()| sums)
    }

    fn summed(&mut self, groups: Option<Groups>, rows: Tensor) -> Result<Tensor> {
        self.merged(groups, rows, MAX_ROWS)
    }

    fn spread(&self, groups: Option<Groups>, features: Tensor, output: Tensor, epilogue: Epilogue) -> Result<()> {
        let Some(map) = groups.as_ref().map(Groups::to_rows) else { return Ok(()) };
        let gather = Gather { map, features, output, epilogue };
        self.run(Pool { gather, reduction: Reduction::Sum, winners: None, selects: false })
    }

    fn run(&self, problem: impl Operator) -> Result<()> {
        run(problem, &self.queue.exec)
    }

    fn forward<P: Operator>(&mut self, gather: Gather, problem: impl FnOnce(Gather) -> P) -> Result<()> {
        let ([inputs, outputs], whole) = (gather.map.groups(), gather.epilogue);
        // A residual differs among the rows of a site.
        let [early, late] = if outputs.is_some() && whole.residual.is_some() {
            [
                Epilogue { residual: None, activation: Activation::None, ..whole },
                Epilogue { scale: None, bias: None, ..whole },
            ]
        } else {
            [whole, Epilogue::default()]
        };
        let (features, output) = (self.summed(inputs, gather.features)?, self.room(outputs, gather.output)?);
        self.run(problem(Gather { map: among_distinct(gather.map), features, output, epilogue: early }))?;
        self.spread(outputs, output, gather.output, late)
    }
}

fn among_distinct(map: Map) -> Map {
    Map { repeating: [None; 2], ..map }
}

/// An operator that takes a map.
pub trait ThroughMap: Operator + Sized {
    fn map(&self) -> &Map;

    fn run_merged(self, merger: &mut Merger) -> Result<()>;

    /// Whether or not the map's sites repeat.
    fn run_on_any_sites(self, exec: &Exec) -> Result<()> {
        if self.map().repeating == [None; 2] {
            return run(self, exec);
        }
        Merger::new(&self, exec).and_then(|mut merger| self.run_merged(&mut merger))
    }
}

impl ThroughMap for Conv {
    fn map(&self) -> &Map {
        &self.gather.map
    }

    fn run_merged(self, merger: &mut Merger) -> Result<()> {
        merger.forward(self.gather, |gather| Self { gather, ..self })
    }
}

impl ThroughMap for Pool {
    fn map(&self) -> &Map {
        &self.gather.map
    }

    fn run_merged(self, merger: &mut Merger) -> Result<()> {
        merger.forward(self.gather, |gather| Self { gather, ..self })
    }
}

impl ThroughMap for ConvBackward {
    fn map(&self) -> &Map {
        &self.conv.gather.map
    }

    fn run_merged(self, merger: &mut Merger) -> Result<()> {
        let (Gather { map, features, output, epilogue }, [inputs, outputs]) = (self.conv.gather, self.map().groups());
        let (features, output) = (merger.summed(inputs, features)?, merger.summed(outputs, output)?);
        let conv = Conv { gather: Gather { map: among_distinct(map), features, output, epilogue }, ..self.conv };
        let by_site = self.features.map(|gradient| merger.room(inputs, gradient)).transpose()?;
        merger.run(Self { conv, features: by_site, ..self })?;
        by_site.into_iter().zip(self.features).try_for_each(|(from, to)| merger.spread(inputs, from, to, epilogue))
    }
}

impl ThroughMap for PoolBackward {
    fn map(&self) -> &Map {
        &self.pool.gather.map
    }

    fn run_merged(self, merger: &mut Merger) -> Result<()> {
        let (Gather { map, features, output, epilogue }, [inputs, outputs]) = (self.pool.gather, self.map().groups());
        let (by_site, output) = (merger.room(inputs, features)?, merger.summed(outputs, output)?);
        let values = match self.values {
            Some([read, maxima]) => Some([merger.summed(inputs, read)?, merger.merged(outputs, maxima, 1)?]),
            None => None,
        };
        let gather = Gather { map: among_distinct(map), features: by_site, output, epilogue };
        merger.run(Self { pool: Pool { gather, ..self.pool }, values })?;
        merger.spread(inputs, by_site, features, epilogue)
    }
}

/// The body of an export that takes a map.
///
/// # Safety
/// The pointers are a C caller's.
pub unsafe fn execute_through<P: ThroughMap>(
    exec: *const tenon_exec,
    args: *const P::Args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the caller's promise.
    unsafe { guard(P::NAME, error, || Exec::read(exec).and_then(|exec| P::check(args)?.run_on_any_sites(&exec))) }
}

impl ToDense {
    /// Runs it again on the distinct sites, if their repeating was its `fault`. It waits.
    pub fn recover(self, exec: &Exec, fault: Error) -> Result<()> {
        if !(matches!(fault, Error::RepeatedSites(_)) && exec.can_allocate()) {
            return Err(fault);
        }
        let (mut merger, Self(dense, features)) = (Merger::new(&self, exec)?, self);
        let Some(distinct) = Distinct::of(&List::copy_of(&dense.sites, &merger.queue)?, &merger.queue)? else {
            return Err(fault);
        };
        let watch = Watch::new(&Frame::default(), &merger.queue, 0)?;
        let dense = Dense { sites: distinct.list.checked()?, report: Report(Some(*watch.report.tensor())), ..dense };
        let sums = merger.summed(Some(distinct.groups()), features)?;
        merger.run(Self(dense, sums))?;
        watch.finish(&merger.queue).map(drop)
    }
}
