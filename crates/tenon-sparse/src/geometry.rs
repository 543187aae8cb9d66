//! Sites, keys and windows on the host. `kernels/sparse/geometry.cuh` is the same arithmetic for the GPU.

use std::array::from_fn;

use crate::params::{Grid, Window};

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
