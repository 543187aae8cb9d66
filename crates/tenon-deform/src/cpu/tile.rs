//! One task: a run of output pixels, all channels.

use std::array::from_fn;
use std::ops::Range;

use pulp::{Simd, WithSimd};
use tenon_core::cpu::product::{TILE_ROWS, accumulate, multiply};
use tenon_core::cpu::{Finisher, Real};

use super::sample::{Sampler, Samples};
use crate::check::Shape;

/// Samples of a pixel that are multiplied at a time: a panel of AVX2's weights this deep stays in L1.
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

/// How many groups a task sums together. Narrow groups that share their offsets are sampled as one, since each alone
/// would locate every tap again and use a fraction of each cache line.
pub fn groups_at_once(shape: &Shape) -> usize {
    let (channels, width) = (shape.group_channels(), shape.offset_group_channels());
    // Of the channels and of the padded sums, so that both stay in the cache.
    let most = (64 / channels).min(256 / shape.group_output_channels().next_multiple_of(16));
    if channels <= 16 && width.is_multiple_of(channels) { most.clamp(1, width / channels) } else { 1 }
}

/// The samples of a register tile. Rows past the last pixel hold anything, and their sums are never read.
#[inline(always)]
fn tile_rows<R>(samples: &[R], first: usize, depth: usize) -> [&[R]; TILE_ROWS] {
    let (samples, mut rows) = (&samples[first * DEPTH..][..(TILE_ROWS - 1) * DEPTH + depth], [&samples[..0]; _]);
    for (r, row) in rows.iter_mut().enumerate() {
        *row = &samples[r * DEPTH..][..depth];
    }
    rows
}

pub struct Task<'a, R> {
    pub shape: &'a Shape,
    pub sampler: &'a Sampler<'a, R>,
    pub weights: &'a [R],
    pub finisher: &'a Finisher,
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
        let (shape, located) = (self.shape, &mut Samples::default());
        if is_channelwise(shape) {
            self.sums.fill(R::ZERO);
            self.sum_channelwise(simd, located);
            return self.finish(0, 0..shape.channels);
        }
        let (outputs, at_once) = (shape.group_output_channels(), groups_at_once(shape));
        let sharing = if at_once > 1 { shape.groups / shape.offset_groups } else { 1 };
        let mut first = 0;
        while first < shape.groups {
            let groups = first..(first + at_once).min((first + 1).next_multiple_of(sharing));
            self.sums.fill(R::ZERO);
            if at_once > 1 {
                self.sum_narrow_groups(simd, groups.clone(), located);
            } else {
                self.sum_group(simd, first, located);
            }
            for (index, group) in groups.clone().enumerate() {
                self.finish(index * self.sum_pitch / at_once, group * outputs..(group + 1) * outputs);
            }
            first = groups.end;
        }
    }
}

impl<R: Real> Task<'_, R> {
    #[inline(always)]
    fn sum_group<S: Simd>(&mut self, simd: S, group: usize, located: &mut Samples<R>) {
        let (shape, channels) = (self.shape, self.shape.group_channels());
        let (depth, mut at) = (channels * shape.taps(), 0);
        for stretch in stretches(shape, group * channels..(group + 1) * channels) {
            for tap in 0..shape.taps() {
                self.sampler.locate(simd, stretch.start / shape.offset_group_channels(), tap, located);
                let mut first = stretch.start;
                while first < stretch.end {
                    let count = (stretch.end - first).min(DEPTH - at % DEPTH);
                    let columns = at % DEPTH..at % DEPTH + count;
                    self.sampler.images.plane(first).blend(simd, located, self.samples, DEPTH, columns);
                    (first, at) = (first + count, at + count);
                    if at % DEPTH == 0 || at == depth {
                        self.multiply(simd, group, (at - 1) / DEPTH * DEPTH..at);
                    }
                }
            }
        }
    }

    /// Adds the products of the samples, which are this part of the reduction.
    #[inline(always)]
    fn multiply<S: Simd>(&mut self, simd: S, group: usize, part: Range<usize>) {
        let (depth, panel) = (self.shape.group_channels() * self.shape.taps(), 2 * R::lanes::<S>());
        let weights = &self.weights[group * depth * self.sum_pitch..][..depth * self.sum_pitch];
        let panels = weights.chunks_exact(depth * panel).map(|weights| &weights[part.start * panel..part.end * panel]);
        let tile = |index: usize| {
            let first = index * TILE_ROWS;
            (tile_rows(self.samples, first, part.len()), from_fn(|r| (first + r) * self.sum_pitch))
        };
        multiply(simd, panels, self.sampler.positions.count().div_ceil(TILE_ROWS), tile, self.sums);
    }

    /// For groups within one offset group, whose sums lie side by side.
    #[inline(always)]
    fn sum_narrow_groups<S: Simd>(&mut self, simd: S, groups: Range<usize>, located: &mut Samples<R>) {
        let (shape, channels, panel) = (self.shape, self.shape.group_channels(), 2 * R::lanes::<S>());
        let (panels, first_channel) = (shape.group_output_channels().div_ceil(panel), groups.start * channels);
        for tap in 0..shape.taps() {
            self.sampler.locate(simd, first_channel / shape.offset_group_channels(), tap, located);
            self.sampler.images.plane(first_channel).blend(
                simd,
                located,
                self.samples,
                DEPTH,
                0..groups.len() * channels,
            );
            for index in 0..groups.len() * panels {
                let weights =
                    &self.weights[((groups.start * panels + index) * shape.taps() + tap) * channels * panel..];
                let samples = &self.samples[index / panels * channels..];
                for first in (0..located.count).step_by(TILE_ROWS) {
                    let rows = tile_rows(samples, first, channels);
                    let targets = from_fn(|r| (first + r) * self.sum_pitch + index * panel);
                    accumulate(simd, rows, [&weights[..channels * panel]], self.sums, targets);
                }
            }
        }
    }

    #[inline(always)]
    fn sum_channelwise<S: Simd>(&mut self, simd: S, located: &mut Samples<R>) {
        let (shape, channels) = (self.shape, self.shape.channels);
        for (offset_group, stretch) in stretches(shape, 0..channels).enumerate() {
            for tap in 0..shape.taps() {
                self.sampler.locate(simd, offset_group, tap, located);
                for first in stretch.clone().step_by(DEPTH) {
                    let weights = &self.weights[tap * channels..][first..stretch.end.min(first + DEPTH)];
                    self.sampler.images.plane(first).blend(simd, located, self.samples, DEPTH, 0..weights.len());
                    let rows = self.sums.chunks_exact_mut(channels).zip(self.samples.chunks_exact(DEPTH));
                    for (sums, samples) in rows.take(self.sampler.positions.count()) {
                        for ((sum, &sample), &weight) in sums[first..].iter_mut().zip(samples).zip(weights) {
                            *sum += sample * weight;
                        }
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn finish(&mut self, column: usize, channels: Range<usize>) {
        for (first, range) in self.sampler.positions.rows() {
            let sums = &mut self.sums[range.start * self.sum_pitch + column..];
            self.finisher.finish_run(first, range.len(), channels.clone(), sums, self.sum_pitch);
        }
    }
}
