//! An index's clouds on a GPU. A change builds them anew, so that a failure leaves the old ones whole.
//!
//! Their memory is reused in the order of the stream that built them. So a change waits for its own work, and a query
//! on any other stream waits too. In a capture nothing can wait, and the index is then tied to that graph.

mod query;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tenon_core::memory::{Operands, room_for};
use tenon_core::{DType, Device, Exec, Layout, Result, require};
use tenon_cuda::sort::{SortPlan, fill};
use tenon_cuda::{Gpu, Launch};
use tenon_runtime::plan::launch_over;
use tenon_runtime::{Array, Place, Queue};

use super::Removal;
use crate::check::Rows;
use crate::cuda::kernels;
use crate::cuda::tree::{BuildPlan, Forest};
use crate::params::{IndexParams, Store};

#[derive(Clone, Copy)]
struct Form {
    ordinal: i32,
    dtype: DType,
    clouds: usize,
    dimensions: usize,
}

pub struct Clouds {
    form: Form,
    /// Of each cloud, with those that hold no point.
    rows: usize,
    points: Array,
    labels: Array,
    next_labels: Array,
    forest: Forest,
    trees: Array,
    built_at: Place,
    /// Whether a graph other than the one that built it reads this memory.
    is_captured: AtomicBool,
}

fn reading(rows: &Rows) -> Operands<'_> {
    Operands::default().reading([&rows.tensor]).reading(&rows.count)
}

impl Form {
    fn params(&self) -> IndexParams {
        IndexParams { clouds: self.clouds as i64, dimensions: self.dimensions as u32, ..IndexParams::default() }
    }

    /// `params` say which `rows` there will be.
    fn build(self, queue: &Queue, operands: &Operands, rows: usize, params: IndexParams) -> Result<Clouds> {
        let (forest, mut layout) = (Forest::new(self.dtype, self.clouds, rows)?, Layout::default());
        let plan = BuildPlan::new(forest, &mut layout)?;
        let built = Clouds {
            form: self,
            rows,
            points: queue.empty(self.dtype, &[self.clouds, rows, self.dimensions])?,
            labels: queue.empty(DType::I64, &[self.clouds, rows])?,
            next_labels: queue.empty(DType::I64, &[self.clouds])?,
            forest,
            trees: queue.empty(DType::U8, &[forest.bytes()])?,
            built_at: queue.place()?,
            is_captured: false.into(),
        };
        launch_over(operands, self.ordinal, &queue.exec, &layout, |gpu, workspace| {
            let (kernel, launch) =
                (kernels::INDEX_GATHER.of(self.dtype.tag()), Launch::striding(self.clouds * (rows + 1)));
            gpu.launch(&kernel, launch, &IndexParams { store: built.store(), ..params })?;
            plan.run(gpu, workspace, &Rows::all(*built.points.tensor()), built.trees.address())
        })?;
        if !matches!(built.built_at, Place::Capture { .. }) {
            queue.synchronize()?;
        }
        Ok(built)
    }
}

impl Clouds {
    pub fn new(exec: &Exec, ordinal: i32, points: &Rows) -> Result<Self> {
        let form = Form { ordinal, dtype: points.tensor.dtype, clouds: points.batch(), dimensions: points.columns() };
        let params = IndexParams { source: points.into(), added: points.into(), ..form.params() };
        form.build(&Queue::new(exec, Device::Cuda(ordinal))?, &reading(points), points.rows(), params)
    }

    fn store(&self) -> Store {
        let [points, labels, next_labels] = [&self.points, &self.labels, &self.next_labels].map(Array::address);
        Store { points: points as _, labels: labels as _, next_labels: next_labels as _, rows: self.rows as u32 }
    }

    fn params(&self) -> IndexParams {
        IndexParams { old: self.store(), ..self.form.params() }
    }

    fn queue(&self, exec: &Exec) -> Result<(Queue, Place)> {
        let queue = Queue::new(exec, Device::Cuda(self.form.ordinal))?;
        let place = queue.place()?;
        require!(
            place == self.built_at || !matches!(self.built_at, Place::Capture { .. }),
            "the index was made in a capture, and exists only in that graph; make another here"
        );
        Ok((queue, place))
    }

