//! Bilinear samples of whole runs of channels.

use std::ops::Range;

use pulp::Simd;
use tenon_core::Result;
use tenon_core::cpu::{Floats, Real, Threads};

use crate::check::{Conv, Shape};

/// Two rows of zeros, so that a sample far outside has a whole 2x2 block of them to read.
const BORDER_TOP: usize = 2;

/// Some images as [image][row][column][channel], inside a border of zeros.
pub struct Images<'a, R> {
    values: &'a [R],
    first: usize,
}

impl<'a, R: Real> Images<'a, R> {
    pub fn padded_size(shape: &Shape) -> [usize; 2] {
        [shape.input[0] + BORDER_TOP + 1, shape.input[1] + 2]
    }

    pub fn pack(conv: &Conv, images: Range<usize>, threads: &Threads, values: &'a mut [R]) -> Result<Self> {
        let (shape, input) = (&conv.shape, Floats::new(&conv.input));
        let ([rows, pitch], [height, width], channels) = (Self::padded_size(shape), shape.input, shape.channels);
        let [image_stride, channel_stride, row_stride, column_stride] = conv.input.stride_array();
        let packed_rows = values.chunks_exact_mut(pitch * channels).take(images.len() * rows);
        threads.for_each(packed_rows.enumerate(), |(index, packed)| {
            let (image, y) = (images.start + index / rows, (index % rows).wrapping_sub(BORDER_TOP));
            if y >= height {
                return packed.fill(R::ZERO);
            }
            packed[..channels].fill(R::ZERO);
            packed[(width + 1) * channels..].fill(R::ZERO);
            let row = image as isize * image_stride + y as isize * row_stride;
            // A few channels at a time: planes of a power-of-two size would all compete for one cache set.
            let block = if channel_stride == 1 { channels } else { 8 };
            for first in (0..channels).step_by(block) {
                for x in 0..width {
                    let pixel = &mut packed[(x + 1) * channels..][first..channels.min(first + block)];
                    input.read(row + x as isize * column_stride + first as isize * channel_stride, channel_stride, pixel);
                }
            }
        })?;
        Ok(Self { values, first: images.start })
    }
}

/// Where one tap of one pixel reads.
#[derive(Clone, Copy)]
pub struct Sample<R> {
    /// Of the upper left corner's first channel.
    index: usize,
    weights: [R; 4],
}

pub struct Sampler<'a, R> {
    shape: &'a Shape,
    images: Images<'a, R>,
    offset: (Floats, [isize; 4]),
    mask: Option<(Floats, [isize; 4])>,
}

impl<'a, R: Real> Sampler<'a, R> {
    pub fn new(conv: &'a Conv, images: Images<'a, R>) -> Self {
        let strided = |tensor| (Floats::new(tensor), tenon_core::Tensor::stride_array(tensor));
        Self { shape: &conv.shape, images, offset: strided(&conv.offset), mask: conv.mask.as_ref().map(strided) }
    }

    /// `tap` is (row, column) in the kernel, and `shift` is offset group * taps + the tap's number.
    #[inline(always)]
    pub fn locate(&self, [image, y, x]: [usize; 3], tap: [usize; 2], shift: usize) -> Sample<R> {
        let shape = self.shape;
        let read = |(values, strides): &(Floats, [isize; 4]), channel: usize| -> R {
            values.get(image as isize * strides[0] + channel as isize * strides[1] + y as isize * strides[2] + x as isize * strides[3])
        };
        // The result counts from the border's last row or column.
        let along = |axis: usize, pixel: usize| {
            let (whole, fraction) = split(read(&self.offset, 2 * shift + axis));
            let base = (pixel * shape.stride[axis] + tap[axis] * shape.dilation[axis] + 1) as i64 - shape.pad[axis] as i64;
            ((base + whole) as usize, fraction)
        };
        let ((row, fy), (column, fx)) = (along(0, y), along(1, x));
        let [rows, pitch] = Images::<R>::padded_size(shape);
        let inside = row <= shape.input[0] && column <= shape.input[1];
        let corner = if inside { ((image - self.images.first) * rows + row + BORDER_TOP - 1) * pitch + column } else { 0 };
        let mask = self.mask.as_ref().map_or(R::ONE, |mask| read(mask, shift));
        let (upper, lower) = (mask * (R::ONE - fy), mask * fy);
        Sample { index: corner * shape.channels, weights: [upper * (R::ONE - fx), upper * fx, lower * (R::ONE - fx), lower * fx] }
    }

    /// Fills `target` with the samples of the channels from `channel` on.
    #[inline(always)]
    pub fn blend<S: Simd>(&self, simd: S, sample: &Sample<R>, channel: usize, target: &mut [R]) {
        let (right, count, lanes) = (self.shape.channels, target.len(), R::lanes::<S>());
        let down = Images::<R>::padded_size(self.shape)[1] * right;
        let corner = |step: usize| &self.images.values[sample.index + step + channel..][..count];
        let (corners, weights) = ([corner(0), corner(right), corner(down), corner(down + right)], sample.weights);
        let mut done = 0;
        while done + lanes <= count {
            let mut sum = R::splat(simd, R::ZERO);
            for c in 0..4 {
                sum = R::mul_add(simd, R::splat(simd, weights[c]), R::load::<S>(&corners[c][done..]), sum);
            }
            R::store::<S>(&mut target[done..], sum);
            done += lanes;
        }
        for i in done..count {
            target[i] = weights[0] * corners[0][i] + weights[1] * corners[1][i] + weights[2] * corners[2][i] + weights[3] * corners[3][i];
        }
    }
}

/// The whole part of an offset, apart from its fraction so that a large pixel index cannot round that away.
/// An offset beyond every image is outside whatever its sign, and NaN gives a NaN fraction.
#[inline(always)]
fn split<R: Real>(offset: R) -> (i64, R) {
    const FAR: f64 = (1u64 << 60) as f64;
    let offset = if offset.to_f64().abs() > FAR { FAR } else { offset.to_f64() };
    let whole = offset.floor();
    (whole as i64, R::from_f64(offset - whole))
}
