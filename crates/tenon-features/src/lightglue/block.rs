//! An attention unit: each point gathers a message, from its own image or the other, and updates its state.

use tenon_core::cpu::Isa;
use tenon_core::memory::room_for;
use tenon_core::{Exec, Result};
use tenon_dense::rows::{layer_norm_gelu, rotate};
use tenon_dense::{KEY_BLOCK, Keys, Linear, Rows, with_scratch};
use tenon_runtime::Buffer;

use super::points::Tokens;
use super::{ROW_BLOCK, linear};
use crate::checkpoint::Checkpoint;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// With queries, keys and values, of which the first two are turned by the position.
    Own,
    /// With keys, which are also the queries, and values.
    Cross,
}

pub struct Block {
    kind: Kind,
    /// Their number and width.
    heads: [usize; 2],
    /// Its outputs end with the keys and the values.
    projection: Linear,
    /// The update's first layer, on the state and on the message. The message's own projection is folded in.
    from_state: Linear,
    from_message: Linear,
    norm: (Vec<f32>, Vec<f32>),
    update: Linear,
}

impl Block {
    pub fn new(file: &Checkpoint, isa: Isa, kind: Kind, index: usize, heads: [usize; 2]) -> Result<Self> {
        let (unit, output) = if kind == Kind::Own { ("self_attn", "out_proj") } else { ("cross_attn", "to_out") };
        // The authors' first files name the layers the other way round.
        let is_old = file.has(&format!("{unit}.0.ffn.0.weight"));
        let name = |part: &str| {
            if is_old { format!("{unit}.{index}.{part}") } else { format!("transformers.{index}.{unit}.{part}") }
        };
        let (width, hidden) = (heads[0] * heads[1], 2 * heads[0] * heads[1]);
        // Queries and keys each take half of the attention's scale.
        let scale = |part_is_values: bool| if part_is_values { 1.0 } else { (heads[1] as f32).powf(-0.25) };
        let projection = if kind == Kind::Own {
            let (weight, bias) = file.layer(&name("Wqkv"), &[3 * width, width], true)?;
            // The file interleaves the three.
            let (row, scale) = (|o: usize| o % width * 3 + o / width, |o: usize| scale(o >= 2 * width));
            Linear::new(
                isa,
                [3 * width, width],
                |o, i| scale(o) * weight[row(o) * width + i],
                |o| scale(o) * bias[row(o)],
            )
        } else {
            let parts = [file.layer(&name("to_qk"), &[width; 2], true)?, file.layer(&name("to_v"), &[width; 2], true)?];
            let weight = |o: usize, i: usize| scale(o >= width) * parts[o / width].0[o % width * width + i];
            Linear::new(isa, [2 * width, width], weight, |o| scale(o >= width) * parts[o / width].1[o % width])
        }?;

        let (first, first_bias) = file.layer(&name("ffn.0"), &[hidden, hidden], true)?;
        let (merge, merge_bias) = file.layer(&name(output), &[width, width], true)?;
        let on_message = Rows::of(&first, hidden).from_column(width);
        // The product of the two, with the bias as one more column.
        let column = |o: usize, i: usize| if o < width { merge[i * width + o] } else { merge_bias[i] };
        let merge = Linear::new(isa, [width + 1, width], column, |_| 0.0)?;
        let mut folded = room_for(hidden * merge.pitch())?;
        folded.resize(hidden * merge.pitch(), 0.0);
        merge.add_product(on_message, &mut folded);
        let folded = |o: usize, i: usize| folded[o * merge.pitch() + i];
        Ok(Self {
            kind,
            heads,
            projection,
            from_state: Linear::new(
                isa,
                [hidden, width],
                |o, i| first[o * hidden + i],
                |o| first_bias[o] + folded(o, width),
            )?,
            from_message: Linear::new(isa, [hidden, width], folded, |_| 0.0)?,
            norm: file.layer(&name("ffn.1"), &[hidden], true)?,
            update: linear(file, isa, &name("ffn.3"), [width, hidden], 1.0)?,
        })
    }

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
        let (width, pitch, head) = (self.projection.inputs, self.projection.pitch(), self.heads[1]);
        let mut queries = Buffer::new(exec, &[tokens.count, width])?;
        let mut keys = Keys::new(exec, tokens.count, self.heads, true)?;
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
        let sizes = [width, 2 * width, Keys::SCRATCH].map(|size| ROW_BLOCK * size);
        let tasks = tokens.states_mut().chunks_mut(ROW_BLOCK * width).zip(queries.chunks(ROW_BLOCK * width));
        with_scratch(exec, sizes, tasks, |(states, queries), [messages, hidden, scratch]| {
            let messages = &mut messages[..states.len()];
            keys.attend(Rows::of(queries, width), messages, scratch);
            let hidden = self.from_state.apply(Rows::of(states, width), hidden);
            self.from_message.add_product(Rows::of(messages, width), hidden);
            layer_norm_gelu(exec.isa, hidden, &self.norm.0, &self.norm.1);
            let changes = self.update.apply(Rows::of(hidden, 2 * width), messages);
            states.iter_mut().zip(changes).for_each(|(state, change)| *state += *change);
        })
    }
}
