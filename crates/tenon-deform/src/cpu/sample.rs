//! Where the taps of a tile's pixels read, and with which weights.

use std::ops::Range;

use pulp::Simd;
use tenon_core::Tensor;
use tenon_core::cpu::{Floats, Real, apart};

use super::images::Images;
use super::positions::{BAND, Positions, STRIP};
use crate::check::{Conv, Shape};
use crate::plan::MAX_TILE_PIXELS;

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

/// The offsets or the mask, as one tile reads them.
struct Source {
    values: Floats,
    strides: [isize; 4],
    /// Of each of the tile's runs, in channel 0.
    starts: [isize; MAX_TILE_PIXELS],
}

impl Source {
    fn new(tensor: &Tensor, positions: &Positions) -> Self {
        let mut starts = [0; _];
        for (start, ([image, y, x], _)) in starts.iter_mut().zip(positions.rows()) {
            *start = tensor.offset([image, 0, y, x]);
        }
        Self { values: Floats::new(tensor), strides: tensor.stride_array(), starts }
    }

    #[inline(always)]
    fn read<R: Real>(&self, positions: &Positions, channel: usize, target: &mut [R; MAX_TILE_PIXELS]) {
        let (values, [_, channel_stride, _, stride]) = (self.values, self.strides);
        for (start, run) in self.starts.iter().zip(positions.runs()) {
            let (first, target) = (start + channel as isize * channel_stride, &mut target[run]);
            // A copy of a known length needs no call.
            match (stride == 1 && target.len() == STRIP).then(|| values.slice(first, STRIP)).flatten() {
                Some(run) => target[..STRIP].copy_from_slice(run),
                None => values.read(first, stride, target),
            }
        }
    }

    #[inline(always)]
    fn prefetch(&self, positions: &Positions, channel: usize) {
        let values = self.values;
        for start in self.starts[..positions.runs().len()].iter().filter(|_| self.strides[3] == 1) {
            values.prefetch(start + channel as isize * self.strides[1], STRIP);
        }
    }
}

pub struct Sampler<'a, R> {
    shape: &'a Shape,
    pub images: &'a Images<'a, R>,
    pub positions: Positions,
    offset: Source,
    mask: Option<Source>,
}

impl<'a, R: Real> Sampler<'a, R> {
    /// `pixels` are numbered across the whole batch.
    pub fn new(conv: &'a Conv, images: &'a Images<'a, R>, pixels: Range<usize>) -> Self {
        let positions = Positions::new(&conv.shape, pixels, images.first);
        let source = |tensor| Source::new(tensor, &positions);
        Self {
            shape: &conv.shape,
            images,
            offset: source(&conv.offset),
            mask: conv.mask.as_ref().map(source),
            positions,
        }
    }

    /// Starts to fetch this tap's share of the pixels around the tile in the next offset group. The taps of a narrow
    /// group do too little with a cache line to hide its miss.
    #[inline(always)]
    fn prefetch_pixels(&self, offset_group: usize, tap: usize) {
        /// Covers a small kernel and most offsets.
        const MARGIN: usize = 5;
        let shape = self.shape;
        if offset_group + 1 < shape.offset_groups && shape.offset_group_channels() <= 32 && shape.stride == [1, 1] {
            let [image, y, x] = self.positions.all()[self.positions.count() - 1];
            let (top, left) = (y / BAND * BAND, x / STRIP * STRIP);
            for y in (top.saturating_sub(MARGIN)..top + BAND + MARGIN).skip(tap).step_by(shape.taps()) {
                self.images.prefetch(offset_group + 1, image, y, left.saturating_sub(MARGIN)..left + STRIP + MARGIN);
            }
        }
    }

    #[inline(always)]
    pub fn locate<S: Simd>(&self, simd: S, offset_group: usize, tap: usize, samples: &mut Samples<R>) {
        apart(
            simd,
            #[inline(always)]
            || self.locate_tap(offset_group, tap, samples),
        )
    }

    #[inline(always)]
    fn locate_tap(&self, offset_group: usize, tap: usize, samples: &mut Samples<R>) {
        let (shape, positions, shift) = (self.shape, &self.positions, offset_group * self.shape.taps() + tap);
        let Samples { index, weights: [a, b, c, d], fractions: [down, across], mask, count } = samples;
        self.offset.read(positions, 2 * shift, down);
        self.offset.read(positions, 2 * shift + 1, across);
        // A tile reads too many channels for the processor to foresee.
        let later = shift + 5;
        self.offset.prefetch(positions, 2 * later);
        self.offset.prefetch(positions, 2 * later + 1);
        if let Some(source) = &self.mask {
            source.read(positions, shift, mask);
            source.prefetch(positions, later);
        }
        *count = positions.count();

        // Two loops, since float64 would halve the width of the first.
        let (padded, mut whole) = (count.next_multiple_of(8).min(MAX_TILE_PIXELS), [[R::ZERO; MAX_TILE_PIXELS]; 2]);
        for i in 0..padded {
            let ((dy, fy), (dx, fx)) = (split(down[i]), split(across[i]));
            let (upper, lower) = (mask[i] * (R::ONE - fy), mask[i] * fy);
            (whole[0][i], whole[1][i], down[i], across[i]) = (dy, dx, fy, fx);
            (a[i], b[i], c[i], d[i]) = (upper * (R::ONE - fx), upper * fx, lower * (R::ONE - fx), lower * fx);
        }
        self.prefetch_pixels(offset_group, tap);
        let in_kernel = [tap / shape.kernel[1] * shape.dilation[0], tap % shape.kernel[1] * shape.dilation[1]];
        let ([bases, tops, lefts], pitch) = (&positions.origins, Images::<R>::padded_size(shape)[1] as f64);
        let [tap_row, tap_column, height, width] =
            [in_kernel[0] as f64, in_kernel[1] as f64, shape.input[0] as f64, shape.input[1] as f64];
        for i in 0..padded {
            let (row, column) =
                (tops[i] + tap_row + whole[0][i].to_f64(), lefts[i] + tap_column + whole[1][i].to_f64());
            let inside = (row >= 0.0) & (row <= height) & (column >= 0.0) & (column <= width);
            index[i] = to_index(if inside { row * pitch + (bases[i] + column) } else { 0.0 });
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
fn split<R: Real>(offset: R) -> (R, R) {
    let far = R::from_f64((1u64 << 60) as f64);
    let bounded = if offset.abs() > far { far } else { offset };
    let whole = if bounded <= far { bounded.floor() } else { R::ZERO };
    (whole, bounded - whole)
}
