//! Bilinear samples of the packed images.

use std::ops::Range;
use std::slice::ChunksExactMut;

use pulp::Simd;
use tenon_core::cpu::{Real, apart};

use super::sample::Samples;
use crate::plan::MAX_TILE_PIXELS;

/// Some channels of the packed images, with the steps to the next column and the next row.
#[derive(Clone, Copy)]
pub struct Plane<'a, R> {
    pub values: &'a [R],
    pub right: usize,
    pub down: usize,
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
