//! Conversions between sparse and dense tensors, and pooling over whole samples.

use std::ptr::null_mut;

use tenon_core::{Exec, Layout, Region, Result, Tensor, Workspace};
use tenon_cuda::OnGpu;
use tenon_cuda::params::AnyFloats;
use tenon_cuda::sort::{SortPlan, fill};
use tenon_cuda::{Gpu, Launch, Limits};

use super::kernels;
use super::primitives::{CompactionPlan, HashPlan};
use crate::check::{Dense, DenseSites, FromDense, GlobalPool, ToDense};
use crate::params::{Compaction, DenseParams, GlobalPoolParams, SiteList};
use crate::report::Source;

impl Dense {
    fn cell_count(&self) -> usize {
        self.dense.count() / self.channels().max(1)
    }

    fn params(&self, features: Option<Tensor>, source: Source) -> DenseParams {
        DenseParams {
            sites: SiteList::new(&self.sites, &self.report, source),
            features: AnyFloats::optional(&features),
            dense: AnyFloats { strides: self.strides().map(|stride| stride as i64), ..AnyFloats::new(&self.dense) },
            channels: self.channels() as i64,
            compaction: Compaction { items: self.cell_count() as i64, ..Compaction::default() },
        }
    }
}

impl OnGpu for ToDense {
    type Plan = HashPlan;

    fn plan(&self, _: &Exec, _: &Limits, layout: &mut Layout) -> Result<HashPlan> {
        HashPlan::for_index(layout, self.0.sites.capacity(), 1)
    }

    fn run(&self, gpu: &Gpu, _: &Exec, hash: &HashPlan, workspace: &Workspace) -> Result<()> {
        let (dense, params) = (&self.0.dense, self.0.params(Some(self.1), Source::ToDense));
        hash.index(gpu, workspace, params.sites, None)?;
        let bytes = dense.count() * dense.dtype.size();
        if dense.is_gapless() && dense.reach().start == 0 && (dense.address() | bytes).is_multiple_of(4) {
            fill(gpu, dense.address(), bytes, 0)?;
        } else {
            gpu.launch(&kernels::DENSE_CLEAR, Launch::striding(dense.count()), &params)?;
        }
        gpu.launch(&kernels::DENSE_SCATTER, Launch::striding(self.1.count()), &params)
    }
}

impl OnGpu for FromDense {
    type Plan = ();

    fn plan(&self, _: &Exec, _: &Limits, _: &mut Layout) -> Result<()> {
        Ok(())
    }

    fn run(&self, gpu: &Gpu, _: &Exec, (): &(), _: &Workspace) -> Result<()> {
        gpu.launch(
            &kernels::DENSE_GATHER,
            Launch::striding(self.1.count()),
            &self.0.params(Some(self.1), Source::FromDense),
        )
    }
}

impl OnGpu for DenseSites {
    type Plan = CompactionPlan;

    fn plan(&self, _: &Exec, _: &Limits, layout: &mut Layout) -> Result<CompactionPlan> {
        CompactionPlan::new(layout, self.0.cell_count())
    }

    fn run(&self, gpu: &Gpu, _: &Exec, compaction: &CompactionPlan, workspace: &Workspace) -> Result<()> {
        let params =
            DenseParams { compaction: compaction.params(workspace), ..self.0.params(None, Source::DenseSites) };
        gpu.launch(&kernels::DENSE_MARK, compaction.launch(), &params)?;
        gpu.launch(&kernels::DENSE_LIST, compaction.launch(), &params)
    }
}

impl GlobalPool {
    /// Each sample's rows are reduced in this many parts, which are then reduced in order.
    fn parts(&self) -> usize {
        (self.sites.capacity() / self.sites.grid.batch_size as usize).isqrt().max(1)
    }
}

impl OnGpu for GlobalPool {
    /// With the parts' results.
    type Plan = (SortPlan, Region);

    fn plan(&self, _: &Exec, _: &Limits, layout: &mut Layout) -> Result<Self::Plan> {
        let sort = SortPlan::up_to(layout, self.sites.capacity(), self.sites.grid.batch_size as u64)?;
        Ok((sort, layout.reserve(&[self.output.count(), self.parts(), size_of::<f64>()])?))
    }

    fn run(&self, gpu: &Gpu, _: &Exec, (sort, partial): &Self::Plan, workspace: &Workspace) -> Result<()> {
        let mut params = GlobalPoolParams {
            sites: SiteList::new(&self.sites, &self.report, Source::GlobalPool),
            features: AnyFloats::new(&self.features),
            output: AnyFloats::new(&self.output),
            channels: self.output.shape()[1] as i64,
            keys: sort.keys(workspace),
            partial: workspace.address(*partial) as _,
            parts: self.parts() as i64,
            reduction: self.reduction as i32,
            ..GlobalPoolParams::default()
        };
        gpu.launch(&kernels::GLOBAL_KEYS, Launch::striding(self.sites.capacity()), &params)?;
        (params.sorted_keys, params.sorted_rows) = sort.run(gpu, workspace, null_mut())?;
        gpu.launch(&kernels::GLOBAL_PARTS, Launch::striding(self.output.count() * self.parts()), &params)?;
        gpu.launch(&kernels::GLOBAL_MERGE, Launch::striding(self.output.count()), &params)
    }
}
