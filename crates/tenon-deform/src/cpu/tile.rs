//! One task: a run of output pixels, all channels.

use std::array::from_fn;
use std::ops::Range;

use pulp::{Simd, WithSimd};
use tenon_core::cpu::product::{TILE_ROWS, accumulate};
use tenon_core::cpu::{Finisher, Real};

use super::sample::{Positions, Sampler, Samples};
use crate::check::Shape;

/// Samples of a pixel that are multiplied at a time: a panel of weights this deep stays in L1.
pub const DEPTH: usize = 288;

/// The stretches of `channels` that each lie in one offset group. A reduction runs over them, then over the taps, and
/// then over a stretch's channels, so that the taps find their pixels in the cache.
pub fn stretches(shape: &Shape, channels: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let width = shape.offset_group_channels();
    (channels.start / width..channels.end.div_ceil(width))
        .map(move |group| channels.start.max(group * width)..channels.end.min((group + 1) * width))
}

/// See `Weights::is_channelwise`.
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
        let located = &mut Samples::default();
        if is_channelwise(shape) {
            self.sums.fill(R::ZERO);
            self.sum_channelwise(simd, positions, located);
            return self.finish(positions, 0..shape.channels);
        }
        let outputs = shape.group_output_channels();
        for group in 0..shape.groups {
            self.sums.fill(R::ZERO);
            self.sum_group(simd, positions, group, located);
            self.finish(positions, group * outputs..(group + 1) * outputs);
        }
    }
}

impl<R: Real> Task<'_, R> {
    #[inline(always)]
    fn sum_group<S: Simd>(&mut self, simd: S, positions: &Positions, group: usize, located: &mut Samples<R>) {
        let (shape, channels) = (self.shape, self.shape.group_channels());
        let (depth, mut at) = (channels * shape.taps(), 0);
        for stretch in stretches(shape, group * channels..(group + 1) * channels) {
            for tap in 0..shape.taps() {
                self.sampler.locate(positions, stretch.start / shape.offset_group_channels(), tap, located);
                let mut first = stretch.start;
                while first < stretch.end {
                    let count = (stretch.end - first).min(DEPTH - at % DEPTH);
                    self.sampler.images.plane(first).blend(
                        simd,
                        located,
                        count,
                        &mut self.samples[at % DEPTH..],
                        DEPTH,
                    );
                    (first, at) = (first + count, at + count);
                    if at % DEPTH == 0 || at == depth {
                        self.multiply(simd, positions.count(), group, (at - 1) / DEPTH * DEPTH..at);
                    }
                }
            }
        }
    }

    /// Adds the products of the samples, which are this part of the reduction.
    #[inline(always)]
    fn multiply<S: Simd>(&mut self, simd: S, pixels: usize, group: usize, part: Range<usize>) {
        let (depth, panel) = (self.shape.group_channels() * self.shape.taps(), 2 * R::lanes::<S>());
        let weights = &self.weights[group * depth * self.sum_pitch..][..depth * self.sum_pitch];
        for (index, weights) in weights.chunks_exact(depth * panel).enumerate() {
            for first in (0..pixels).step_by(TILE_ROWS) {
                // Rows past the last pixel repeat it, into sums that are never read.
                let rows = from_fn(|r| &self.samples[(first + r).min(pixels - 1) * DEPTH..][..DEPTH]);
                let targets = from_fn(|r| (first + r) * self.sum_pitch + index * panel);
                accumulate(simd, rows, &weights[part.start * panel..part.end * panel], self.sums, targets);
            }
        }
    }

    #[inline(always)]
    fn sum_channelwise<S: Simd>(&mut self, simd: S, positions: &Positions, located: &mut Samples<R>) {
        let (shape, channels) = (self.shape, self.shape.channels);
        for (offset_group, stretch) in stretches(shape, 0..channels).enumerate() {
            for tap in 0..shape.taps() {
                self.sampler.locate(positions, offset_group, tap, located);
                for first in stretch.clone().step_by(DEPTH) {
                    let weights = &self.weights[tap * channels..][first..stretch.end.min(first + DEPTH)];
                    self.sampler.images.plane(first).blend(simd, located, weights.len(), self.samples, DEPTH);
                    let rows = self.sums.chunks_exact_mut(channels).zip(self.samples.chunks_exact(DEPTH));
                    for (sums, samples) in rows.take(positions.count()) {
                        for ((sum, &sample), &weight) in sums[first..].iter_mut().zip(samples).zip(weights) {
                            *sum += sample * weight;
                        }
                    }
                }
            }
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
