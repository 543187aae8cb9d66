//! Sites, keys and windows on the host. `kernels/sparse/geometry.cuh` is the same arithmetic for the GPU.

use std::array::from_fn;

use crate::params::{Grid, OCTREE_BATCH_SHIFT, Window};

pub const AXES: usize = 4;

#[derive(Clone, Copy, Debug, Default)]
pub struct Site {
    pub batch: i64,
    pub at: [i64; AXES],
}

impl Grid {
    /// The first axis that the caller's coordinates have.
    pub(crate) fn first_axis(&self) -> usize {
        AXES - self.dimensions as usize
    }

    pub(crate) fn is_bounded(&self) -> bool {
        self.lower == [0; AXES]
    }

    /// The number of sites, which is above every key.
    pub(crate) fn volume(&self) -> u128 {
        self.extent.iter().fold(self.batch_size as u128, |volume, &extent| volume.saturating_mul(extent as u128))
    }

    /// The position along an axis, counted from the grid's edge.
    #[inline(always)]
    pub(crate) fn index(&self, axis: usize, coordinate: i64) -> Option<u64> {
        Some(coordinate.wrapping_sub(self.lower[axis]) as u64).filter(|&index| index < self.extent[axis] as u64)
    }

    #[inline(always)]
    pub(crate) fn key(&self, site: &Site) -> Option<u64> {
        let batch = Some(site.batch as u64).filter(|&batch| batch < self.batch_size as u64)?;
        (0..AXES).try_fold(batch, |key, axis| Some(key * self.extent[axis] as u64 + self.index(axis, site.at[axis])?))
    }

    pub(crate) fn site(&self, mut key: u64) -> Site {
        let mut at = [0; AXES];
        for axis in (self.first_axis()..AXES).rev() {
            at[axis] = (key % self.extent[axis] as u64) as i64 + self.lower[axis];
            key /= self.extent[axis] as u64;
        }
        Site { batch: key as i64, at }
    }
}

impl Window {
    pub(crate) fn sizes(&self) -> [usize; AXES] {
        from_fn(|axis| self.kernel[axis].value as usize)
    }

    pub(crate) fn taps(&self) -> usize {
        self.sizes().iter().product()
    }

    /// The most outputs that one input reaches.
    pub(crate) fn candidates(&self) -> usize {
        self.reach.iter().map(|reach| reach.value as usize).product()
    }

    /// The coordinate that `x` is joined to through tap `k`: an input's if `x` is an output's, or the reverse.
    #[inline(always)]
    pub(crate) fn across(&self, axis: usize, x: i64, k: usize, x_is_output: bool) -> Option<i64> {
        let (stride, shift) =
            (i64::from(self.stride[axis]), k as i64 * i64::from(self.dilation[axis]) - i64::from(self.padding[axis]));
        match stride {
            _ if x_is_output != self.transposed => Some(x * stride + shift),
            1 => Some(x - shift),
            2 => ((x - shift) & 1 == 0).then_some((x - shift) >> 1),
            _ => ((x - shift) % stride == 0).then_some((x - shift) / stride),
        }
    }
}

/// Puts bit j of a number below 2^16 at bit 3j.
pub fn spread_bits(value: u64) -> u64 {
    [(16, 0xff00_00ff), (8, 0xf0_0f00_f00f), (4, 0x0c30_c30c_30c3), (2, 0x2492_4924_9249)]
        .into_iter()
        .fold(value, |bits, (shift, mask)| (bits | bits << shift) & mask)
}

/// The inverse of [`spread_bits`]. It ignores the other bits.
fn gather_bits(bits: u64) -> u64 {
    [(2, 0x0c30_c30c_30c3), (4, 0xf0_0f00_f00f), (8, 0xff00_00ff), (16, 0xffff)]
        .into_iter()
        .fold(bits & 0x2492_4924_9249, |value, (shift, mask)| (value | value >> shift) & mask)
}

/// The octree key of the `index`-th cell of a depth, counted across the batch.
pub fn octree_key(index: u64, depth: usize) -> u64 {
    index >> (3 * depth) << OCTREE_BATCH_SHIFT | index & ((1 << (3 * depth)) - 1)
}

pub fn octree_site(key: u64) -> Site {
    let along = |bit: u32| gather_bits(key >> bit) as i64;
    Site { batch: (key >> OCTREE_BATCH_SHIFT) as i64, at: [0, along(2), along(1), along(0)] }
}

/// The key of one of a node's children.
pub fn octree_child(key: u64, slot: u64) -> u64 {
    let cell = (1 << OCTREE_BATCH_SHIFT) - 1;
    key & !cell | (key << 3 | slot) & cell
}
