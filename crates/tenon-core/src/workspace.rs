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
}

#[derive(Clone, Debug, Default)]
pub struct Layout {
    bytes: usize,
}

impl Layout {
    /// Reserves as many bytes as the product of `factors`.
    pub fn reserve(&mut self, factors: &[usize]) -> Result<Region> {
        let bytes = factors.iter().fold(1usize, |product, &factor| product.saturating_mul(factor));
        supported!(bytes <= MAX_BYTES - self.bytes, "the workspace would pass the limit of 2^48 bytes");
        let region = Region { start: self.bytes, bytes };
        self.bytes += bytes.next_multiple_of(TENON_WORKSPACE_ALIGNMENT);
        Ok(region)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

/// The caller's scratch memory: aligned, long enough, and apart from every tensor of the call.
#[derive(Debug)]
pub struct Workspace {
    range: Range<usize>,
}

impl Workspace {
    pub(crate) fn new(range: Range<usize>) -> Self {
        Self { range }
    }

    /// The address, unless the call needs no workspace.
    pub fn start(&self) -> Option<usize> {
        (!self.range.is_empty()).then_some(self.range.start)
    }

    pub fn address(&self, region: Region) -> usize {
        assert!(region.start + region.bytes <= self.range.len(), "region outside the workspace");
        self.range.start + region.start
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
        Slices { workspace: self, lent_until: 0, exclusive: PhantomData }
    }
}

pub struct Slices<'a> {
    workspace: &'a Workspace,
    lent_until: usize,
    exclusive: PhantomData<&'a mut [u8]>,
}

impl<'a> Slices<'a> {
    /// Regions must be taken in the order in which they were reserved. Their contents are arbitrary.
    pub fn take<T: Pod>(&mut self, region: Region) -> &'a mut [T] {
        if region.bytes == 0 {
            return &mut [];
        }
        assert!(region.start >= self.lent_until, "workspace regions taken out of order");
        self.lent_until = region.start + region.bytes;
        let start = self.workspace.address(region) as *mut T;
        // SAFETY: the region is aligned, inside the caller's workspace and lent only once, and any bytes are a `T`.
        unsafe { std::slice::from_raw_parts_mut(start, region.bytes / size_of::<T>()) }
    }
}
