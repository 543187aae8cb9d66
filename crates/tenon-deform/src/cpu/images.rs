//! The copy of the input that is sampled.

use std::ops::Range;
use std::slice::ChunksExactMut;

use pulp::Simd;
use tenon_core::Result;
use tenon_core::cpu::{Floats, Real, Threads, apart, prefetch};

use super::MAX_TILE_PIXELS;
use super::sample::Samples;
use crate::check::{Conv, Shape};

/// Two rows of zeros, so that a sample far outside has a whole 2x2 block of them to read.
pub const BORDER_TOP: usize = 2;

/// Some images as [offset group][image][row][column][channel], inside a border of zeros. A narrow group's corners
/// then share cache lines with each other rather than with other groups' channels.
pub struct Images<'a, R> {
    values: &'a [R],
    shape: &'a Shape,
    pub first: usize,
    count: usize,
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

    pub fn pack(conv: &'a Conv, images: Range<usize>, threads: &Threads, values: &'a mut [R]) -> Result<Self> {
        let (shape, input) = (&conv.shape, Floats::new(&conv.input));
        let ([rows, pitch], [height, width]) = (Self::padded_size(shape), shape.input);
        let (channels, [_, channel_stride, _, column_stride]) =
            (shape.offset_group_channels(), conv.input.stride_array());
        let values = &mut values[..images.len() * rows * pitch * shape.channels];
        // Several short rows make a task.
        let task_rows = (4096 / (pitch * channels)).max(1);
        threads.for_each(values.chunks_mut(task_rows * pitch * channels).enumerate(), |(task, packed_rows)| {
            for (index, packed) in (task * task_rows..).zip(packed_rows.chunks_exact_mut(pitch * channels)) {
                let (group, image) = (index / rows / images.len(), images.start + index / rows % images.len());
                let y = (index % rows).wrapping_sub(BORDER_TOP);
                if y >= height {
                    packed.fill(R::ZERO);
                    continue;
                }
                packed[..channels].fill(R::ZERO);
                packed[(width + 1) * channels..].fill(R::ZERO);
                let (first, strides) =
                    (conv.input.offset([image, group * channels, y, 0]), [column_stride, channel_stride]);
                input.read_matrix(first, strides, [width, channels], &mut packed[channels..], channels);
            }
        })?;
        Ok(Self { values, shape, first: images.start, count: images.len() })
    }

    /// Starts to fetch the part of these columns of a row that is inside the image.
    #[inline(always)]
    pub fn prefetch(&self, offset_group: usize, image: usize, y: usize, columns: Range<usize>) {
        let ([rows, pitch], width) = (Self::padded_size(self.shape), self.shape.offset_group_channels());
        if y < self.shape.input[0] {
            let row = ((offset_group * self.count + image - self.first) * rows + BORDER_TOP + y) * pitch + 1;
            let count = columns.end.min(self.shape.input[1]).saturating_sub(columns.start);
            prefetch(self.values.as_ptr().wrapping_add((row + columns.start) * width), count * width);
        }
    }

    /// The channels from `channel` to the end of its offset group.
    #[inline(always)]
    pub fn plane(&self, channel: usize) -> Plane<'a, R> {
        let (right, plane_values) = (self.shape.offset_group_channels(), self.values.len() / self.shape.offset_groups);
        let values = &self.values[channel / right * plane_values..][channel % right..plane_values];
        Plane { values, right, down: Self::padded_size(self.shape)[1] * right }
    }
}

#[derive(Clone, Copy)]
pub struct Plane<'a, R> {
    values: &'a [R],
    right: usize,
    down: usize,
}

