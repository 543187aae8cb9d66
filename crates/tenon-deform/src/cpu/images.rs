//! The copy of the input that is sampled.

use std::ops::Range;

use tenon_core::Result;
use tenon_core::cpu::{Floats, Real, Threads, prefetch};

use super::blend::Plane;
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
