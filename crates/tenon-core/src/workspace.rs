//! One [`Layout`] answers a workspace query and divides the workspace up, so the two cannot disagree.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;

use crate::abi::TENON_WORKSPACE_ALIGNMENT;
use crate::tensor::MAX_BYTES;
use crate::{Device, Result, Tensor, supported};

/// A part of a workspace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Region {
    pub start: usize,
    pub bytes: usize,
    /// Whether `start` counts from the packed weights rather than from the scratch.
    kept: bool,
}

/// All that the order of packed weights depends on. Plans of one layer with equal keys can share them.
pub type PackKey = [usize; 6];

#[derive(Clone, Debug, Default)]
pub struct Layout {
    /// The bytes of the scratch, and of the packed weights.
    sizes: [usize; 2],
    pack_key: PackKey,
}

impl Layout {
    /// Reserves as many bytes as the product of `factors`.
    pub fn reserve(&mut self, factors: &[usize]) -> Result<Region> {
        self.add(factors, false)
    }

    /// The same for packed weights, which may be kept between calls.
    pub fn keep(&mut self, factors: &[usize], key: PackKey) -> Result<Region> {
        self.pack_key = key;
        self.add(factors, true)
    }

    fn add(&mut self, factors: &[usize], kept: bool) -> Result<Region> {
        let bytes = factors.iter().fold(1usize, |product, &factor| product.saturating_mul(factor));
        supported!(bytes <= MAX_BYTES - self.bytes(), "the workspace would pass the limit of 2^48 bytes");
        let end = &mut self.sizes[usize::from(kept)];
        let region = Region { start: *end, bytes, kept };
        *end += bytes.next_multiple_of(TENON_WORKSPACE_ALIGNMENT);
        Ok(region)
    }

    /// What a call needs if it packs its own weights.
    pub fn bytes(&self) -> usize {
        self.scratch_bytes() + self.packed_bytes()
    }

    pub fn scratch_bytes(&self) -> usize {
        self.sizes[0]
    }

    pub fn packed_bytes(&self) -> usize {
        self.sizes[1]
    }

    pub fn pack_key(&self) -> PackKey {
        self.pack_key
    }
}

/// The caller's scratch memory: aligned, long enough, and apart from every tensor of the call.
#[derive(Debug)]
pub struct Workspace {
    /// The scratch, and the packed weights.
    ranges: [Range<usize>; 2],
    is_packed: bool,
}

impl Workspace {
    pub(crate) fn new(range: Range<usize>) -> Self {
        Self { ranges: [range, 0..0], is_packed: false }
    }

    /// At an address that nothing may use, for listing a plan's launches.
    pub fn imagined(layout: &Layout, is_packed: bool) -> Self {
        Self { is_packed, ..Self::new(MAX_BYTES..MAX_BYTES + layout.bytes()).divided(layout) }
    }

    /// Gives the end of the memory to the packed weights.
    pub fn divided(self, layout: &Layout) -> Self {
        let [all, _] = self.ranges;
        let middle = all.end - layout.packed_bytes();
        Self { ranges: [all.start..middle, middle..all.end], is_packed: false }
    }

    /// With the packed weights in memory of their own.
    ///
    /// # Safety
    /// `range` is aligned memory on the call's device. Nothing else writes it, nor reads it unless `is_packed`.
    pub unsafe fn with_weights(self, range: Range<usize>, is_packed: bool) -> Self {
        let [scratch, _] = self.ranges;
        Self { ranges: [scratch, range], is_packed }
    }

    /// Whether an earlier call has packed the weights, which then must not be written.
    pub fn is_packed(&self) -> bool {
        self.is_packed
    }

    /// An address in it, unless the call needs no workspace.
    pub fn start(&self) -> Option<usize> {
        self.ranges.iter().find(|range| !range.is_empty()).map(|range| range.start)
    }

    pub fn address(&self, region: Region) -> usize {
        let range = &self.ranges[usize::from(region.kept)];
        assert!(region.start + region.bytes <= range.len(), "region outside the workspace");
        range.start + region.start
    }

    /// For a kernel's parameters: null if the region is empty.
    pub fn pointer<T>(&self, region: Region) -> *mut T {
        if region.bytes == 0 { std::ptr::null_mut() } else { self.address(region) as *mut T }
    }

    /// A region as int32 words, for a step that takes its input as a tensor. [`Self::slices`] must leave it alone.
    pub fn words(&self, name: &'static str, region: Region, device: Device) -> Result<Tensor> {
        // SAFETY: the region is inside the workspace, which outlives the call.
        unsafe { Tensor::words(name, self.address(region), region.bytes / 4, device) }
    }

    /// Lends a CPU call's workspace out as slices.
    pub fn slices(&mut self) -> Slices<'_> {
        Slices { workspace: self, lent_until: [0; 2], exclusive: PhantomData }
    }
}

pub struct Slices<'a> {
    workspace: &'a Workspace,
    lent_until: [usize; 2],
    exclusive: PhantomData<&'a mut [u8]>,
}

impl<'a> Slices<'a> {
    /// Regions must be taken in the order in which they were reserved. Their contents are arbitrary.
    pub fn take<T: Pod>(&mut self, region: Region) -> &'a mut [T] {
        assert!(!(region.kept && self.workspace.is_packed), "packed weights are shared");
        // SAFETY: the region is aligned, inside the caller's workspace and lent only once, and any bytes are a `T`.
        unsafe { &mut *self.lend(region) }
    }

    /// The packed weights, which `pack` first fills unless they were kept.
    pub fn weights<T: Pod>(&mut self, region: Region, pack: impl FnOnce(&mut [T]) -> Result<()>) -> Result<&'a [T]> {
        if self.workspace.is_packed {
            // SAFETY: as in `take`, except that other calls may be reading it too.
            return Ok(unsafe { &*self.lend(region) });
        }
        let packed = self.take(region);
        pack(packed).map(|()| &*packed)
    }

    fn lend<T>(&mut self, region: Region) -> *mut [T] {
        if region.bytes == 0 {
            return &mut [];
        }
        let lent_until = &mut self.lent_until[usize::from(region.kept)];
        assert!(region.start >= *lent_until, "workspace regions taken out of order");
        *lent_until = region.start + region.bytes;
        std::ptr::slice_from_raw_parts_mut(self.workspace.address(region) as *mut T, region.bytes / size_of::<T>())
    }
}
