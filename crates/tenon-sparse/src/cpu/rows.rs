//! What convolution and pooling share: input rows as slices, and output rows cut into tasks.

use std::ops::Range;

use tenon_core::cpu::{Cells, Finisher, Floats, Real, Threads, clamped_count};
use tenon_core::{Exec, Layout, Region, Result};

use crate::check::{Gather, Map};

/// Enough rows that a tap's weights are used many times, and few enough that their sums stay in L2.
pub const TASK_ROWS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct RowPlan {
    pub threads: Threads,
    /// A copy of the features, unless they are adjacent values of the type of the sums.
    pub copy: Region,
    /// For each thread, the sums of [`TASK_ROWS`] rows and of a spare one.
    pub sums: Region,
    pub sum_pitch: usize,
}

impl RowPlan {
    /// `row_cost` is the multiply-adds of one tap of one row.
    pub fn new(gather: &Gather, exec: &Exec, row_cost: usize, sum_pitch: usize, layout: &mut Layout) -> Result<Self> {
        let (features, map) = (&gather.features, &gather.map);
        let size = features.dtype.sum_type().size();
        let copied = features.dtype.is_half() || (gather.channels() > 1 && features.strides()[1] != 1);
        let threads = exec.threads.for_work((map.output_rows * map.taps()).saturating_mul(row_cost + 16));
        Ok(Self {
            threads,
            copy: layout.reserve(&[copied.into(), features.count(), size])?,
            sums: layout.reserve(&[threads.count(), TASK_ROWS + 1, sum_pitch, size])?,
            sum_pitch,
        })
    }
}

/// The positions of the bits that are set. Tests that no branch predictor could foresee gather in such a mask.
#[inline(always)]
pub fn ones(mask: u32) -> impl Iterator<Item = usize> {
    let non_zero = |mask: u32| Some(mask).filter(|&mask| mask != 0);
    std::iter::successors(non_zero(mask), move |mask| non_zero(mask & (mask - 1)))
        .map(|mask| mask.trailing_zeros() as usize)
}

/// A map's entries.
pub struct Table<'a> {
    map: &'a Map,
    words: Cells<i32>,
    pub count: usize,
}

impl<'a> Table<'a> {
    pub fn new(map: &'a Map) -> Self {
        Self { map, words: Cells::new(&map.memory), count: clamped_count(&Some(map.memory), map.output_rows) }
    }

    /// [row][tap] for these output rows.
    #[inline(always)]
    pub fn entries(&self, rows: &Range<usize>) -> &[i32] {
        let taps = self.map.taps();
        self.words.slice((Map::TABLE_START + rows.start * taps) as isize, rows.len() * taps)
    }

    /// The map's bytes are the caller's, so an entry counts only if it is in range.
    #[inline(always)]
    pub fn is_input(&self, entry: i32) -> bool {
        (entry as u32) < self.map.input_rows as u32
    }

    /// Which of a task's rows have an input at each of 32 taps from `first` on, as [row / 32][tap].
    #[inline(always)]
    pub fn masks(&self, rows: &Range<usize>, first: usize) -> [[u32; 32]; TASK_ROWS / 32] {
        let mut all = [[0; 32]; _];
        for (row, entries) in self.entries(rows).chunks_exact(self.map.taps()).enumerate() {
            for (mask, &entry) in all[row / 32].iter_mut().zip(&entries[first..]) {
                *mask |= u32::from(self.is_input(entry)) << (row % 32);
            }
        }
        all
    }

    /// The tap and the row of each of an output's inputs.
    #[inline(always)]
    pub fn inputs(&self, row: usize) -> impl Iterator<Item = (usize, usize)> {
        let entries = self.entries(&(row..row + 1)).iter().enumerate();
        entries.filter(|&(_, &entry)| self.is_input(entry)).map(|(tap, &entry)| (tap, entry as usize))
    }
}

pub struct Rows<'a, R> {
    gather: &'a Gather,
    pub table: Table<'a>,
    features: Floats,
    copy: &'a [R],
    pub finisher: Finisher,
}

impl<'a, R: Real> Rows<'a, R> {
    pub fn new(gather: &'a Gather, threads: &Threads, copy: &'a mut [R]) -> Result<Self> {
        let (features, [row_stride, stride], channels) =
            (Floats::new(&gather.features), gather.features.stride_array(), gather.channels());
        threads.for_each(copy.chunks_mut(TASK_ROWS * channels).enumerate(), |(task, rows)| {
            for (row, values) in (task * TASK_ROWS..).zip(rows.chunks_exact_mut(channels)) {
                features.read(row as isize * row_stride, stride, values);
            }
        })?;
        Ok(Self {
            gather,
            table: Table::new(&gather.map),
            features,
            copy,
            finisher: Finisher::new(&gather.epilogue, &gather.output),
        })
    }

    #[inline(always)]
    pub fn input(&self, row: i32) -> &[R] {
        let channels = self.gather.channels();
        if self.copy.is_empty() {
            self.features
                .slice(row as isize * self.gather.features.strides()[0], channels)
                .expect("features of the sums' type")
        } else {
            &self.copy[row as usize * channels..][..channels]
        }
    }

    /// Calls `task` with a thread's sums and some output rows, and zeroes the rows past the count.
    pub fn for_each_task(
        &self,
        plan: &RowPlan,
        sums: &mut [R],
        task: impl Fn(&mut [R], Range<usize>) + Sync,
    ) -> Result<()> {
        let (capacity, count) = (self.gather.map.output_rows, self.table.count);
        let per_thread = sums.chunks_exact_mut((TASK_ROWS + 1) * plan.sum_pitch);
        plan.threads.for_each_with(per_thread, (0..capacity).step_by(TASK_ROWS), |sums, first| {
            let end = capacity.min(first + TASK_ROWS);
            if first < count {
                task(sums, first..end.min(count));
            }
            (first.max(count)..end).for_each(|row| self.finisher.clear([row, 0, 0], self.gather.output_channels()));
        })
    }
}
