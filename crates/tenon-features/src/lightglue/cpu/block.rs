//! An attention unit.

use tenon_core::{Exec, Result};
use tenon_dense::rows::{layer_norm_gelu, rotate};
use tenon_dense::{KEY_BLOCK, Keys, Rows, with_scratch};
use tenon_runtime::Buffer;

use super::ROW_BLOCK;
use super::tokens::Tokens;
use crate::backend::Cpu;
use crate::lightglue::model::{Block, Kind};

impl Block<Cpu> {
    pub fn apply(&self, exec: &Exec, sides: &mut [Tokens; 2]) -> Result<()> {
        let projected = [self.project(exec, &sides[0])?, self.project(exec, &sides[1])?];
        for (index, side) in sides.iter_mut().enumerate() {
            let source = if self.kind == Kind::Own { index } else { 1 - index };
            self.update(exec, side, &projected[index].0, &projected[source].1)?;
        }
        Ok(())
    }

    /// The queries, and the keys with their values.
    fn project(&self, exec: &Exec, tokens: &Tokens) -> Result<(Buffer, Keys)> {
        let (width, pitch, head) = (self.projection.inputs, self.projection.pitch(), tokens.head_width());
        let mut queries = Buffer::new(exec, &[tokens.count, width])?;
        let mut keys = Keys::new(exec, tokens.count, [width / head, head], true)?;
        let inputs = tokens.states().chunks(KEY_BLOCK * width).zip(tokens.turns().chunks(KEY_BLOCK * head));
        let tasks = inputs.zip(queries.chunks_mut(KEY_BLOCK * width).zip(keys.blocks()));
        with_scratch(exec, [KEY_BLOCK * pitch], tasks, |((states, turns), (queries, keys)), [sums]| {
            let sums = self.projection.apply(Rows::of(states, width), sums);
            for (at, row) in sums.chunks_exact_mut(pitch).enumerate() {
                if self.kind == Kind::Own {
                    rotate(&mut row[..2 * width], &turns[at * head..][..head]);
                }
                queries[at * width..][..width].copy_from_slice(&row[..width]);
            }
            let rows = Rows::of(sums, pitch);
            keys.fill(rows.from_column(pitch - 2 * width), Some(rows.from_column(pitch - width)));
        })?;
        Ok((queries, keys))
    }

    fn update(&self, exec: &Exec, tokens: &mut Tokens, queries: &[f32], keys: &Keys) -> Result<()> {
        let width = self.projection.inputs;
        let sizes = [width, 2 * width, 2 * width, Keys::SCRATCH].map(|size| ROW_BLOCK * size);
        let tasks = tokens.states_mut().chunks_mut(ROW_BLOCK * width).zip(queries.chunks(ROW_BLOCK * width));
        with_scratch(exec, sizes, tasks, |(states, queries), [messages, joined, hidden, scratch]| {
            let messages = &mut messages[..states.len()];
            keys.attend(Rows::of(queries, width), messages, scratch);
            let (joined, halves) =
                (&mut joined[..2 * states.len()], states.chunks_exact(width).zip(messages.chunks_exact(width)));
            joined
                .chunks_exact_mut(width)
                .zip(halves.flat_map(<[_; 2]>::from))
                .for_each(|(half, own)| half.copy_from_slice(own));
            let hidden = self.hidden.apply(Rows::of(joined, 2 * width), hidden);
            layer_norm_gelu(exec.isa, hidden, &self.norm[0], &self.norm[1]);
            let changes = self.update.apply(Rows::of(hidden, 2 * width), messages);
            states.iter_mut().zip(changes).for_each(|(state, change)| *state += *change);
        })
    }
}
