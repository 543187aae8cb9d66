//! A report with counts behind it, so that one copy fetches all.

use std::ops::Range;

use tenon_core::{DType, Result};
use tenon_runtime::{Array, Queue};

use crate::ffi::TENON_SPARSE_REPORT_SIZE as REPORT_WORDS;
use crate::report::{self, Words, fault_in};

pub(super) struct Tally {
    words: Array,
    pub report: Array,
}

/// A tally's counts, on the host.
#[derive(Default)]
pub struct Counted {
    address: usize,
    words: Vec<i32>,
}

impl Tally {
    /// Neither the report nor the counts are cleared.
    pub fn new(queue: &Queue, counts: usize) -> Result<Self> {
        let words = queue.empty(DType::I64, &[REPORT_WORDS + counts.div_ceil(2)])?;
        Ok(Self { report: words.rows(0..REPORT_WORDS), words })
    }

    pub fn cleared(queue: &Queue, counts: usize) -> Result<Self> {
        let tally = Self::new(queue, counts)?;
        report::clear(&queue.exec, tally.words.tensor()).map(|()| tally)
    }

    /// As int32, for a call to write.
    pub fn counts(&self, range: Range<usize>) -> Array {
        self.words.view(DType::I32, size_of::<Words>() + size_of::<i32>() * range.start, &[range.len()], &[1])
    }

    /// Waits for the queue, and returns the report's fault or else the counts.
    pub fn fetch(&self, queue: &Queue) -> Result<Counted> {
        let mut words = super::zeroed_words(2 * self.words.tensor().count())?;
        queue.download(self.words.tensor(), &mut words)?;
        let fault = fault_in(bytemuck::pod_read_unaligned(bytemuck::cast_slice(&words[..2 * REPORT_WORDS])));
        fault.map_or(Ok(Counted { address: self.words.address(), words }), |(_, fault)| Err(fault))
    }
}

impl Counted {
    /// The values of some of the tally's `counts`, and none for any other array.
    pub fn of(&self, counts: &Array) -> impl Iterator<Item = usize> {
        let first = counts.address().wrapping_sub(self.address) / size_of::<i32>();
        self.words.iter().skip(first).take(counts.tensor().count()).map(|&count| count as usize)
    }
}
