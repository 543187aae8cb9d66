//! The score head.

use tenon_core::{Activation, Exec, Result};
use tenon_dense::rows::{activate, sigmoid};
use tenon_dense::{Conv, Image};
use tenon_runtime::Buffer;

use super::encode::Pyramid;
use crate::aliked::model::{SCORE_CHANNELS as CHANNELS, ScoreHead};
use crate::backend::Cpu;

/// So many pixels of the finest level are projected at a time.
const RUN: usize = 96;

impl ScoreHead<Cpu> {
    /// Of the picture without its padding.
    pub fn score(&self, exec: &Exec, pyramid: &Pyramid) -> Result<Image> {
        let mut hidden = self.first_layer(exec, pyramid)?;
        for layer in &self.layers[..2] {
            hidden = layer.apply(exec, &hidden, None, Activation::Selu)?;
        }
        let ([height, width], [top, left], last) = (pyramid.frame.size, pyramid.frame.origin, &self.layers[2]);
        Image::by_rows(exec, [height, width, 1], hidden.width + last.scratch(), |y, scores, scratch| {
            let (sums, scratch) = scratch.split_at_mut(hidden.width);
            last.row(&hidden, y + top, sums, scratch);
            scores.iter_mut().zip(&sums[left..]).for_each(|(score, &sum)| *score = sigmoid(sum));
        })
    }

    fn first_layer(&self, exec: &Exec, pyramid: &Pyramid) -> Result<Image> {
        let (Pyramid { finest, projection, .. }, [height, width]) = (pyramid, pyramid.frame.padded);
        let share = |(level, conv): (&Image, &Conv)| conv.apply(exec, level, None, Activation::None);
        let shares = pyramid.coarser.iter().zip(&self.shares[1..]).map(share).collect::<Result<Vec<_>>>()?;
        // For each level and column, the column before it and the weight of the one after.
        let mut columns = Buffer::<[f32; 2]>::new(exec, &[shares.len(), width])?;
        for (at, column) in columns.iter_mut().enumerate() {
            let (before, weight) = pyramid.locate(&shares[at / width], 1, at % width);
            *column = [before as f32, weight];
        }
        let own = (RUN * projection.outputs).max(width * CHANNELS);
        let scratch = own + projection.scratch().max(self.shares[0].scratch());
        Image::by_rows(exec, [height, width, CHANNELS], scratch, |y, sums, scratch| {
            let (own, scratch) = scratch.split_at_mut(own);
            for (pixels, sums) in finest.row(y).chunks(RUN * finest.channels).zip(sums.chunks_mut(RUN * CHANNELS)) {
                let projected = &mut own[..sums.len() / CHANNELS * projection.outputs];
                projection.pixels(pixels, projected, scratch);
                activate(exec.isa, Activation::Selu, projected);
                self.shares[0].pixels(projected, sums, scratch);
            }
            for (share, columns) in shares.iter().zip(columns.chunks_exact(width)) {
                exec.isa.vectorize(
                    #[inline(always)]
                    || add_enlarged(share, pyramid.locate(share, 0, y), columns, sums, own),
                );
            }
            activate(exec.isa, Activation::Selu, sums);
        })
    }
}

#[inline(always)]
fn add_enlarged(share: &Image, (y, down): (usize, f32), columns: &[[f32; 2]], sums: &mut [f32], scratch: &mut [f32]) {
    let between = &mut scratch.as_chunks_mut::<CHANNELS>().0[..=share.width];
    for (value, (above, below)) in between.as_flattened_mut().iter_mut().zip(share.row(y).iter().zip(share.row(y + 1)))
    {
        *value = above + down * (below - above);
    }
    between[share.width] = [0.0; CHANNELS];
    for (sums, &[x, right]) in sums.as_chunks_mut::<CHANNELS>().0.iter_mut().zip(columns) {
        let (before, after) = (between[x as usize], between[x as usize + 1]);
        *sums = std::array::from_fn(|c| sums[c] + before[c] + right * (after[c] - before[c]));
    }
}
