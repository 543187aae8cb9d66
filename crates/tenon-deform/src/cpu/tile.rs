//! One task: a run of output pixels, all channels.

use std::array::from_fn;
use std::ops::Range;

use pulp::{Simd, WithSimd};
use tenon_core::cpu::product::{TILE_ROWS, accumulate};
use tenon_core::cpu::{Finisher, Real};

use super::sample::{Positions, Sampler};
use crate::check::Shape;

/// Samples of a pixel that are multiplied at a time: a panel of weights this deep stays in L1.
pub const DEPTH: usize = 288;

/// Each output channel reads only the input channel of the same number, so there is no matrix product.
pub fn is_channelwise(shape: &Shape) -> bool {
    shape.is_depthwise() && shape.output_channels == shape.channels
}

pub struct Task<'a, R> {
    pub shape: &'a Shape,
    pub sampler: &'a Sampler<'a, R>,
    pub weights: &'a [R],
    pub finisher: &'a Finisher,
    /// Numbered across the whole batch.
    pub pixels: Range<usize>,
    /// [`DEPTH`] for each pixel.
    pub samples: &'a mut [R],
    /// `sum_pitch` for each pixel.
    pub sums: &'a mut [R],
    pub sum_pitch: usize,
}

impl<R: Real> WithSimd for Task<'_, R> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let (shape, positions) = (self.shape, &Positions::new(self.shape, self.pixels.clone()));
        if is_channelwise(shape) {
            self.sums.fill(R::ZERO);
            self.sum_channelwise(simd, positions);
            return self.finish(positions, 0..shape.channels);
        }
        let outputs = shape.group_output_channels();
        for group in 0..shape.groups {
            self.sums.fill(R::ZERO);
            self.sum_group(simd, positions, group);
            self.finish(positions, group * outputs..(group + 1) * outputs);
        }
    }
}

impl<R: Real> Task<'_, R> {
    /// Samples `channels` at one tap into each pixel's samples from `column` on, stopping when those are full or at
    /// the end of an offset group. Returns how many.
    #[inline(always)]
    fn sample<S: Simd>(
        &mut self,
        simd: S,
        positions: &Positions,
        tap: usize,
        channels: Range<usize>,
        column: usize,
    ) -> usize {
        let per_group = self.shape.offset_group_channels();
        let offset_group = channels.start / per_group;
        let count = (channels.end.min((offset_group + 1) * per_group) - channels.start).min(DEPTH - column);
        let targets = self
            .samples
            .chunks_exact_mut(DEPTH)
            .take(positions.count())
            .map(|samples| &mut samples[column..column + count]);
        self.sampler.blend(simd, &self.sampler.locate(positions, offset_group, tap), channels.start, targets);
        count
    }

    #[inline(always)]
    fn sum_group<S: Simd>(&mut self, simd: S, positions: &Positions, group: usize) {
        let (channels, panel) = (self.shape.group_channels(), 2 * R::lanes::<S>());
        let depth = channels * self.shape.taps();
        let weights = &self.weights[group * depth * self.sum_pitch..][..depth * self.sum_pitch];
        for start in (0..depth).step_by(DEPTH) {
            let (end, mut at) = (depth.min(start + DEPTH), start);
            while at < end {
                let rest_of_tap = group * channels + at % channels..(group + 1) * channels;
                at += self.sample(simd, positions, at / channels, rest_of_tap, at - start);
            }
            for (index, weights) in weights.chunks_exact(depth * panel).enumerate() {
                for first in (0..positions.count()).step_by(TILE_ROWS) {
                    // Rows past the last pixel repeat it, into sums that are never read.
                    let rows = from_fn(|r| &self.samples[(first + r).min(positions.count() - 1) * DEPTH..][..DEPTH]);
                    let targets = from_fn(|r| (first + r) * self.sum_pitch + index * panel);
                    accumulate(simd, rows, &weights[start * panel..end * panel], self.sums, targets);
                }
            }
        }
    }

    #[inline(always)]
    fn sum_channelwise<S: Simd>(&mut self, simd: S, positions: &Positions) {
        let (channels, mut first) = (self.shape.channels, 0);
        while first < channels {
            let mut count = 0;
            for tap in 0..self.shape.taps() {
                count = self.sample(simd, positions, tap, first..channels, 0);
                let weights = &self.weights[tap * channels + first..][..count];
                for (sums, samples) in
                    self.sums.chunks_exact_mut(channels).zip(self.samples.chunks_exact(DEPTH)).take(positions.count())
                {
                    for ((sum, &sample), &weight) in sums[first..].iter_mut().zip(samples).zip(weights) {
                        *sum += sample * weight;
                    }
                }
            }
            first += count;
        }
    }

    #[inline(always)]
    fn finish(&mut self, positions: &Positions, channels: Range<usize>) {
        for (first, range) in positions.rows() {
            let sums = &mut self.sums[range.start * self.sum_pitch..];
            self.finisher.finish_run(first, range.len(), channels.clone(), sums, self.sum_pitch);
        }
    }
}
