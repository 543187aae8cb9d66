//! Bilinear samples of whole runs of channels.

use std::ops::Range;

use pulp::Simd;
use tenon_core::Result;
use tenon_core::cpu::{Floats, Real, Threads};

use super::MAX_TILE_PIXELS;
use crate::check::{Conv, Shape};

/// Two rows of zeros, so that a sample far outside has a whole 2x2 block of them to read.
pub const BORDER_TOP: usize = 2;

/// Some images as [image][row][column][channel], inside a border of zeros.
pub struct Images<'a, R> {
    values: &'a [R],
    first: usize,
}

impl<'a, R: Real> Images<'a, R> {
    pub fn padded_size(shape: &Shape) -> [usize; 2] {
        [shape.input[0] + BORDER_TOP + 1, shape.input[1] + 2]
    }

    /// How many are packed at a time: few enough to still be in cache when they are sampled.
    pub fn at_once(shape: &Shape, value_bytes: usize) -> usize {
        let [rows, pitch] = Self::padded_size(shape);
        ((4 << 20) / [rows, pitch, shape.channels, value_bytes].into_iter().fold(1, usize::saturating_mul))
            .min(shape.batch)
            .max(1)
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
                    input.read(
                        row + x as isize * column_stride + first as isize * channel_stride,
                        channel_stride,
                        pixel,
                    );
                }
            }
        })?;
        Ok(Self { values, first: images.start })
    }
}

/// The output pixels of a tile, as (image, row, column).
pub struct Positions {
    all: [[usize; 3]; MAX_TILE_PIXELS],
    count: usize,
    width: usize,
}

impl Positions {
    /// `pixels` are numbered across the whole batch.
    pub fn new(shape: &Shape, pixels: Range<usize>) -> Self {
        let (mut all, [height, width]) = ([[0; 3]; MAX_TILE_PIXELS], shape.output);
        for (position, pixel) in all.iter_mut().zip(pixels.clone()) {
            *position = [pixel / width / height, pixel / width % height, pixel % width];
        }
        Self { all, count: pixels.len(), width }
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

    #[inline(always)]
    fn read((values, strides): &(Floats, [isize; 4]), positions: &Positions, channel: usize, target: &mut [R]) {
        for ([image, y, x], range) in positions.rows() {
            let first =
                [image, channel, y, x].iter().zip(strides).map(|(&index, stride)| index as isize * stride).sum();
            values.read(first, strides[3], &mut target[range]);
        }
    }

    #[inline(always)]
    pub fn locate(&self, positions: &Positions, offset_group: usize, tap: usize) -> Samples<R> {
        let (shape, shift) = (self.shape, offset_group * self.shape.taps() + tap);
        let ([mut dy, mut dx], mut mask) = ([[R::ZERO; MAX_TILE_PIXELS]; 2], [R::ONE; MAX_TILE_PIXELS]);
        Self::read(&self.offset, positions, 2 * shift, &mut dy);
        Self::read(&self.offset, positions, 2 * shift + 1, &mut dx);
        if let Some(values) = &self.mask {
            Self::read(values, positions, shift, &mut mask);
        }
        let mut samples = Samples {
            index: [0; MAX_TILE_PIXELS],
            weights: [[R::ZERO; MAX_TILE_PIXELS]; 4],
            fractions: [dy, dx],
            mask,
        };
        for i in 0..positions.count.min(MAX_TILE_PIXELS) {
            let (fy, fx) = (take_fraction(&mut dy[i]), take_fraction(&mut dx[i]));
            (samples.fractions[0][i], samples.fractions[1][i]) = (fy, fx);
            let (upper, lower) = (mask[i] * (R::ONE - fy), mask[i] * fy);
            let [a, b, c, d] = &mut samples.weights;
            (a[i], b[i], c[i], d[i]) = (upper * (R::ONE - fx), upper * fx, lower * (R::ONE - fx), lower * fx);
        }

        // Rows and columns count from the border's last.
        let in_kernel = [tap / shape.kernel[1], tap % shape.kernel[1]];
        let base = |axis: usize, pixel: usize| {
            (pixel * shape.stride[axis] + in_kernel[axis] * shape.dilation[axis] + 1) as i64 - shape.pad[axis] as i64
        };
        let [rows, pitch] = Images::<R>::padded_size(shape);
        for ([image, y, x], range) in positions.rows() {
            let (first_row, top, mut left) =
                ((image - self.images.first) * rows + BORDER_TOP - 1, base(0, y), base(1, x));
            for i in range {
                let (row, column) = ((top + dy[i].to_f64() as i64) as usize, (left + dx[i].to_f64() as i64) as usize);
                if row <= shape.input[0] && column <= shape.input[1] {
                    samples.index[i] = (first_row + row) * pitch + column;
                }
                left += shape.stride[1] as i64;
            }
        }
        samples
    }

    /// `count` channels of the four pixels around a sample.
    #[inline(always)]
    pub fn corners(&self, index: usize, channel: usize, count: usize) -> [&[R]; 4] {
        let right = self.shape.channels;
        let down = Images::<R>::padded_size(self.shape)[1] * right;
        let window = &self.images.values[index * right + channel..][..down + right + count];
        [&window[..count], &window[right..][..count], &window[down..][..count], &window[down + right..]]
    }

    /// Fills each pixel's target with its samples of the channels from `channel` on.
    #[inline(always)]
    pub fn blend<'t, S: Simd>(
        &self,
        simd: S,
        samples: &Samples<R>,
        channel: usize,
        targets: impl Iterator<Item = &'t mut [R]>,
    ) {
        let lanes = R::lanes::<S>();
        for (i, target) in (0..MAX_TILE_PIXELS).zip(targets) {
            let count = target.len();
            let corners = self.corners(samples.index[i], channel, count);
            let weights = [samples.weights[0][i], samples.weights[1][i], samples.weights[2][i], samples.weights[3][i]];
            for done in (0..count / lanes).map(|vector| vector * lanes) {
                let mut sum = R::splat(simd, R::ZERO);
                for c in 0..4 {
                    sum = R::mul_add(simd, R::splat(simd, weights[c]), R::load::<S>(&corners[c][done..]), sum);
                }
                R::store::<S>(&mut target[done..], sum);
            }
            for k in count / lanes * lanes..count {
                target[k] = weights[0] * corners[0][k]
                    + weights[1] * corners[1][k]
                    + weights[2] * corners[2][k]
                    + weights[3] * corners[3][k];
            }
        }
    }
}

/// Leaves the whole part of an offset, so that a large pixel index cannot round its fraction away.
/// An offset beyond every image is outside whatever its sign, and NaN gives a NaN fraction.
#[inline(always)]
fn take_fraction<R: Real>(offset: &mut R) -> R {
    let far = R::from_f64((1u64 << 60) as f64);
    let bounded = if offset.abs() > far { far } else { *offset };
    *offset = bounded.floor();
    bounded - *offset
}
