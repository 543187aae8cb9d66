//! The sums of rows that share sites.

use tenon_core::{Exec, Layout, Result, Workspace};
use tenon_cuda::params::AnyFloats;
use tenon_cuda::{Gpu, Launch, Limits, OnGpu};

use super::kernels;
use crate::check::{Groups, Merge};
use crate::params::MergeParams;

impl OnGpu for Merge {
    type Plan = ();

    fn plan(&self, _: &Exec, _: &Limits, _: &mut Layout) -> Result<()> {
        Ok(())
    }

    fn run(&self, gpu: &Gpu, _: &Exec, (): &(), _: &Workspace) -> Result<()> {
        let [order, ends] = Groups::starts(self.groups.rows).map(|word| (self.groups.words.address() + 4 * word) as _);
        let params = MergeParams {
            rows: AnyFloats::new(&self.rows),
            sums: AnyFloats::new(&self.sums),
            order,
            ends,
            row_count: self.groups.rows as u32,
            site_count: self.groups.sites as u32,
            channels: self.sums.shape()[1] as u32,
            most_rows: self.most_rows as u32,
        };
        gpu.launch(&kernels::SITE_SUMS, Launch::striding(self.sums.count()), &params)
    }
}
