//! The assignment, without its matrix. A pair's log probability is
//! `2 similarity + own[i] + own[j]`, where a point's `own` is its log matchability less its log sum of exponentials.

use tenon_core::{DType, Exec, Result};
use tenon_dense::rows::{exponentiate, largest};
use tenon_dense::{KEY_BLOCK, Keys, Rows, with_scratch};
use tenon_runtime::{Array, Buffer};

use super::tokens::Tokens;
use super::{ROW_BLOCK, classify};
use crate::backend::Cpu;
use crate::lightglue::model::Layer;

pub struct Matches {
    count: usize,
    pairs: Buffer<[i32; 2]>,
    scores: Buffer,
}

impl Matches {
    pub fn with_room(exec: &Exec, most: usize) -> Result<Self> {
        Ok(Self { count: 0, pairs: Buffer::new(exec, &[most])?, scores: Buffer::new(exec, &[most])? })
    }

    /// The pairs and the scores.
    pub fn into_arrays(self) -> [Array; 2] {
        [self.pairs.into_array(DType::I32, &[self.count, 2]), self.scores.into_array(DType::F32, &[self.count])]
    }
}

struct Side {
    projected: Buffer,
    keys: Keys,
    own: Buffer,
    /// The best partner, and the log probability less this point's `own`.
    partners: Buffer<u32>,
    values: Buffer,
}

fn log_sigmoid(x: f32) -> f32 {
    x.min(0.0) - (-x.abs()).exp().ln_1p()
}

impl Layer<Cpu> {
    /// The pairs that are each other's best, and likelier than `threshold`.
    pub fn assign(&self, exec: &Exec, tokens: &[Tokens; 2], threshold: f32) -> Result<Matches> {
        let (mut a, mut b) = (self.side(exec, &tokens[0])?, self.side(exec, &tokens[1])?);
        self.scan(exec, &mut a, &b, true, false)?;
        self.scan(exec, &mut b, &a, true, true)?;
        self.scan(exec, &mut a, &b, false, true)?;
        let mut matches = Matches::with_room(exec, tokens[0].count.min(tokens[1].count))?;
        for (i, j) in a.partners.iter().map(|&j| j as usize).enumerate() {
            let score = (a.values[i] + a.own[i]).exp();
            if b.partners[j] as usize == i && score > threshold {
                matches.pairs[matches.count] = [tokens[0].origins[i], tokens[1].origins[j]];
                // Rounding can carry a certain match past 1.
                matches.scores[matches.count] = score.min(1.0);
                matches.count += 1;
            }
        }
        Ok(matches)
    }

    fn side(&self, exec: &Exec, tokens: &Tokens) -> Result<Side> {
        let (count, width) = (tokens.count, self.projection.inputs);
        let (mut projected, mut keys) =
            (Buffer::new(exec, &[count, width])?, Keys::new(exec, count, [1, width], false)?);
        let tasks = tokens.states().chunks(KEY_BLOCK * width).zip(projected.chunks_mut(KEY_BLOCK * width));
        exec.threads.for_each(tasks.zip(keys.blocks()), |((states, projected), keys)| {
            keys.fill(Rows::of(self.projection.apply(Rows::of(states, width), projected), width), None);
        })?;
        let own = classify(exec, &self.matchability, tokens, log_sigmoid)?;
        Ok(Side { projected, keys, own, partners: Buffer::new(exec, &[count])?, values: Buffer::new(exec, &[count])? })
    }

    /// Passes over the similarities of `side`'s points: to `complete` their `own`, and to `choose` their partners, for
    /// which `other`'s must be complete.
    fn scan(&self, exec: &Exec, side: &mut Side, other: &Side, complete: bool, choose: bool) -> Result<()> {
        let (width, keys) = (self.projection.inputs, &other.keys);
        let results = side.partners.chunks_mut(ROW_BLOCK).zip(side.values.chunks_mut(ROW_BLOCK));
        let tasks = side.projected.chunks(ROW_BLOCK * width).zip(side.own.chunks_mut(ROW_BLOCK)).zip(results);
        let sizes = [ROW_BLOCK * keys.pitch(), keys.count];
        with_scratch(exec, sizes, tasks, |((queries, own), (partners, values)), [scratch, candidates]| {
            let rows = keys.similarities(Rows::of(queries, width), scratch).chunks_exact_mut(keys.pitch());
            let candidates = &mut candidates[..keys.count];
            exec.isa.vectorize(
                #[inline(always)]
                || {
                    for (at, row) in rows.enumerate() {
                        if choose {
                            for (candidate, (similarity, own)) in candidates.iter_mut().zip(row.iter().zip(&*other.own))
                            {
                                *candidate = 2.0 * similarity + own;
                            }
                            values[at] = largest(candidates);
                            partners[at] = candidates.iter().position(|&it| it == values[at]).unwrap_or(0) as u32;
                        }
                        if complete {
                            let (top, total) = exponentiate(&mut row[..keys.count], f32::MIN);
                            own[at] -= top + total.ln();
                        }
                    }
                },
            )
        })
    }
}
