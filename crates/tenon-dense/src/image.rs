//! A map with its channels last and a border of one zero pixel, so that a 3 x 3 window is three plain runs.

use tenon_core::{DType, Exec, Result};
use tenon_runtime::{Array, Buffer};

use crate::with_scratch;

pub struct Image {
    pub height: usize,
    pub width: usize,
    pub channels: usize,
    values: Buffer,
}

impl Image {
    /// Calls `fill` with each row's number, its values, and `scratch` values that are the thread's own.
    pub fn by_rows(
        exec: &Exec,
        [height, width, channels]: [usize; 3],
        scratch: usize,
        fill: impl Fn(usize, &mut [f32], &mut [f32]) + Sync,
    ) -> Result<Self> {
        /// Neighbouring rows read the same input, so one thread takes several.
        const BAND: usize = 4;
        let (mut values, pitch) = (Buffer::new(exec, &[height + 2, width + 2, channels])?, (width + 2) * channels);
        let bands = values.chunks_mut(BAND * pitch).enumerate();
        with_scratch(exec, [scratch], bands, |(band, rows), [scratch]| {
            for (y, row) in (band * BAND..).zip(rows.chunks_exact_mut(pitch)) {
                if y == 0 || y > height {
                    row.fill(0.0);
                } else {
                    row[..channels].fill(0.0);
                    row[pitch - channels..].fill(0.0);
                    fill(y - 1, &mut row[channels..pitch - channels], scratch);
                }
            }
        })?;
        Ok(Self { height, width, channels, values })
    }

    /// From the pixel above and to the left of (`y`, `x`) on.
    #[inline(always)]
    pub(crate) fn bordered(&self, y: usize, x: usize) -> &[f32] {
        &self.values[(y * (self.width + 2) + x) * self.channels..]
    }

    #[inline(always)]
    pub fn row(&self, y: usize) -> &[f32] {
        &self.bordered(y + 1, 1)[..self.width * self.channels]
    }

    /// The row below the last and the column past the last are zeros.
    #[inline(always)]
    pub fn pixel(&self, y: usize, x: usize) -> &[f32] {
        &self.bordered(y + 1, x + 1)[..self.channels]
    }

    /// With the border.
    pub fn values_mut(&mut self) -> &mut [f32] {
        &mut self.values
    }

    /// As a tensor [1, channels, height, width], for an operator.
    ///
    /// # Safety
    /// As for [`Buffer::view`].
    pub unsafe fn view(&self) -> Array {
        let (shape, pitch) = ([1, self.channels, self.height, self.width], (self.width + 2) * self.channels);
        let strides = [0, 1, pitch as isize, self.channels as isize];
        // SAFETY: the caller's promise.
        unsafe { self.values.view(DType::F32, pitch + self.channels, &shape, &strides) }
    }

    /// The mean of each square of `side`, which divides both sizes.
    pub fn pooled(&self, exec: &Exec, side: usize) -> Result<Self> {
        let (channels, factor) = (self.channels, 1.0 / (side * side) as f32);
        Self::by_rows(exec, [self.height / side, self.width / side, channels], 0, |y, means, _| {
            means.fill(0.0);
            for row in (y * side..).take(side).map(|y| self.row(y)) {
                for (means, pixels) in means.chunks_exact_mut(channels).zip(row.chunks_exact(side * channels)) {
                    for pixel in pixels.chunks_exact(channels) {
                        means.iter_mut().zip(pixel).for_each(|(mean, value)| *mean += factor * value);
                    }
                }
            }
        })
    }
}
