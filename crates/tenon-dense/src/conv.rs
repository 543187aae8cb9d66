//! Convolution with a kernel of 1 or 3, a stride of 1, and the padding that keeps the size.

use tenon_core::cpu::Isa;
use tenon_core::cpu::product::panel_width;
use tenon_core::{Activation, Exec, Result};

use crate::rows::activate;
use crate::{Image, Linear, Rows};

/// So many rows of a product stay in the first-level cache.
const RUN: usize = 48;

pub struct Conv {
    pub outputs: usize,
    /// One row of a product is this many pixels side by side, so that few outputs still fill a register tile.
    span: usize,
    /// For each row of the kernel. The first has the bias.
    products: Vec<Linear>,
}

impl Conv {
    /// `weights` are [outputs, inputs, kernel, kernel]. Every image's width will be a multiple of `step`, a power of two.
    pub fn new(
        isa: Isa,
        [outputs, inputs, kernel]: [usize; 3],
        weights: &[f32],
        bias: &[f32],
        step: usize,
    ) -> Result<Self> {
        let span = step.min(1 << (panel_width::<f32>(isa) / outputs).max(1).ilog2());
        let product = |row: usize| {
            let weight = |output: usize, input: usize| match (input / inputs).checked_sub(output / outputs) {
                Some(tap) if tap < kernel => {
                    weights[((output % outputs * inputs + input % inputs) * kernel + row) * kernel + tap]
                }
                _ => 0.0,
            };
            Linear::new(isa, [span * outputs, (span + kernel - 1) * inputs], weight, |output| bias[output % outputs])
        };
        Ok(Self { outputs, span, products: (0..kernel).map(product).collect::<Result<_>>()? })
    }

    /// What [`Self::row`] needs.
    pub fn scratch(&self) -> usize {
        RUN * self.products[0].pitch()
    }

    /// Writes the sums and the bias of a row of pixels. `under` gives the input at each row of the kernel.
    fn sums<'a>(&self, under: impl Fn(usize) -> &'a [f32], inputs: usize, output: &mut [f32], scratch: &mut [f32]) {
        let (first, pitch) = (&self.products[0], self.span * inputs);
        assert!(output.len().is_multiple_of(first.outputs));
        for (run, output) in output.chunks_mut(RUN * first.outputs).enumerate() {
            let count = output.len() / first.outputs;
            let rows = |row: usize| Rows { values: &under(row)[run * RUN * pitch..], count, pitch };
            let has_gaps = first.pitch() > first.outputs;
            let sums = first.apply(rows(0), if has_gaps { &mut *scratch } else { &mut *output });
            (1..self.products.len()).for_each(|row| self.products[row].add_product(rows(row), sums));
            if has_gaps {
                for (output, sums) in output.chunks_exact_mut(first.outputs).zip(scratch.chunks(first.pitch())) {
                    output.copy_from_slice(&sums[..first.outputs]);
                }
            }
        }
    }

    /// Writes the sums and the bias of one row.
    pub fn row(&self, input: &Image, y: usize, output: &mut [f32], scratch: &mut [f32]) {
        let inset = usize::from(self.products.len() == 1);
        self.sums(|row| input.bordered(y + row + inset, inset), input.channels, output, scratch);
    }

    /// The same for a kernel of 1, on pixels that are in no image.
    pub fn pixels(&self, input: &[f32], output: &mut [f32], scratch: &mut [f32]) {
        self.sums(|_| input, self.products[0].inputs / self.span, output, scratch);
    }

    /// activation(sums + bias + residual)
    pub fn apply(&self, exec: &Exec, input: &Image, residual: Option<&Image>, activation: Activation) -> Result<Image> {
        Image::by_rows(exec, [input.height, input.width, self.outputs], self.scratch(), |y, output, scratch| {
            self.row(input, y, output, scratch);
            if let Some(residual) = residual {
                output.iter_mut().zip(residual.row(y)).for_each(|(sum, term)| *sum += term);
            }
            activate(exec.isa, activation, output);
        })
    }
}
