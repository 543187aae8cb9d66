//! Rows in the type of the computation, in panels.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tenon_core::cpu::{Cells, Floats, Real, Threads};
use tenon_core::workspace::Slices;
use tenon_core::{DType, Layout, Region, Result};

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

/// Whether a side, in panels of one row, would be the same as its tensor.
fn is_packed(pairs: &Pairs, side: usize) -> bool {
    let Rows { tensor, count } = &pairs.sides[side];
    tensor.dtype == pairs.real() && tensor.is_row_major() && count.is_none() && pairs.metric != Metric::Cosine
}

/// A side in panels of one row, for calls that do not ask whether it is extreme. It is a copy only if it must be.
pub struct RowMajor<'a, R> {
    tensor: Option<(Floats, usize)>,
    copy: Packed<'a, R>,
}

pub fn reserve_row_major(pairs: &Pairs, layout: &mut Layout) -> Result<[Region; 2]> {
    let mut side = |side| if is_packed(pairs, side) { layout.reserve(&[0]) } else { reserve(pairs, side, 1, layout) };
    Ok([side(0)?, side(1)?])
}

impl<'a, R: Real> RowMajor<'a, R> {
    pub fn both(pairs: &Pairs, threads: &Threads, regions: &[Region; 2], slices: &mut Slices<'a>) -> Result<[Self; 2]> {
        let mut side = |side: usize| {
            let source = &pairs.sides[side].tensor;
            let tensor = is_packed(pairs, side).then(|| (Floats::new(source), source.count()));
            Packed::new(pairs, side, 1, threads, slices.take(regions[side])).map(|copy| Self { tensor, copy })
        };
        Ok([side(0)?, side(1)?])
    }

    pub fn get(&self) -> Packed<'_, R> {
        let values = self.tensor.as_ref().and_then(|(floats, count)| floats.slice(0, *count));
        Packed { values: values.unwrap_or(self.copy.values), ..self.copy }
    }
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
        let (padded_rows, axes) = (source.rows().next_multiple_of(panel), source.axes());
        values.fill(R::ZERO);
        let (reader, rows, mut index) = (Reader::new(source, pairs.metric), values.len() / width.max(1), 0);
        while index < rows {
            let (entry, top) = ((first + index) / padded_rows, (first + index) % padded_rows);
            let start = axes.offsets(entry)[0];
            for (index, row) in (index..rows).zip(top..source.count_of(entry)) {
                // Panels are a power of two.
                let target = &mut values[(index & !(panel - 1)) * width + (index & (panel - 1))..];
                reader.read(start + row as isize * source.strides()[0], &mut target[..(width - 1) * panel + 1], panel);
            }
            index += padded_rows - top;
        }
        // Counting, unlike searching, vectorises.
        let [tiny, huge] =
            if size_of::<R>() == 4 { [2f64.powi(-38), 2f64.powi(46)] } else { [1e-130, 1e140] }.map(R::from_f64);
        // The largest difference squares nothing.
        let [tiny, huge] =
            if pairs.metric == Metric::Chebyshev { [R::ZERO, R::from_f32(f32::INFINITY)] } else { [tiny, huge] };
        let is_usual = |value: &R| (*value == R::ZERO) | ((value.abs() >= tiny) & (value.abs() < huge));
        let extreme = pairs.metric != Metric::Hamming
            && values.chunks(1 << 16).any(|run| run.iter().map(|value| u32::from(!is_usual(value))).sum::<u32>() > 0);
        Self { values, panel, padded_rows, width, first, extreme }
    }

    pub fn width(&self) -> usize {
        self.width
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

    /// One row, in panels of one.
    #[inline(always)]
    pub fn plain_row(&self, entry: isize, row: usize) -> &'a [R] {
        self.rows(entry, &(row..row + 1))
    }

    pub fn row(&self, entry: isize, row: usize) -> impl Iterator<Item = f64> + Clone + use<'a, R> {
        self.panel(entry, row).iter().skip(row % self.panel).step_by(self.panel).map(|value| value.to_f64())
    }
}

enum Values {
    Bytes(Cells<u8>),
    Floats(Floats),
}

struct Reader {
    values: Values,
    metric: Metric,
    columns: usize,
    stride: isize,
}

impl Reader {
    fn new(source: &Rows, metric: Metric) -> Self {
        let tensor = &source.tensor;
        let values = if tensor.dtype == DType::U8 {
            Values::Bytes(Cells::new(tensor))
        } else {
            Values::Floats(Floats::new(tensor))
        };
        Self { values, metric, columns: source.columns(), stride: source.strides()[1] }
    }

    /// One row, into every `panel`-th place of `target`.
    #[inline(always)]
    fn read<R: Real>(&self, start: isize, target: &mut [R], panel: usize) {
        let Self { metric, columns, stride, .. } = *self;
        let places = 0..columns as isize;
        match &self.values {
            Values::Bytes(bytes) if metric == Metric::Hamming => {
                bytes.read(start, stride, &mut bytemuck::cast_slice_mut(target)[..columns], |byte| byte)
            }
            Values::Bytes(bytes) => convert(
                metric,
                places.map(|at| bytes.get(start + at * stride).into()),
                target.iter_mut().step_by(panel),
            ),
            Values::Floats(floats) => match (stride == 1 && metric != Metric::Cosine)
                .then(|| floats.slice(start, columns))
                .flatten()
            {
                Some(row) => target.iter_mut().step_by(panel).zip(row).for_each(|(target, value)| *target = *value),
                None => {
                    convert(metric, places.map(|at| floats.get(start + at * stride)), target.iter_mut().step_by(panel))
                }
            },
        }
    }
}

fn convert<'t, R: Real>(
    metric: Metric,
    row: impl Iterator<Item = f64> + Clone,
    target: impl Iterator<Item = &'t mut R>,
) {
    match (metric == Metric::Cosine).then(|| length(row.clone())).filter(|&length| length != 0.0) {
        Some(length) => target.zip(row).for_each(|(target, value)| *target = R::from_f64(value / length)),
        None => target.zip(row).for_each(|(target, value)| *target = R::from_f64(value)),
    }
}
