//! One image's points as the layers carry them.

use tenon_core::cpu::Floats;
use tenon_core::{Exec, Result, Tensor};
use tenon_dense::Rows;
use tenon_runtime::Buffer;

use super::ROW_BLOCK;
use crate::backend::Cpu;
use crate::lightglue::model::Model;
use crate::lightglue::points::{Points, expect_unit_length, not_finite};

pub struct Tokens {
    pub count: usize,
    states: Buffer,
    /// A (cosine, sine) for each pair of a head's channels.
    turns: Buffer,
    /// Each one's row among the caller's points.
    pub origins: Buffer<i32>,
    widths: [usize; 2],
}

impl Tokens {
    pub fn states(&self) -> &[f32] {
        &self.states[..self.count * self.widths[0]]
    }

    pub fn states_mut(&mut self) -> &mut [f32] {
        &mut self.states[..self.count * self.widths[0]]
    }

    pub fn head_width(&self) -> usize {
        self.widths[1]
    }

    pub fn turns(&self) -> &[f32] {
        &self.turns[..self.count * self.widths[1]]
    }

    pub fn retain(&mut self, keep: impl Fn(usize) -> bool) {
        let before = std::mem::take(&mut self.count);
        for at in (0..before).filter(|&at| keep(at)) {
            for (values, width) in [&mut self.states, &mut self.turns].into_iter().zip(self.widths) {
                values.copy_within(at * width..(at + 1) * width, self.count * width);
            }
            self.origins[self.count] = self.origins[at];
            self.count += 1;
        }
    }
}

/// The first two axes of a float tensor, row-major.
fn finite_values(exec: &Exec, tensor: &Tensor, columns: usize) -> Result<Buffer> {
    let (mut values, [_, step]) = (Buffer::<f32>::new(exec, &[tensor.count()])?, tensor.stride_array());
    for (at, row) in values.chunks_exact_mut(columns).enumerate() {
        Floats::new(tensor).read(tensor.offset([at]), step, row);
        if !row.iter().all(|value| value.is_finite()) {
            return Err(not_finite(tensor.name, at));
        }
    }
    Ok(values)
}

impl Model<Cpu> {
    pub fn embed(&self, exec: &Exec, points: &Points) -> Result<Tokens> {
        let (count, inputs) = (points.count, self.sizes.descriptor_width);
        let mut states = finite_values(exec, &points.descriptors, inputs)?;
        let squares = states.chunks_exact(inputs).map(|row| row.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>());
        let (total, rows) =
            squares.filter(|&sum| sum > 0.0).fold((0.0, 0), |(total, rows), sum| (total + sum, rows + 1));
        expect_unit_length(points.descriptors.name, total, rows)?;
        if let Some(projection) = &self.embedding {
            let descriptors = std::mem::replace(&mut states, Buffer::new(exec, &[count, self.sizes.width])?);
            let tasks = descriptors.chunks(ROW_BLOCK * inputs).zip(states.chunks_mut(ROW_BLOCK * self.sizes.width));
            exec.threads.for_each(tasks, |(rows, states)| _ = projection.apply(Rows::of(rows, inputs), states))?;
        }
        let (head_width, mut origins) = (self.sizes.head_width, Buffer::new(exec, &[count])?);
        origins.iter_mut().zip(0..).for_each(|(origin, at)| *origin = at);
        let turns = self.turns(exec, points, head_width)?;
        Ok(Tokens { count, states, turns, origins, widths: [self.sizes.width, head_width] })
    }

    fn turns(&self, exec: &Exec, points: &Points, head_width: usize) -> Result<Buffer> {
        let keypoints = finite_values(exec, &points.keypoints, 2)?;
        let frames = points.frames.iter().flatten().map(|it| finite_values(exec, it, 1)).collect::<Result<Vec<_>>>()?;
        let extent = |axis: usize| {
            let places = || keypoints.iter().skip(axis).step_by(2).copied();
            1.0 + places().fold(f32::MIN, f32::max) - places().fold(f32::MAX, f32::min)
        };
        let size = points.image_size.map_or_else(|| [0, 1].map(extent), |size| size.map(|side| side as f32));
        let mut turns = Buffer::new(exec, &[points.count, head_width])?;
        exec.threads.for_each(turns.chunks_exact_mut(head_width).enumerate(), |(at, turns)| {
            let coordinates: [f32; 4] = std::array::from_fn(|axis| match axis {
                0 | 1 => (2.0 * keypoints[2 * at + axis] - size[axis]) / size[0].max(size[1]),
                _ => frames.get(axis - 2).map_or(0.0, |values| values[at]),
            });
            for (turn, frequencies) in
                turns.as_chunks_mut().0.iter_mut().zip(self.frequencies.chunks(self.sizes.coordinates))
            {
                let angle: f32 = frequencies.iter().zip(coordinates).map(|(frequency, place)| frequency * place).sum();
                *turn = [angle.cos(), angle.sin()];
            }
        })?;
        Ok(turns)
    }
}