    fn queue_for_a_change(&self, exec: &Exec) -> Result<Queue> {
        let (queue, place) = self.queue(exec)?;
        require!(
            place == self.built_at || !matches!(place, Place::Capture { .. }),
            "a graph can change only an index that is made in its own capture"
        );
        require!(
            !self.is_captured.load(Relaxed),
            "a graph has captured a query of this index, so it can no longer change"
        );
        Ok(queue)
    }

    /// Runs a query.
    fn answer<T>(&self, exec: &Exec, work: impl FnOnce(&Queue) -> Result<T>) -> Result<T> {
        let (queue, place) = self.queue(exec)?;
        let result = work(&queue);
        match place {
            _ if place == self.built_at => {}
            Place::Capture { .. } => _ = self.is_captured.fetch_or(result.is_ok(), Relaxed),
            _ => return queue.synchronize().and(result),
        }
        result
    }

    pub fn add(&mut self, exec: &Exec, points: &Rows) -> Result<()> {
        let params = IndexParams { source: points.into(), added: points.into(), ..self.params() };
        *self =
            self.form.build(&self.queue_for_a_change(exec)?, &reading(points), self.rows + points.rows(), params)?;
        Ok(())
    }

    /// For each cloud, how many points stay and how many go. It waits.
    fn tally(&self, gpu: &Gpu, queue: &Queue, removal: Removal, keys: *mut u64) -> Result<(Array, Vec<[u32; 2]>)> {
        let Form { clouds, dtype, .. } = self.form;
        let (on_device, mut tallies) = (queue.empty(DType::I32, &[clouds, 2])?, room_for(clouds)?);
        let params = IndexParams {
            corners: removal.corners,
            removes_inside: removal.inside,
            chosen: [removal.clouds.start as i64, removal.clouds.end as i64],
            tallies: on_device.address() as _,
            keys,
            ..self.params()
        };
        queue.expect_no_capture()?;
        fill(gpu, on_device.address(), clouds * size_of::<[u32; 2]>(), 0)?;
        gpu.launch(
            &kernels::INDEX_MARK.of(dtype.tag()),
            Launch::striding(clouds * self.rows.next_multiple_of(32)),
            &params,
        )?;
        tallies.resize(clouds, [0; 2]);
        queue.download(on_device.tensor(), &mut tallies).map(|()| (on_device, tallies))
    }

    pub fn size(&self, exec: &Exec) -> Result<usize> {
        let (queue, _) = self.queue(exec)?;
        let (_, tallies) = Gpu::with(self.form.ordinal, exec, |gpu| {
            self.tally(gpu, &queue, Removal::default(), std::ptr::null_mut())
        })?;
        Ok(tallies.iter().map(|&[staying, _]| staying as usize).sum())
    }

    pub fn remove(&mut self, exec: &Exec, removal: Removal) -> Result<usize> {
        let (queue, form, mut layout) = (self.queue_for_a_change(exec)?, self.form, Layout::default());
        let sort = SortPlan::up_to(&mut layout, form.clouds * self.rows, 2 * form.clouds as u64)?;
        let (removed, rest) = launch_over(&Operands::default(), form.ordinal, exec, &layout, |gpu, workspace| {
            let (on_device, tallies) = self.tally(gpu, &queue, removal, sort.keys(workspace))?;
            let rows = tallies.iter().map(|&[staying, _]| staying as usize).max().unwrap_or(0);
            let removed = tallies.iter().map(|&[_, going]| going as usize).sum();
            if removed == 0 && rows == self.rows {
                return Ok((0, None));
            }
            let (_, order) = sort.run(gpu, workspace, std::ptr::null_mut())?;
            let params = IndexParams { order, tallies: on_device.address() as _, ..self.params() };
            Ok((removed, Some(form.build(&queue, &Operands::default(), rows, params)?)))
        })?;
        if let Some(rest) = rest {
            *self = rest;
        }
        Ok(removed)
    }
}
