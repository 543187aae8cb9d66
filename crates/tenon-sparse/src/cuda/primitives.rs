//! The host's side of the hash table, compaction, and totals over sorted runs.

use tenon_core::{Layout, Region, Result, Workspace};
use tenon_cuda::sort::fill;
use tenon_cuda::{Gpu, Kernel, Launch};

use super::kernels;
use crate::params::*;

const THREADS: usize = Launch::THREADS as usize;

/// One table or several. Each is its keys and then its rows, in one region so that one launch clears all.
#[derive(Clone, Copy, Debug)]
pub struct HashPlan {
    region: Region,
    slots: usize,
}

impl HashPlan {
    /// Slots are numbered in 32 bits, with room to wrap round.
    pub const MAX_KEYS: usize = (1 << 32) - 128;
    const SLOT_BYTES: usize = size_of::<u64>() + size_of::<u32>();

    /// For about `slots` slots, which must be at least as many as there will be keys.
    pub fn new(layout: &mut Layout, slots: usize) -> Result<Self> {
        Self::side_by_side(layout, slots, 1)
    }

    fn side_by_side(layout: &mut Layout, slots: usize, tables: usize) -> Result<Self> {
        // An even number keeps the next table's keys aligned.
        let slots = slots.min(Self::MAX_KEYS) / 6 * 6 + 64;
        Ok(Self { region: layout.reserve(&[tables, slots, Self::SLOT_BYTES])?, slots })
    }

    /// For an index of each of `lists` lists of `sites`. Most look-ups miss, and a miss ends at the first free slot.
    pub fn for_index(layout: &mut Layout, sites: usize, lists: usize) -> Result<Self> {
        Self::side_by_side(layout, 4 * sites, lists)
    }

    fn table(&self, workspace: &Workspace, index: usize) -> HashParams {
        let start = workspace.address(self.region) + index * self.slots * Self::SLOT_BYTES;
        HashParams { keys: start as _, rows: (start + self.slots * size_of::<u64>()) as _, slots: self.slots as u32 }
    }

    /// Returns the first table.
    pub fn clear(&self, gpu: &Gpu, workspace: &Workspace) -> Result<HashParams> {
        fill(gpu, workspace.address(self.region), self.region.bytes, u32::MAX).map(|()| self.table(workspace, 0))
    }

    /// Fills a table with each list, reports the sites that are outside or duplicated, and returns the first table.
    pub fn index(
        &self,
        gpu: &Gpu,
        workspace: &Workspace,
        first: SiteList,
        second: Option<SiteList>,
    ) -> Result<HashParams> {
        let lists = [first, second.unwrap_or(first)];
        let params = IndexParams { lists, hashes: [self.clear(gpu, workspace)?, self.table(workspace, 1)] };
        let mut launch = Launch::striding(lists[0].capacity.max(lists[1].capacity) as usize);
        launch.blocks[1] += usize::from(second.is_some());
        gpu.launch(&kernels::INDEX, launch, &params).map(|()| params.hashes[0])
    }
}

#[derive(Clone, Copy, Debug)]
pub struct CompactionPlan {
    items: usize,
    span: usize,
    marks: Region,
    totals: Region,
}

impl CompactionPlan {
    /// Every block reads every block's total, so there are few of them.
    const BLOCKS: usize = 1024;

    pub fn new(layout: &mut Layout, items: usize) -> Result<Self> {
        Self::side_by_side(layout, items, 1)
    }

    /// With marks and totals for several tests of the same items.
    pub fn side_by_side(layout: &mut Layout, items: usize, tests: usize) -> Result<Self> {
        let span = items.div_ceil(Self::BLOCKS).clamp(1, 1 << 31).next_multiple_of(THREADS);
        let marks = layout.reserve(&[tests, items.next_multiple_of(THREADS) / 8])?;
        Ok(Self {
            items,
            span,
            marks,
            totals: layout.reserve(&[tests, items.div_ceil(span).max(1), size_of::<u32>()])?,
        })
    }

    /// Has a block even for no items, to store the count.
    pub fn launch(&self) -> Launch {
        Launch::blocks(self.items.div_ceil(self.span).max(1))
    }

    pub fn params(&self, workspace: &Workspace) -> Compaction {
        let (marks, totals) = (workspace.address(self.marks) as _, workspace.address(self.totals) as _);
        Compaction { marks, totals, items: self.items as i64, span: self.span as i64 }
    }
}

/// See `kernels/sparse/runs.cuh`.
#[derive(Clone, Copy, Debug)]
pub struct RunPlan {
    count: usize,
    columns: usize,
    /// Of each level. There are none where no run can fill a piece.
    slots: [usize; 2],
    pieces: [Region; 2],
}

impl RunPlan {
    /// For `count` sorted keys, whose totals take in at most `longest` terms of `columns` values of `value_bytes`.
    pub fn new(layout: &mut Layout, count: usize, longest: usize, columns: usize, value_bytes: usize) -> Result<Self> {
        let slots = [RUN_PIECE, RUN_PIECE * RUN_PIECE]
            .map(|size| if longest < size as usize { 0 } else { count / size as usize });
        let pieces =
            [layout.reserve(&[slots[0], columns, value_bytes])?, layout.reserve(&[slots[1], columns, value_bytes])?];
        Ok(Self { count, columns, slots, pieces })
    }

    /// Fills in the `runs` of `params`, and totals the pieces with `kernel`.
    pub fn run<P: Copy>(
        &self,
        gpu: &Gpu,
        workspace: &Workspace,
        keys: *const u64,
        kernel: &Kernel<P>,
        params: &mut P,
        runs: fn(&mut P) -> &mut RunParams,
    ) -> Result<()> {
        let (count, columns, pieces) =
            (self.count as u32, self.columns as u32, self.pieces.map(|region| workspace.pointer(region)));
        for (level, slots) in (1..).zip(self.slots) {
            *runs(params) = RunParams { keys, count, columns, level, pieces };
            gpu.launch(kernel, Launch::striding(slots * self.columns), params)?;
        }
        Ok(())
    }
}
