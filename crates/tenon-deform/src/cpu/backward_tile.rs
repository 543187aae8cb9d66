//! The tasks of one round of the gradients.

use std::array::from_fn;
use std::ops::Range;

use pulp::{Simd, WithSimd};
use tenon_core::cpu::product::{Pitched, TILE_ROWS, accumulate, add_outer_products};
use tenon_core::cpu::{Floats, Real};

use super::backward::{Plan, TASK_COLUMNS};
use super::images::Images;
use super::positions::Positions;
use super::sample::{Sampler, Samples};
use super::tile::DEPTH;
use crate::check::Backward;
use crate::plan::MAX_TILE_PIXELS;

pub struct Round<'a, R> {
    pub problem: &'a Backward,
    pub plan: &'a Plan,
    pub images: &'a Images<'a, R>,
    pub pixels: Range<usize>,
}

pub enum Stage<'a, R> {
    /// Fills one tile, and stores its offsets' and masks' gradients.
    Tile {
        weights: &'a [R],
        tile: &'a mut [R],
    },
    Input {
        tiles: &'a [R],
        sums: &'a mut [R],
    },
    Weight {
        tiles: &'a [R],
        totals: &'a mut [f64],
    },
}

pub struct Task<'a, R> {
    pub round: &'a Round<'a, R>,
    pub index: usize,
    pub stage: Stage<'a, R>,
}

impl<R: Real> WithSimd for Task<'_, R> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (round, plan) = (self.round, self.round.plan);
        let (incoming_values, column_values) =
            (MAX_TILE_PIXELS * plan.incoming_pitch, MAX_TILE_PIXELS * plan.column_pitch);
        match self.stage {
            Stage::Tile { weights, tile } => {
                let (sampler, (incoming, rest)) = (&round.sampler(self.index), tile.split_at_mut(incoming_values));
                let (gradients, samples) = rest.split_at_mut(column_values);
                round.read_incoming(&sampler.positions, incoming);
                if round.problem.reaches_samples() {
                    round.multiply(simd, sampler.positions.count(), incoming, weights, gradients);
                    round.separate_groups::<S>(sampler.positions.count(), incoming, weights, gradients);
                }
                round.sample(simd, sampler, gradients, samples);
            }
            Stage::Input { tiles, sums } => {
                for (index, tile) in tiles.chunks_exact(plan.tile_values()).enumerate() {
                    round.spread(
                        simd,
                        &round.sampler(index),
                        self.index * plan.part_channels,
                        &tile[incoming_values..],
                        sums,
                    );
                }
            }
            Stage::Weight { tiles, totals } => {
                let column = self.index * TASK_COLUMNS;
                for (index, tile) in tiles.chunks_exact(plan.tile_values()).enumerate() {
                    let incoming = Pitched {
                        values: &tile[column / plan.band_pitch * plan.bands.outputs..],
                        pitch: plan.incoming_pitch,
                    };
                    let samples =
                        Pitched { values: &tile[incoming_values + column_values + column..], pitch: plan.column_pitch };
                    add_outer_products(simd, [incoming, samples], round.tile_pixels(index).len(), TASK_COLUMNS, totals);
                }
            }
        }
    }
}

