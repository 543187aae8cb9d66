//! Rows times a packed matrix.

use pulp::{Simd, WithSimd};
use tenon_core::Result;
use tenon_core::cpu::Isa;
use tenon_core::cpu::product::{TILE_ROWS, multiply, panel_width};
use tenon_core::memory::room_for;

/// So many rows of a panel stay in the first-level cache beside the left operand.
const DEPTH_BLOCK: usize = 256;
const CACHE_LINE: usize = 64;

/// `count` rows that start `pitch` apart. They may overlap.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub values: &'a [f32],
    pub count: usize,
    pub pitch: usize,
}

impl<'a> Rows<'a> {
    /// All of `values`.
    pub fn of(values: &'a [f32], pitch: usize) -> Self {
        Self { values, count: values.len() / pitch, pitch }
    }

    pub fn from_column(self, column: usize) -> Self {
        Self { values: &self.values[column..], ..self }
    }
}

/// Lays a matrix of `depth` rows out as panels. `value` takes a row and a column.
#[inline(always)]
pub(crate) fn pack(isa: Isa, panels: &mut [f32], depth: usize, value: impl Fn(usize, usize) -> f32) {
    let width = panel_width::<f32>(isa);
    for (index, panel) in panels.chunks_exact_mut(depth * width).enumerate() {
        for (row, values) in panel.chunks_exact_mut(width).enumerate() {
            values.iter_mut().enumerate().for_each(|(column, slot)| *slot = value(row, index * width + column));
        }
    }
}

/// Adds `left` times `panels` to rows of `sums` that start `pitch` apart.
pub(crate) struct Product<'a> {
    pub left: Rows<'a>,
    pub panels: &'a [f32],
    pub depth: usize,
    pub sums: &'a mut [f32],
    pub pitch: usize,
}

impl WithSimd for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        // The last tile's spare rows add these to a real row.
        static ZEROS: [f32; DEPTH_BLOCK] = [0.0; DEPTH_BLOCK];
        let (Self { left, panels, depth, sums, pitch }, width) = (self, 2 * S::F32_LANES);
        for first in (0..depth).step_by(DEPTH_BLOCK) {
            let block = first * width..depth.min(first + DEPTH_BLOCK) * width;
            multiply(
                simd,
                panels.chunks_exact(depth * width).map(|panel| &panel[block.clone()]),
                left.count.div_ceil(TILE_ROWS),
                #[inline(always)]
                |tile| {
                    let (mut rows, mut targets) = ([&ZEROS[..]; TILE_ROWS], [0; TILE_ROWS]);
                    for (r, row) in (tile * TILE_ROWS..left.count).take(TILE_ROWS).enumerate() {
                        (rows[r], targets[r]) = (&left.values[row * left.pitch + first..], row * pitch);
                    }
                    (rows, targets)
                },
                sums,
            );
        }
    }
}

pub struct Linear {
    pub inputs: usize,
    pub outputs: usize,
    isa: Isa,
    /// The panels begin at `start`, on a cache line.
    memory: Vec<f32>,
    start: usize,
    bias: Vec<f32>,
}

impl Linear {
    /// `weight` takes an output and an input. Neither size is zero.
    pub fn new(
        isa: Isa,
        [outputs, inputs]: [usize; 2],
        weight: impl Fn(usize, usize) -> f32,
        bias: impl Fn(usize) -> f32,
    ) -> Result<Self> {
        let pitch = outputs.next_multiple_of(panel_width::<f32>(isa));
        let (mut memory, mut biases) = (room_for::<f32>(pitch * inputs + CACHE_LINE)?, room_for(pitch)?);
        let start = memory.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<f32>();
        memory.resize(start + pitch * inputs, 0.0);
        pack(isa, &mut memory[start..], inputs, |input, at| if at < outputs { weight(at, input) } else { 0.0 });
        biases.extend((0..pitch).map(|at| if at < outputs { bias(at) } else { 0.0 }));
        Ok(Self { inputs, outputs, isa, memory, start, bias: biases })
    }

    /// The distance between rows of results: the outputs, with zeros up to a multiple of at most 32.
    pub fn pitch(&self) -> usize {
        self.bias.len()
    }

    /// Writes the results to the start of `sums`, and returns that part.
    pub fn apply<'a>(&self, input: Rows, sums: &'a mut [f32]) -> &'a mut [f32] {
        let sums = &mut sums[..input.count * self.pitch()];
        // In a few long copies, since rows may be short.
        let mut filled = self.pitch().min(sums.len());
        sums[..filled].copy_from_slice(&self.bias[..filled]);
        while filled < sums.len() {
            sums.copy_within(..filled.min(sums.len() - filled), filled);
            filled *= 2;
        }
        self.add_product(input, sums);
        sums
    }

    /// Without the bias.
    pub fn add_product(&self, input: Rows, sums: &mut [f32]) {
        let panels = &self.memory[self.start..];
        self.isa.run(Product { left: input, panels, depth: self.inputs, sums, pitch: self.pitch() });
    }
}
