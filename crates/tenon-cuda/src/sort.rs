//! The host's side of `kernels/common/sort.cu`.

use tenon_core::{Layout, Region, Result, Workspace};

use crate::params::{FillParams, RADIX_BITS, SORT_GROUP, SORT_ROUND, SortParams};
use crate::{Gpu, Launch, kernels};

/// Loads the sort and the fill ahead of their first use.
pub fn load(gpu: &Gpu) -> Result<()> {
    gpu.load(kernels::SORT_MOVE.modules())
}

/// `bytes` is a multiple of 4.
pub fn fill(gpu: &Gpu, address: usize, bytes: usize, value: u32) -> Result<()> {
    let params = FillParams { words: address as _, count: bytes as i64 / 4, value };
    gpu.launch(&kernels::FILL_WORDS, Launch::striding(bytes.div_ceil(16)), &params)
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
    /// For each pass.
    group_histograms: Region,
}

impl SortPlan {
    const BLOCKS: usize = (SORT_GROUP * SORT_GROUP) as usize;

    /// Only the low `bits` of a key count.
    pub fn new(layout: &mut Layout, items: usize, bits: u32) -> Result<Self> {
        let span = items.div_ceil(Self::BLOCKS).max(1).next_multiple_of(SORT_ROUND as usize);
        let mut pair =
            |size: usize| -> Result<_> { Ok([layout.reserve(&[items, size])?, layout.reserve(&[items, size])?]) };
        let (keys, indices) = (pair(size_of::<u64>())?, pair(size_of::<u32>())?);
        let histograms = layout.reserve(&[items.div_ceil(span), 1 << RADIX_BITS, size_of::<u32>()])?;
        let passes = bits.div_ceil(RADIX_BITS).max(1) as usize;
        let group_histograms =
            layout.reserve(&[passes, items.div_ceil(span * SORT_GROUP as usize), 1 << RADIX_BITS, size_of::<u32>()])?;
        Ok(Self { items, span, passes, keys, indices, histograms, group_histograms })
    }

    /// For keys up to `largest`.
    pub fn up_to(layout: &mut Layout, items: usize, largest: u64) -> Result<Self> {
        Self::new(layout, items, u64::BITS - largest.leading_zeros())
    }

    /// Where the keys go before the sort.
    pub fn keys(&self, workspace: &Workspace) -> *mut u64 {
        workspace.address(self.keys[0]) as _
    }

    /// Returns the sorted keys and their indices, or with a `target` that is not null, writes only the indices there.
    pub fn run(&self, gpu: &Gpu, workspace: &Workspace, target: *mut u32) -> Result<(*const u64, *const u32)> {
        let (mut keys, mut values) = (self.keys(workspace).cast_const(), std::ptr::null());
        let groups = workspace.address(self.group_histograms);
        fill(gpu, groups, self.group_histograms.bytes, 0)?;
        for pass in 0..self.passes {
            let (side, to_target) = ((pass + 1) % 2, pass + 1 == self.passes && !target.is_null());
            let params = SortParams {
                keys,
                values,
                sorted_keys: if to_target { 0 } else { workspace.address(self.keys[side]) } as _,
                sorted_values: if to_target { target } else { workspace.address(self.indices[side]) as _ },
                histograms: workspace.address(self.histograms) as _,
                group_histograms: (groups + pass * (self.group_histograms.bytes / self.passes)) as _,
                items: self.items as u32,
                span: self.span as u32,
                shift: pass as u32 * RADIX_BITS,
            };
            for kernel in [&kernels::SORT_COUNT, &kernels::SORT_MOVE] {
                gpu.launch(kernel, Launch::blocks(self.items.div_ceil(self.span)), &params)?;
            }
            (keys, values) = (params.sorted_keys, params.sorted_values);
        }
        Ok((keys, values))
    }
}
