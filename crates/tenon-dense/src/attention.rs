//! Attention of a block of queries to all keys, so that memory does not grow with the square of their number.

use tenon_core::cpu::Isa;
use tenon_core::{Exec, Result};
use tenon_runtime::Buffer;

use crate::linear::{Product, Rows, pack};
use crate::rows::exponentiate;

/// Whole register tiles and whole panels for every instruction set.
pub const KEY_BLOCK: usize = 96;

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

    /// One head's panels of keys and of values, for each block.
    fn panels(&self, head: usize) -> impl Iterator<Item = (&[f32], &[f32])> {
        let heads = self.blocks.chunks_exact(self.form.head_size()).skip(head).step_by(self.form.heads);
        heads.map(|memory| memory.split_at(KEY_BLOCK * self.form.width))
    }

    /// Writes each query's dot product with each key to the start of `scratch`, and returns that part.
    pub fn similarities<'a>(&self, queries: Rows, head: usize, scratch: &'a mut [f32]) -> &'a mut [f32] {
        let (Form { isa, width, .. }, pitch) = (self.form, self.pitch());
        let (left, sums) = (queries.from_column(head * width), &mut scratch[..queries.count * pitch]);
        sums.fill(0.0);
        for (block, (panels, _)) in self.panels(head).enumerate() {
            isa.run(Product { left, panels, depth: width, sums: &mut sums[block * KEY_BLOCK..], pitch });
        }
        sums
    }

    /// `output` = softmax(queries · keys) · values for each head. The queries carry any scale. `scratch` holds a row
    /// of similarities, and one more value, for each of them.
    pub fn attend(&self, queries: Rows, output: &mut [f32], scratch: &mut [f32]) {
        let (Form { isa, heads, width, .. }, pitch) = (self.form, self.pitch());
        let (totals, scratch) = scratch.split_at_mut(queries.count);
        output.fill(0.0);
        for head in 0..heads {
            let weights = self.similarities(queries, head, scratch);
            isa.vectorize(
                #[inline(always)]
                || {
                    for (row, total) in weights.chunks_exact_mut(pitch).zip(&mut *totals) {
                        *total = exponentiate(&mut row[..self.count]).1;
                    }
                },
            );
            for (block, (_, panels)) in self.panels(head).enumerate() {
                let left = Rows::of(weights, pitch).from_column(block * KEY_BLOCK);
                let sums = &mut output[head * width..];
                isa.run(Product { left, panels, depth: KEY_BLOCK, sums, pitch: heads * width });
            }
            for (row, total) in output.chunks_exact_mut(heads * width).zip(&*totals) {
                let factor = total.recip();
                row[head * width..][..width].iter_mut().for_each(|value| *value *= factor);
            }
        }
    }
}
