//! Attention of a block of queries to all keys, so that memory does not grow with the square of their number.

use std::ops::Range;

use tenon_core::cpu::Isa;
use tenon_core::{Exec, Result};
use tenon_runtime::Buffer;

use crate::divide;
use crate::linear::{Product, Rows, pack};
use crate::rows::{exponentiate, weight};

/// Whole register tiles and whole panels for every instruction set.
pub const KEY_BLOCK: usize = 96;
/// The similarities with so many keys stay in the second-level cache.
const KEY_RUN: usize = 4 * KEY_BLOCK;

/// Keys, and optionally their values, as the product reads them. Each block of keys has, head by head, the panels of
/// its keys and then of its values.
pub struct Keys {
    pub count: usize,
    form: Form,
    blocks: Buffer,
}

#[derive(Clone, Copy)]
struct Form {
    isa: Isa,
    heads: usize,
    /// Of one head.
    width: usize,
    has_values: bool,
}

impl Form {
    fn head_size(&self) -> usize {
        (KEY_BLOCK * self.width) << usize::from(self.has_values)
    }
}

/// The place of up to [`KEY_BLOCK`] keys.
pub struct KeyBlock<'a> {
    form: Form,
    memory: &'a mut [f32],
}

impl KeyBlock<'_> {
    /// A row has the heads side by side.
    pub fn fill(self, keys: Rows, values: Option<Rows>) {
        let Form { isa, width, .. } = self.form;
        for (head, memory) in self.memory.chunks_exact_mut(self.form.head_size()).enumerate() {
            let at = |rows: Rows, key: usize, column: usize| {
                if key < rows.count { rows.values[key * rows.pitch + head * width + column] } else { 0.0 }
            };
            let (key_panels, value_panels) = memory.split_at_mut(KEY_BLOCK * width);
            pack(isa, key_panels, width, |column, key| at(keys, key, column));
            if let Some(values) = values {
                pack(isa, value_panels, KEY_BLOCK, |key, column| at(values, key, column));
            }
        }
    }
}

impl Keys {
    pub const SCRATCH: usize = KEY_RUN + 2;

    /// Room for `count` of them. A head's `width` is a multiple of 32.
    pub fn new(exec: &Exec, count: usize, [heads, width]: [usize; 2], has_values: bool) -> Result<Self> {
        let form = Form { isa: exec.isa, heads, width, has_values };
        Ok(Self { count, form, blocks: Buffer::new(exec, &[count.div_ceil(KEY_BLOCK), heads, form.head_size()])? })
    }

    pub fn blocks(&mut self) -> impl ExactSizeIterator<Item = KeyBlock<'_>> + Send {
        let form = self.form;
        self.blocks.chunks_exact_mut(form.heads * form.head_size()).map(move |memory| KeyBlock { form, memory })
    }

    /// The distance between rows of similarities.
    pub fn pitch(&self) -> usize {
        self.count.next_multiple_of(KEY_BLOCK)
    }

    /// One head's panels of keys and of values, for each block of `keys`.
    fn panels(&self, head: usize, keys: Range<usize>) -> impl Iterator<Item = (&[f32], &[f32])> {
        let (form, first) = (self.form, keys.start / KEY_BLOCK * self.form.heads + head);
        let blocks = self.blocks.chunks_exact(form.head_size()).skip(first).step_by(form.heads);
        blocks.take(keys.len().div_ceil(KEY_BLOCK)).map(move |memory| memory.split_at(KEY_BLOCK * form.width))
    }

    /// Writes each query's dot product with each key to the start of `scratch`, and returns that part.
    pub fn similarities<'a>(&self, queries: Rows, scratch: &'a mut [f32]) -> &'a mut [f32] {
        self.compare(queries, 0, 0..self.count, scratch)
    }

    /// The same for some keys, from the start of a block on. A row of the result is whole blocks.
    fn compare<'a>(&self, queries: Rows, head: usize, keys: Range<usize>, scratch: &'a mut [f32]) -> &'a mut [f32] {
        let (Form { isa, width, .. }, pitch) = (self.form, keys.len().next_multiple_of(KEY_BLOCK));
        let (left, sums) = (queries.from_column(head * width), &mut scratch[..queries.count * pitch]);
        sums.fill(0.0);
        for (block, (panels, _)) in self.panels(head, keys).enumerate() {
            isa.run(Product { left, panels, depth: width, sums: &mut sums[block * KEY_BLOCK..], pitch });
        }
        sums
    }

    /// `output` = softmax(queries · keys) · values for each head. The queries carry any scale. `scratch` holds
    /// [`Self::SCRATCH`] values for each of them.
    pub fn attend(&self, queries: Rows, output: &mut [f32], scratch: &mut [f32]) {
        let Form { isa, heads, width, .. } = self.form;
        let [tops, totals, scratch] = divide(scratch, [1, 1, KEY_RUN].map(|size| size * queries.count));
        output.fill(0.0);
        for head in 0..heads {
            let (output, output_pitch) = (&mut output[head * width..], heads * width);
            tops.fill(f32::MIN);
            totals.fill(0.0);
            for keys in (0..self.count).step_by(KEY_RUN).map(|first| first..self.count.min(first + KEY_RUN)) {
                let weights = self.compare(queries, head, keys.clone(), scratch);
                let pitch = weights.len() / queries.count;
                isa.vectorize(
                    #[inline(always)]
                    || {
                        // What has been summed so far is brought to the scale of the new largest similarity.
                        for (at, row) in weights.chunks_exact_mut(pitch).enumerate() {
                            let (top, total) = exponentiate(&mut row[..keys.len()], tops[at]);
                            let factor = weight(std::mem::replace(&mut tops[at], top) - top);
                            totals[at] = factor * totals[at] + total;
                            output[at * output_pitch..][..width].iter_mut().for_each(|sum| *sum *= factor);
                        }
                    },
                );
                for (block, (_, panels)) in self.panels(head, keys).enumerate() {
                    let left = Rows::of(weights, pitch).from_column(block * KEY_BLOCK);
                    isa.run(Product { left, panels, depth: KEY_BLOCK, sums: output, pitch: output_pitch });
                }
            }
            for (row, factor) in output.chunks_mut(output_pitch).zip(totals.iter().map(|total| total.recip())) {
                row[..width].iter_mut().for_each(|sum| *sum *= factor);
            }
        }
    }
}
