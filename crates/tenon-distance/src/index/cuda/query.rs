//! Queries of an index on a GPU, with results from the call's allocator.

use tenon_core::memory::{Operands, room_for};
use tenon_core::{DType, Exec, Layout, Result, Tensor};
use tenon_cuda::{Launch, Limits};
use tenon_runtime::Array;
use tenon_runtime::plan::launch_over;

use super::{Clouds, reading};
use crate::check::{Axes, Rows};
use crate::cuda::kernels;
use crate::cuda::search::ListPlan;
use crate::params::*;

impl Clouds {
    fn search(&self, queries: &Rows, radius: f64) -> SearchParams {
        let pairs = PairParams {
            sides: [queries.into(), Side { rows: self.rows as u32, ..Side::default() }],
            axes: (&Axes(vec![(self.form.clouds, [1, 1, 0])])).into(),
            metric: METRIC_EUCLIDEAN,
            ..PairParams::default()
        };
        SearchParams {
            rows: InPlaceParams { pairs, sources: [queries.into(), Matrices::default()], team_lanes: 1 },
            tree: self.forest.params(self.trees.address()),
            is_index: true,
            // Its bits are compared, and -0 has the highest.
            radius: radius.abs(),
            labels: self.labels.address() as _,
            ..SearchParams::default()
        }
    }

    pub fn knn(&self, exec: &Exec, queries: &Rows, k: usize, radius: f64) -> Result<[Array; 2]> {
        self.answer(exec, |queue| {
            let (form, shape) = (self.form, [queries.batch_shape(), &[queries.rows(), k]].concat());
            let results = [queue.empty(form.dtype, &shape)?, queue.empty(DType::I64, &shape)?];
            let (sizes, mut layout) = ([form.clouds * queries.rows(), self.rows], Layout::default());
            let lists = ListPlan::new(form.dtype, sizes, k, &Limits::of(form.ordinal, exec)?, &mut layout)?;
            let [distances, indices] = results.each_ref().map(|result| (&Rows::all(*result.tensor())).into());
            launch_over(&reading(queries), form.ordinal, exec, &layout, |gpu, workspace| {
                lists.run(gpu, workspace, "space", SearchParams { distances, indices, ..self.search(queries, radius) })
            })?;
            Ok(results)
        })
    }

    /// It counts first, and waits for that, so that the results take only their own memory.
    pub fn within(&self, exec: &Exec, queries: &Rows, radius: f64) -> Result<[Array; 3]> {
        self.answer(exec, |queue| {
            queue.expect_no_capture()?;
            let (form, count) = (self.form, self.form.clouds * queries.rows());
            let pass = |offsets: &Array, results: Option<[&Array; 2]>| {
                let mut params = SearchParams { offsets: offsets.address() as _, ..self.search(queries, radius) };
                if let Some(results) = results {
                    [params.distances.values.data, params.indices.values.data] = results.map(|it| it.address() as _);
                }
                launch_over(&reading(queries), form.ordinal, exec, &Layout::default(), |gpu, _| {
                    gpu.launch(&kernels::WITHIN.of(form.dtype.tag()), Launch::striding(32 * count), &params)
                })
            };
            let (counts, mut sums) = (queue.empty(DType::I64, &[count])?, room_for::<u64>(count + 1)?);
            pass(&counts, None)?;
            sums.resize(count + 1, 0);
            queue.download(counts.tensor(), &mut sums[1..])?;
            (0..count).for_each(|at| sums[at + 1] += sums[at]);
            let (offsets, total) =
                (queue.upload(DType::I64, &[count + 1], bytemuck::cast_slice(&sums))?, [sums[count] as usize]);
            let (distances, indices) = (queue.empty(form.dtype, &total)?, queue.empty(DType::I64, &total)?);
            pass(&offsets, Some([&distances, &indices])).map(|()| [offsets, distances, indices])
        })
    }

    pub fn points(&self, exec: &Exec, indices: &Tensor, shape: &[usize]) -> Result<Array> {
        self.answer(exec, |queue| {
            let (form, points) = (self.form, queue.empty(self.form.dtype, shape)?);
            let params = IndexParams {
                store: Store { points: points.address() as _, ..Store::default() },
                wanted: indices.address() as _,
                wanted_each: (indices.count() / form.clouds.max(1)) as i64,
                ..self.params()
            };
            launch_over(&Operands::default().reading([indices]), form.ordinal, exec, &Layout::default(), |gpu, _| {
                gpu.launch(&kernels::INDEX_LOOK_UP.of(form.dtype.tag()), Launch::striding(indices.count()), &params)
            })?;
            Ok(points)
        })
    }
}
