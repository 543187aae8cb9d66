//! Rows in the type of the computation, in panels.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tenon_core::cpu::{Cells, Floats, Real, Threads, clamped_count};
use tenon_core::{Layout, Region, Result};

use crate::check::{Metric, Pairs, Rows};

/// One side as [batch][panel][column][row of the panel], which for panels of one row is row-major. Rows are of unit
/// length for cosine, and bits for Hamming. Rows past the count are zero.
#[derive(Clone, Copy)]
pub struct Packed<'a, R> {
    values: &'a [R],
    panel: usize,
    padded_rows: usize,
    width: usize,
    /// The first row held, counted across the batch.
    first: usize,
    /// Whether a difference could overflow or underflow when squared in `R`, or is not finite.
    pub extreme: bool,
}

/// Values in a packed row. Bits come in pairs of float32, to be read as 64-bit words.
pub fn packed_width(pairs: &Pairs) -> usize {
    if pairs.metric == Metric::Hamming { 2 * pairs.width().div_ceil(8) } else { pairs.width() }
}

pub fn reserve(pairs: &Pairs, side: usize, panel: usize, layout: &mut Layout) -> Result<Region> {
    let rows = &pairs.sides[side];
    layout.reserve(&[rows.batch(), rows.rows().next_multiple_of(panel), packed_width(pairs), pairs.real().size()])
}

/// The largest magnitude, or NaN if there is one.
pub fn largest(values: impl Iterator<Item = f64>) -> f64 {
    values.map(f64::abs).fold(0.0, |a: f64, b| if a.is_nan() || a > b { a } else { b })
}

/// The length of a vector, without overflow or underflow on the way.
pub fn length(values: impl Iterator<Item = f64> + Clone) -> f64 {
    let largest = largest(values.clone());
    if largest == 0.0 || !largest.is_finite() {
        largest
    } else {
        largest * values.map(|v| (v / largest).powi(2)).sum::<f64>().sqrt()
    }
}

impl<'a, R: Real> Packed<'a, R> {
    pub fn new(pairs: &Pairs, side: usize, panel: usize, threads: &Threads, values: &'a mut [R]) -> Result<Self> {
        let (task_rows, extreme) = (64usize.next_multiple_of(panel), AtomicBool::new(false));
        let threads = threads.for_work(64 * values.len());
        threads.for_each(
            values.chunks_mut((task_rows * packed_width(pairs)).max(1)).enumerate(),
            |(task, values)| {
                extreme.fetch_or(Packed::part(pairs, side, panel, task * task_rows, values).extreme, Relaxed);
            },
        )?;
        Ok(Self { values, extreme: extreme.into_inner(), ..Self::part(pairs, side, panel, 0, &mut []) })
    }

    /// Packs as many rows as `values` holds, from the start of a panel on.
    pub fn part(pairs: &Pairs, side: usize, panel: usize, first: usize, values: &'a mut [R]) -> Self {
        let (source, width) = (&pairs.sides[side], packed_width(pairs));
        let (padded_rows, count, axes) =
            (source.rows().next_multiple_of(panel), clamped_count(&source.count, source.rows()), source.axes());
        values.fill(R::ZERO);
        for index in 0..values.len() / width.max(1) {
            let (entry, row) = ((first + index) / padded_rows, (first + index) % padded_rows);
            if row < count {
                let target =
                    values[index / panel * panel * width + index % panel..].iter_mut().step_by(panel).take(width);
                read_row(source, pairs.metric, axes.offsets(entry)[0] + row as isize * source.strides()[0], target);
            }
        }
        // Counting, unlike searching, vectorises.
        let [tiny, huge] =
            if size_of::<R>() == 4 { [2f64.powi(-38), 2f64.powi(46)] } else { [1e-130, 1e140] }.map(R::from_f64);
        let is_usual = |value: &R| (*value == R::ZERO) | ((value.abs() >= tiny) & (value.abs() < huge));
        let extreme =
            values.chunks(1 << 16).any(|run| run.iter().map(|value| u32::from(!is_usual(value))).sum::<u32>() > 0);
        Self { values, panel, padded_rows, width, first, extreme }
    }

    /// The panel that holds a row.
    #[inline(always)]
    pub fn panel(&self, entry: isize, row: usize) -> &'a [R] {
        &self.values[(entry as usize * self.padded_rows + row / self.panel * self.panel - self.first) * self.width..]
            [..self.panel * self.width]
    }

    /// Adjacent rows, in panels of one.
    #[inline(always)]
    pub fn rows(&self, entry: isize, rows: &std::ops::Range<usize>) -> &'a [R] {
        &self.values[(entry as usize * self.padded_rows + rows.start - self.first) * self.width..]
            [..rows.len() * self.width]
    }

    pub fn row(&self, entry: isize, row: usize) -> impl Iterator<Item = f64> + Clone + use<'a, R> {
        self.panel(entry, row).iter().skip(row % self.panel).step_by(self.panel).map(|value| value.to_f64())
    }
}

fn read_row<'t, R: Real>(source: &Rows, metric: Metric, start: isize, target: impl Iterator<Item = &'t mut R>) {
    let at = |column: usize| start + column as isize * source.strides()[1];
    if metric == Metric::Hamming {
        let bytes = Cells::<u8>::new(&source.tensor);
        for (word, value) in target.enumerate() {
            let columns = 4 * word..source.columns();
            bytemuck::bytes_of_mut(value)
                .iter_mut()
                .zip(columns)
                .for_each(|(byte, column)| *byte = bytes.get(at(column)));
        }
        return;
    }
    let floats = Floats::new(&source.tensor);
    if let Some(row) =
        (source.strides()[1] == 1 && metric != Metric::Cosine).then(|| floats.slice(start, source.columns())).flatten()
    {
        return target.zip(row).for_each(|(target, value)| *target = *value);
    }
    let row = (0..source.columns()).map(|column| floats.get::<f64>(at(column)));
    match (metric == Metric::Cosine).then(|| length(row.clone())).filter(|&length| length != 0.0) {
        Some(length) => target.zip(row).for_each(|(target, value)| *target = R::from_f64(value / length)),
        None => target.zip(row).for_each(|(target, value)| *target = R::from_f64(value)),
    }
}