impl<R: Real> Round<'_, R> {
    fn tile_pixels(&self, tile: usize) -> Range<usize> {
        let first = self.pixels.start + tile * MAX_TILE_PIXELS;
        first..self.pixels.end.min(first + MAX_TILE_PIXELS)
    }

    fn sampler(&self, tile: usize) -> Sampler<'_, R> {
        Sampler::new(&self.problem.conv, self.images, self.tile_pixels(tile))
    }

    /// The first column and the channels of each stretch of `channels` that lies in one band.
    #[inline(always)]
    fn runs(&self, tap: usize, channels: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        let width = self.plan.bands.channels;
        (channels.start / width..channels.end.div_ceil(width)).map(move |band| {
            let run = channels.start.max(band * width)..channels.end.min((band + 1) * width);
            (band * self.plan.band_pitch + tap * width + run.start - band * width, run)
        })
    }

    #[inline(always)]
    fn read_incoming(&self, positions: &Positions, incoming: &mut [R]) {
        let (tensor, outputs) = (&self.problem.conv.output, self.problem.conv.shape.output_channels);
        let (values, block) = (Floats::new(tensor), if tensor.strides()[1] == 1 { outputs } else { 8 });
        for first in (0..outputs).step_by(block.max(1)) {
            for (&[image, y, x], row) in positions.all().iter().zip(incoming.chunks_exact_mut(self.plan.incoming_pitch))
            {
                values.read(
                    tensor.offset([image, first, y, x]),
                    tensor.strides()[1],
                    &mut row[first..outputs.min(first + block)],
                );
            }
        }
    }

    #[inline(always)]
    fn multiply<S: Simd>(&self, simd: S, pixels: usize, incoming: &[R], weights: &[R], gradients: &mut [R]) {
        let (plan, panel, outputs) = (self.plan, 2 * R::lanes::<S>(), self.plan.bands.outputs);
        gradients.fill(R::ZERO);
        for start in (0..outputs).step_by(DEPTH) {
            for (index, weights) in weights.chunks_exact(outputs * panel).enumerate() {
                let (first_output, weights) = (
                    index * panel / plan.band_pitch * outputs + start,
                    &weights[start * panel..outputs.min(start + DEPTH) * panel],
                );
                for first in (0..pixels).step_by(TILE_ROWS) {
                    let rows = from_fn(|r| &incoming[(first + r) * plan.incoming_pitch + first_output..]);
                    accumulate(
                        simd,
                        rows,
                        [weights],
                        gradients,
                        from_fn(|r| (first + r) * plan.column_pitch + index * panel),
                    );
                }
            }
        }
    }

    /// The zeros between a band's groups turn one group's NaN or infinity into NaN for all, so such a band is
    /// multiplied again without them.
    #[inline(always)]
    fn separate_groups<S: Simd>(&self, pixels: usize, incoming: &[R], weights: &[R], gradients: &mut [R]) {
        let (plan, bands, shape, panel) = (self.plan, &self.plan.bands, &self.problem.conv.shape, 2 * R::lanes::<S>());
        for index in 0..if bands.groups > 1 { pixels * bands.count } else { 0 } {
            let (pixel, band) = (index / bands.count, index % bands.count);
            let incoming = &incoming[pixel * plan.incoming_pitch + band * bands.outputs..][..bands.outputs];
            if incoming.iter().fold(true, |finite, value| finite & value.to_f64().is_finite()) {
                continue;
            }
            for within in 0..bands.channels * shape.taps() {
                let (column, outputs) = (band * plan.band_pitch + within, shape.group_output_channels());
                let first = within % bands.channels / shape.group_channels() * outputs;
                let weight = |output| weights[(column / panel * bands.outputs + output) * panel + column % panel];
                gradients[pixel * plan.column_pitch + column] =
                    (first..first + outputs).fold(R::ZERO, |sum, output| sum + incoming[output] * weight(output));
            }
        }
    }

    #[inline(always)]
    fn sample<S: Simd>(&self, simd: S, sampler: &Sampler<R>, gradients: &[R], samples: &mut [R]) {
        let (Backward { conv, offset, mask, weight, .. }, pitch) = (self.problem, self.plan.column_pitch);
        let (taps, width) = (conv.shape.taps(), conv.shape.offset_group_channels());
        let (positions, located) = (&sampler.positions, &mut Samples::default());
        for shift in 0..conv.shape.offset_groups * taps {
            let (group, tap) = (shift / taps, shift % taps);
            let mut products = [[R::ZERO; 4]; MAX_TILE_PIXELS];
            sampler.locate(simd, group, tap, located);
            for (column, run) in self.runs(tap, group * width..(group + 1) * width) {
                let plane = self.images.plane(run.start);
                if weight.is_some() {
                    plane.blend(simd, located, samples, pitch, column..column + run.len());
                }
                for i in (0..positions.count()).filter(|_| offset.is_some() || mask.is_some()) {
                    let corners = plane.corners(located.index[i], run.len());
                    add_products(simd, &gradients[i * pitch + column..][..run.len()], corners, &mut products[i]);
                }
            }
            let mut results = [[R::ZERO; MAX_TILE_PIXELS]; 3];
            for (i, [a, b, c, d]) in products.into_iter().enumerate() {
                let (fy, fx) = (located.fractions[0][i], located.fractions[1][i]);
                let (upper, lower) = ((R::ONE - fx) * a + fx * b, (R::ONE - fx) * c + fx * d);
                results[0][i] = located.mask[i] * (lower - upper);
                results[1][i] = located.mask[i] * ((R::ONE - fy) * (b - a) + fy * (d - c));
                results[2][i] = (R::ONE - fy) * upper + fy * lower;
            }
            for ((tensor, channel), results) in
                [(offset, 2 * shift), (offset, 2 * shift + 1), (mask, shift)].into_iter().zip(&results)
            {
                let Some(tensor) = tensor else { continue };
                for ([image, y, x], range) in positions.rows() {
                    Floats::new(tensor).write(
                        tensor.offset([image, channel, y, x]),
                        tensor.strides()[3],
                        &results[range],
                    );
                }
            }
        }
    }

    /// Adds to the part of the input's gradient that starts at channel `first`. What lands in the border is never read.
    #[inline(always)]
    fn spread<S: Simd>(&self, simd: S, sampler: &Sampler<R>, first: usize, gradients: &[R], sums: &mut [R]) {
        let (shape, part, lanes) = (&self.problem.conv.shape, self.plan.part_channels, R::lanes::<S>());
        let (width, end, pitch) =
            (shape.offset_group_channels(), shape.channels.min(first + part), Images::<R>::padded_size(shape)[1]);
        let (positions, located) = (&sampler.positions, &mut Samples::default());
        for (group, tap) in
            (first / width..end.div_ceil(width)).flat_map(|group| (0..shape.taps()).map(move |tap| (group, tap)))
        {
            sampler.locate(simd, group, tap, located);
            for (column, run) in self.runs(tap, first.max(group * width)..end.min((group + 1) * width)) {
                for i in 0..positions.count() {
                    let gradient = &gradients[i * self.plan.column_pitch + column..][..run.len()];
                    for (weights, step) in located.weights.iter().zip([0, 1, pitch, pitch + 1]) {
                        let target = &mut sums[(located.index[i] + step) * part + run.start - first..][..run.len()];
                        let weight = R::splat(simd, weights[i]);
                        for (target, values) in target.chunks_exact_mut(lanes).zip(gradient.chunks_exact(lanes)) {
                            R::store::<S>(target, R::mul_add(simd, weight, R::load::<S>(values), R::load::<S>(target)));
                        }
                        // Where a part ends depends on the threads, so its last few terms must round as a vector's do.
                        for k in run.len() / lanes * lanes..run.len() {
                            let sum = R::mul_add(simd, weight, R::splat(simd, gradient[k]), R::splat(simd, target[k]));
                            target[k] = bytemuck::cast_slice::<_, R>(&[sum])[0];
                        }
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn add_products<S: Simd, R: Real>(simd: S, gradient: &[R], corners: [&[R]; 4], products: &mut [R; 4]) {
    let (lanes, mut sums) = (R::lanes::<S>(), [R::splat(simd, R::ZERO); 4]);
    let whole = gradient.len() / lanes * lanes;
    for done in (0..whole).step_by(lanes) {
        for k in 0..4 {
            sums[k] = R::mul_add(simd, R::load::<S>(&gradient[done..]), R::load::<S>(&corners[k][done..]), sums[k]);
        }
    }
    for k in 0..4 {
        products[k] +=
            (whole..gradient.len()).fold(R::total(simd, sums[k]), |sum, i| sum + gradient[i] * corners[k][i]);
    }
}
