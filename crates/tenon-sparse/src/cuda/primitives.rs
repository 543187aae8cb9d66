//! The host's side of the fill, the hash table, compaction and the sort.

use tenon_core::{Layout, Region, Result, Workspace};
use tenon_cuda::{Gpu, Launch};

use super::kernels::{MAPS, SORT};
use crate::params::*;

const THREADS: usize = Launch::THREADS as usize;

/// `bytes` is a multiple of 4.
pub fn fill(gpu: &Gpu, address: usize, bytes: usize, value: u32) -> Result<()> {
    let params = FillParams { words: address as _, count: bytes as i64 / 4, value };
    gpu.launch(&SORT, "sparse_fill", Launch::striding(bytes.div_ceil(16)), &params)
}

/// The keys and then the rows, in one region so that one launch clears both.
#[derive(Clone, Copy, Debug)]
pub struct HashPlan(Region);

impl HashPlan {
    const SLOT_BYTES: usize = size_of::<u64>() + size_of::<u32>();

    /// For about `slots` slots, which must be at least as many as there will be keys.
    pub fn new(layout: &mut Layout, slots: usize) -> Result<Self> {
        layout.reserve(&[slots / 3 * 3 + 64, Self::SLOT_BYTES]).map(Self)
    }

    /// For an index of `sites`. Most look-ups miss, and a miss ends at the first free slot.
    pub fn for_index(layout: &mut Layout, sites: usize) -> Result<Self> {
        Self::new(layout, 4 * sites)
    }

    pub fn clear(&self, gpu: &Gpu, workspace: &Workspace) -> Result<HashParams> {
        let (start, slots) = (workspace.address(self.0), self.0.bytes / Self::SLOT_BYTES);
        fill(gpu, start, self.0.bytes, u32::MAX)?;
        Ok(HashParams { keys: start as _, rows: (start + slots * size_of::<u64>()) as _, slots: slots as u64 })
    }

    /// Replaces the contents by `sites`, and reports those that are outside or duplicated.
    pub fn index(&self, gpu: &Gpu, workspace: &Workspace, sites: &SiteList) -> Result<HashParams> {
        let params = MapParams { input: *sites, hash: self.clear(gpu, workspace)?, ..MapParams::default() };
        gpu.launch(&MAPS, "sparse_index", Launch::striding(sites.capacity as usize), &params).map(|()| params.hash)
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

/// A stable sort of keys that also gives the index each came from.
#[derive(Clone, Copy, Debug)]
pub struct SortPlan {
    items: usize,
    span: usize,
    passes: usize,
    keys: [Region; 2],
    indices: [Region; 2],
    histograms: Region,
}

impl SortPlan {
    /// Every block reads every block's histogram, so there are few of them.
    const BLOCKS: usize = 256;

    /// Only the low `bits` of a key count.
    pub fn new(layout: &mut Layout, items: usize, bits: u32) -> Result<Self> {
        let span = items.div_ceil(Self::BLOCKS).max(1).next_multiple_of(SORT_ROUND as usize);
        let mut pair =
            |size: usize| -> Result<_> { Ok([layout.reserve(&[items, size])?, layout.reserve(&[items, size])?]) };
        let (keys, indices) = (pair(size_of::<u64>())?, pair(size_of::<u32>())?);
        let histograms = layout.reserve(&[items.div_ceil(span), 1 << RADIX_BITS, size_of::<u32>()])?;
        Ok(Self { items, span, passes: bits.div_ceil(RADIX_BITS).max(1) as usize, keys, indices, histograms })
    }

    /// For keys up to `largest`.
    pub fn up_to(layout: &mut Layout, items: usize, largest: u64) -> Result<Self> {
        Self::new(layout, items, u64::BITS - largest.leading_zeros())
    }

    /// Where the keys go before the sort.
    pub fn keys(&self, workspace: &Workspace) -> *mut u64 {
        workspace.address(self.keys[0]) as _
    }

    /// Returns the sorted keys and their indices, which go to `target` unless that is null.
    pub fn run(&self, gpu: &Gpu, workspace: &Workspace, target: *mut u32) -> Result<(*const u64, *const u32)> {
        let (mut keys, mut values) = (self.keys(workspace).cast_const(), std::ptr::null());
        for pass in 0..self.passes {
            let (side, last) = ((pass + 1) % 2, pass + 1 == self.passes);
            let params = SortParams {
                keys,
                values,
                sorted_keys: workspace.address(self.keys[side]) as _,
                sorted_values: if last && !target.is_null() {
                    target
                } else {
                    workspace.address(self.indices[side]) as _
                },
                histograms: workspace.address(self.histograms) as _,
                items: self.items as u32,
                span: self.span as u32,
                shift: pass as u32 * RADIX_BITS,
            };
            for kernel in ["sparse_sort_count", "sparse_sort_move"] {
                gpu.launch(&SORT, kernel, Launch::blocks(self.items.div_ceil(self.span)), &params)?;
            }
            (keys, values) = (params.sorted_keys, params.sorted_values);
        }
        Ok((keys, values))
    }
}
