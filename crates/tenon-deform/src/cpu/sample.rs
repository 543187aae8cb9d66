//! Where the taps of a tile's pixels read, and with which weights.

use std::ops::Range;

use tenon_core::cpu::{Floats, Real};

use super::MAX_TILE_PIXELS;
use super::images::{BORDER_TOP, Images};
use crate::check::{Conv, Shape};

/// The output pixels of a tile, as (image, row, column).
pub struct Positions {
    all: [[usize; 3]; MAX_TILE_PIXELS],
    /// The image, and the input row and column of the first tap, counted from the border's last. Float64 holds them
    /// exactly, and has the vector instructions that 64-bit integers lack.
    origins: [[f64; MAX_TILE_PIXELS]; 3],
    count: usize,
    width: usize,
}

impl Positions {
    /// `pixels` are numbered across the whole batch.
    pub fn new(shape: &Shape, pixels: Range<usize>) -> Self {
        let ([height, width], first) = (shape.output, pixels.start);
        let mut positions =
            Self { all: [[0; 3]; MAX_TILE_PIXELS], origins: [[0.0; MAX_TILE_PIXELS]; 3], count: pixels.len(), width };
        let mut at = [first / width / height, first / width % height, first % width];
        for i in 0..pixels.len() {
            let along = |axis: usize| ((at[1 + axis] * shape.stride[axis] + 1) as i64 - shape.pad[axis] as i64) as f64;
            let [images, tops, lefts] = &mut positions.origins;
            (positions.all[i], images[i], tops[i], lefts[i]) = (at, at[0] as i64 as f64, along(0), along(1));
            at = match at {
                [image, y, x] if x + 1 < width => [image, y, x + 1],
                [image, y, _] if y + 1 < height => [image, y + 1, 0],
                [image, ..] => [image + 1, 0, 0],
            };
        }
        positions
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn all(&self) -> &[[usize; 3]] {
        &self.all[..self.count]
    }

    /// The first position and the indices of each stretch that lies in one row.
    pub fn rows(&self) -> impl Iterator<Item = ([usize; 3], Range<usize>)> {
        let mut end = 0;
        std::iter::from_fn(move || {
            let (start, first) = (end, *self.all[..self.count].get(end)?);
            end = self.count.min(start + self.width - first[2]);
            Some((first, start..end))
        })
    }
}

/// Where one tap of each pixel of a tile reads. Arrays of fields let the arithmetic vectorise.
pub struct Samples<R> {
    /// The upper left corner's pixel.
    pub index: [usize; MAX_TILE_PIXELS],
    pub weights: [[R; MAX_TILE_PIXELS]; 4],
    /// Down and across.
    pub fractions: [[R; MAX_TILE_PIXELS]; 2],
    pub mask: [R; MAX_TILE_PIXELS],
    pub count: usize,
}

impl<R: Real> Default for Samples<R> {
    fn default() -> Self {
        let zeros = [R::ZERO; MAX_TILE_PIXELS];
        Self { index: [0; _], weights: [zeros; 4], fractions: [zeros; 2], mask: [R::ONE; _], count: 0 }
    }
}

pub struct Sampler<'a, R> {
    shape: &'a Shape,
    pub images: Images<'a, R>,
    offset: (Floats, [isize; 4]),
    mask: Option<(Floats, [isize; 4])>,
}

impl<'a, R: Real> Sampler<'a, R> {
    pub fn new(conv: &'a Conv, images: Images<'a, R>) -> Self {
        let strided = |tensor| (Floats::new(tensor), tenon_core::Tensor::stride_array(tensor));
        Self { shape: &conv.shape, images, offset: strided(&conv.offset), mask: conv.mask.as_ref().map(strided) }
    }

    /// Also starts to fetch the channel that is `ahead`, since a tile reads too many for the processor to foresee.
    #[inline(always)]
    fn read(from: &(Floats, [isize; 4]), positions: &Positions, channel: usize, ahead: isize, target: &mut [R]) {
        let (values, strides) = from;
        for ([image, y, x], range) in positions.rows() {
            let first: isize =
                [image, channel, y, x].iter().zip(strides).map(|(&index, stride)| index as isize * stride).sum();
            if strides[3] == 1 {
                values.prefetch(first + ahead * strides[1], range.len());
            }
            values.read(first, strides[3], &mut target[range]);
        }
    }

    #[inline(always)]
    pub fn locate(&self, positions: &Positions, offset_group: usize, tap: usize, samples: &mut Samples<R>) {
        let (shape, shift) = (self.shape, offset_group * self.shape.taps() + tap);
        let Samples { index, weights: [a, b, c, d], fractions: [down, across], mask, count } = samples;
        Self::read(&self.offset, positions, 2 * shift, 4, down);
        Self::read(&self.offset, positions, 2 * shift + 1, 4, across);
        if let Some(values) = &self.mask {
            Self::read(values, positions, shift, 2, mask);
        }
        let in_kernel = [tap / shape.kernel[1] * shape.dilation[0], tap % shape.kernel[1] * shape.dilation[1]];
        let [in_kernel, [height, width], [rows, pitch]] =
            [in_kernel, shape.input, Images::<R>::padded_size(shape)].map(|pair| pair.map(|size| size as f64));
        let ([images, tops, lefts], first_image) = (&positions.origins, self.images.first as f64);
        *count = positions.count;
        for i in 0..positions.count.next_multiple_of(8).min(MAX_TILE_PIXELS) {
            let ((dy, fy), (dx, fx)) = (split(down[i]), split(across[i]));
            let (upper, lower) = (mask[i] * (R::ONE - fy), mask[i] * fy);
            (down[i], across[i]) = (fy, fx);
            (a[i], b[i], c[i], d[i]) = (upper * (R::ONE - fx), upper * fx, lower * (R::ONE - fx), lower * fx);

            let (row, column) = (tops[i] + in_kernel[0] + dy, lefts[i] + in_kernel[1] + dx);
            let inside = (row >= 0.0) & (row <= height) & (column >= 0.0) & (column <= width);
            let pixel = ((images[i] - first_image) * rows + (BORDER_TOP - 1) as f64 + row) * pitch + column;
            index[i] = to_index(if inside { pixel } else { 0.0 });
        }
    }
}

/// Of a whole number from 0 to 2^52. Unlike `as`, it vectorises.
#[inline(always)]
fn to_index(value: f64) -> usize {
    const SHIFT: f64 = (1u64 << 52) as f64;
    ((value + SHIFT).to_bits() ^ SHIFT.to_bits()) as usize
}

/// The whole part and the fraction of an offset, so that a large pixel index cannot round the fraction away.
/// An offset beyond every image is outside whatever its sign, and NaN gives 0 and NaN.
#[inline(always)]
fn split<R: Real>(offset: R) -> (f64, R) {
    let far = R::from_f64((1u64 << 60) as f64);
    let bounded = if offset.abs() > far { far } else { offset };
    let whole = if bounded <= far { bounded.floor() } else { R::ZERO };
    (whole.to_f64(), bounded - whole)
}
