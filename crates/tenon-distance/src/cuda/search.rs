//! Launches the searches of `kernels/distance/search.cu`, in which a warp answers each query.

use tenon_core::{DType, Layout, Region, Result, Workspace};
use tenon_cuda::{Gpu, Launch, Limits};

use super::kernels;
use crate::params::SearchParams;

/// A short list has a place in each lane.
const SHORT_LIST: usize = 32;
const BLOCK_WARPS: usize = Launch::THREADS as usize / 32;
/// Each warp of a launch has a long list of its own, so there are only as many as keep the GPU busy.
const LONG_LIST_BLOCKS: usize = 4;

#[derive(Debug)]
pub struct ListPlan {
    real: DType,
    k: usize,
    kept: usize,
    /// Of a long list.
    room: usize,
    launch: Launch,
    keys: Region,
    numbers: Region,
}

impl ListPlan {
    pub fn new(
        real: DType,
        [queries, points]: [usize; 2],
        k: usize,
        limits: &Limits,
        layout: &mut Layout,
    ) -> Result<Self> {
        let (kept, mut launch) = (k.min(points).max(1), Launch::striding(queries.saturating_mul(32 * k.min(1))));
        let room = if kept > SHORT_LIST { 2 * kept + 32 } else { 0 };
        if room > 0 {
            launch.blocks[0] = launch.blocks[0].min(LONG_LIST_BLOCKS * limits.multiprocessors);
        }
        let lists = queries.min(launch.blocks[0] * BLOCK_WARPS);
        let (keys, numbers) =
            (layout.reserve(&[lists, room, real.size()])?, layout.reserve(&[lists, room, size_of::<u32>()])?);
        Ok(Self { real, k, kept, room, launch, keys, numbers })
    }

    /// `among` is the part of the kernel's name that says where it looks.
    pub fn run(&self, gpu: &Gpu, workspace: &Workspace, among: &str, params: SearchParams) -> Result<()> {
        let params = SearchParams {
            k: self.k as i64,
            kept: self.kept as u32,
            list_keys: workspace.pointer(self.keys),
            list_numbers: workspace.pointer(self.numbers),
            room: self.room as u64,
            ..params
        };
        let length = if self.room > 0 { "long" } else { "short" };
        gpu.launch(&kernels::SEARCH.of(format_args!("{among}_{length}_{}", self.real.tag())), self.launch, &params)
    }
}
