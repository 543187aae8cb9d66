//! The sparse deformable descriptor head.

use tenon_core::cpu::Isa;
use tenon_core::{Activation, Exec, Result};
use tenon_dense::rows::{activate, unit_factor};
use tenon_dense::{Rows, divide, with_scratch};
use tenon_runtime::Buffer;

use super::encode::Pyramid;
use crate::aliked::model::{DescriptorHead, PATCH};
use crate::aliked::offset_limit;
use crate::backend::Cpu;

/// A task's keypoints, which share each read of the weights.
const BLOCK: usize = 24;

/// Reads the feature map, which exists only here.
struct Reader<'a> {
    pyramid: &'a Pyramid<'a>,
    isa: Isa,
    gathered: &'a mut [f32],
    projected: &'a mut [f32],
    scratch: &'a mut [f32],
}

impl<'a> Reader<'a> {
    fn sizes(pyramid: &Pyramid, most: usize) -> [usize; 3] {
        [most * pyramid.finest.channels, most * pyramid.projection.outputs, pyramid.projection.scratch()]
    }

    fn new(pyramid: &'a Pyramid, isa: Isa, most: usize, memory: &'a mut [f32]) -> Self {
        let [gathered, projected, scratch] = divide(memory, Self::sizes(pyramid, most));
        Self { pyramid, isa, gathered, projected, scratch }
    }

    /// Fills `vectors` with the unit vectors at whole pixels (x, y), or zeros outside the picture.
    #[inline(always)]
    fn read(&mut self, pixel: impl Fn(usize) -> [f32; 2], vectors: &mut [f32]) {
        let (pyramid @ Pyramid { frame, finest, projection, coarser }, part) =
            (self.pyramid, self.pyramid.projection.outputs);
        let vectors = vectors.chunks_exact_mut(part * (1 + coarser.len()));
        let padded = |index: usize| {
            let [x, y] = pixel(index);
            let inside = x >= 0.0 && y >= 0.0 && y < frame.size[0] as f32 && x < frame.size[1] as f32;
            inside.then(|| (y as usize + frame.origin[0], x as usize + frame.origin[1]))
        };
        for (index, values) in self.gathered.chunks_exact_mut(finest.channels).take(vectors.len()).enumerate() {
            let (y, x) = padded(index).unwrap_or_default();
            values.copy_from_slice(finest.pixel(y, x));
        }
        let projected = &mut self.projected[..vectors.len() * part];
        projection.pixels(self.gathered, projected, self.scratch);
        activate(self.isa, Activation::Selu, projected);
        for (index, (vector, first)) in vectors.zip(projected.chunks_exact(part)).enumerate() {
            let Some((y, x)) = padded(index) else {
                vector.fill(0.0);
                continue;
            };
            vector[..part].copy_from_slice(first);
            for (level, values) in coarser.iter().zip(vector[part..].chunks_exact_mut(part)) {
                let ((y, down), (x, right)) = (pyramid.locate(level, 0, y), pyramid.locate(level, 1, x));
                let corners =
                    [level.pixel(y, x), level.pixel(y, x + 1), level.pixel(y + 1, x), level.pixel(y + 1, x + 1)];
                blend(corners, right, down, values);
            }
            normalise(vector);
        }
    }
}

#[inline(always)]
fn blend([a, b, c, d]: [&[f32]; 4], right: f32, down: f32, output: &mut [f32]) {
    for (value, ((a, b), (c, d))) in output.iter_mut().zip(a.iter().zip(b).zip(c.iter().zip(d))) {
        let (above, below) = (a + right * (b - a), c + right * (d - c));
        *value = above + down * (below - above);
    }
}

#[inline(always)]
fn normalise(vector: &mut [f32]) {
    let factor = unit_factor(vector);
    vector.iter_mut().for_each(|value| *value *= factor);
}

impl DescriptorHead<Cpu> {
    pub fn describe(&self, exec: &Exec, pyramid: &Pyramid, keypoints: &[[f32; 2]]) -> Result<Buffer> {
        let mut descriptors = Buffer::new(exec, &[keypoints.len(), self.width])?;
        let (most, pitch, sampled) = (PATCH.max(4 * self.samples), self.offsets[0].pitch(), self.samples * self.width);
        let sizes = [
            Reader::sizes(pyramid, most).iter().sum(),
            (BLOCK * PATCH).max(most) * self.width,
            BLOCK * pitch,
            BLOCK * pitch,
            BLOCK * sampled,
            BLOCK * sampled,
        ];
        let limit = offset_limit(pyramid.frame.size);
        let tasks = keypoints.chunks(BLOCK).zip(descriptors.chunks_mut(BLOCK * self.width));
        with_scratch(
            exec,
            sizes,
            tasks,
            |(keypoints, descriptors), [own, vectors, hidden, shifts, samples, encoded]| {
                exec.isa.vectorize(
                    #[inline(always)]
                    || {
                        let mut reader = Reader::new(pyramid, exec.isa, most, own);
                        let patches = &mut vectors[..keypoints.len() * PATCH * self.width];
                        for (keypoint, patch) in keypoints.iter().zip(patches.chunks_exact_mut(PATCH * self.width)) {
                            let [x, y] = keypoint.map(|place| place.floor() - 1.0);
                            reader.read(|at| [x + (at % 3) as f32, y + (at / 3) as f32], patch);
                        }
                        let hidden = self.offsets[0].apply(Rows::of(patches, PATCH * self.width), hidden);
                        activate(exec.isa, Activation::Selu, hidden);
                        let shifts = self.offsets[1].apply(Rows::of(hidden, pitch), shifts);
                        shifts.iter_mut().for_each(|shift| *shift = shift.clamp(-limit, limit));

                        let samples = &mut samples[..keypoints.len() * sampled];
                        for (at, samples) in samples.chunks_exact_mut(sampled).enumerate() {
                            self.sample(&mut reader, keypoints[at], &shifts[at * pitch..], vectors, samples);
                        }
                        let encoded = self.encoding.apply(Rows::of(samples, self.width), encoded);
                        activate(exec.isa, Activation::Selu, encoded);
                        self.aggregation.apply(Rows::of(encoded, sampled), descriptors);
                        descriptors.chunks_exact_mut(self.width).for_each(normalise);
                    },
                )
            },
        )?;
        Ok(descriptors)
    }

    /// `shifts` has every sample's x, and then every sample's y.
    #[inline(always)]
    fn sample(&self, reader: &mut Reader, keypoint: [f32; 2], shifts: &[f32], corners: &mut [f32], output: &mut [f32]) {
        let place = |sample: usize| [keypoint[0] + shifts[sample], keypoint[1] + shifts[self.samples + sample]];
        let corners = &mut corners[..4 * output.len()];
        reader.read(
            #[inline(always)]
            |at| {
                let [x, y] = place(at / 4);
                [x.floor() + (at % 2) as f32, y.floor() + (at / 2 % 2) as f32]
            },
            corners,
        );
        for (sample, output) in output.chunks_exact_mut(self.width).enumerate() {
            let [x, y] = place(sample);
            let corners = std::array::from_fn(|corner| &corners[(4 * sample + corner) * self.width..]);
            blend(corners, x - x.floor(), y - y.floor(), output);
        }
    }
}