impl<R: Real> Plane<'_, R> {
    /// `count` channels of the four pixels around a sample.
    #[inline(always)]
    pub fn corners(&self, index: usize, count: usize) -> [&[R]; 4] {
        let Self { values, right, down } = *self;
        // Slices of one length share their bounds check, and the clamp, which never acts, moves it out of a loop.
        let length = values.len() - down - right;
        let at = (index * right).min(length.checked_sub(count).expect("a pixel's channels"));
        let corner = |step: usize| &values[step..][..length][at..at + count];
        [corner(0), corner(right), corner(down), corner(down + right)]
    }

    /// Writes each pixel's samples to these columns of its row.
    #[inline(always)]
    pub fn blend<S: Simd>(self, simd: S, samples: &Samples<R>, rows: &mut [R], pitch: usize, columns: Range<usize>) {
        let (lanes, first, count) = (R::lanes::<S>(), columns.start, columns.len());
        let rows = &mut rows[..samples.count * pitch];
        let each = rows.chunks_exact_mut(pitch);
        // Narrow runs get loops of a known length.
        match count {
            _ if count == lanes => self.blend_vectors::<S, 1>(simd, samples, each, first),
            _ if count == 2 * lanes => self.blend_vectors::<S, 2>(simd, samples, each, first),
            _ if count == 4 * lanes => self.blend_vectors::<S, 4>(simd, samples, each, first),
            _ if count == 8 * lanes => self.blend_vectors::<S, 8>(simd, samples, each, first),
            _ if count > lanes => apart(
                simd,
                #[inline(always)]
                move || self.blend_runs(simd, samples, each, first, count),
            ),
            1 => self.blend_short::<S, 1>(simd, samples, rows, pitch, columns),
            2..4 => self.blend_short::<S, 2>(simd, samples, rows, pitch, columns),
            4..8 => self.blend_short::<S, 4>(simd, samples, rows, pitch, columns),
            _ => self.blend_short::<S, 8>(simd, samples, rows, pitch, columns),
        }
    }

    /// For `N` to `2 * N` channels, in two parts that may overlap.
    #[inline(always)]
    fn blend_short<S: Simd, const N: usize>(
        self,
        simd: S,
        samples: &Samples<R>,
        rows: &mut [R],
        pitch: usize,
        columns: Range<usize>,
    ) {
        for done in (0..columns.len().div_ceil(N)).map(|part| part * (columns.len() - N)) {
            let (part, first) = (Self { values: &self.values[done..], ..self }, columns.start + done);
            let rows = rows.chunks_exact_mut(pitch);
            apart(
                simd,
                #[inline(always)]
                move || part.blend_part::<N>(samples, rows, first),
            )
        }
    }

    #[inline(always)]
    fn blend_part<const N: usize>(self, samples: &Samples<R>, rows: ChunksExactMut<R>, first: usize) {
        let [a, b, c, d] = &samples.weights;
        for (i, row) in (0..MAX_TILE_PIXELS).zip(rows) {
            let ([p, q, r, s], mut sums) = (self.corners(samples.index[i], N), [R::ZERO; N]);
            for k in 0..N {
                sums[k] = a[i] * p[k] + b[i] * q[k] + c[i] * r[k] + d[i] * s[k];
            }
            row[first..][..N].copy_from_slice(&sums);
        }
    }

    #[inline(always)]
    fn blend_vectors<S: Simd, const N: usize>(
        self,
        simd: S,
        samples: &Samples<R>,
        rows: ChunksExactMut<R>,
        first: usize,
    ) {
        apart(
            simd,
            #[inline(always)]
            move || self.blend_runs(simd, samples, rows, first, N * R::lanes::<S>()),
        )
    }

    #[inline(always)]
    fn blend_runs<S: Simd>(self, simd: S, samples: &Samples<R>, rows: ChunksExactMut<R>, first: usize, count: usize) {
        let lanes = R::lanes::<S>();
        for (i, row) in (0..MAX_TILE_PIXELS).zip(rows) {
            let (target, corners) = (&mut row[first..][..count], self.corners(samples.index[i], count));
            let weights = [samples.weights[0][i], samples.weights[1][i], samples.weights[2][i], samples.weights[3][i]];

            for vector in 0..count.div_ceil(lanes) {
                // The last vector may overlap the one before.
                let (done, mut sum) = ((vector * lanes).min(count - lanes), R::splat(simd, R::ZERO));
                for c in 0..4 {
                    sum = R::mul_add(simd, R::splat(simd, weights[c]), R::load::<S>(&corners[c][done..]), sum);
                }
                R::store::<S>(&mut target[done..], sum);
            }
        }
    }
}
