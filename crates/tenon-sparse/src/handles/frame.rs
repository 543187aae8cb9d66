//! One pass through a sparse network: how its results are sized, and where its faults go.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tenon_core::{DType, Result, require};
use tenon_runtime::{Array, Queue};

use crate::ffi::TENON_SPARSE_REPORT_SIZE;
use crate::report;

/// Is told the number of each list of sites, and its count.
pub type Observer = Box<dyn Fn(usize, usize) + Send + Sync>;

/// By default every result has exactly its own rows and every fault is returned at once, which takes waits.
#[derive(Default)]
pub struct Frame {
    no_wait: Option<NoWait>,
    observer: Option<Observer>,
    lists: AtomicUsize,
}

struct NoWait {
    /// The report, and then the count of each list, so that one copy fetches all.
    words: Array,
    report: Array,
    counts: Vec<usize>,
    margin: f64,
}

/// The counts of a frame's lists, on the host.
#[derive(Default)]
pub struct Counted {
    address: usize,
    words: Vec<i32>,
}

impl Counted {
    /// None for a count that is not the frame's.
    pub fn get(&self, count: &Array) -> Option<usize> {
        self.words.get(count.address().wrapping_sub(self.address) / size_of::<i32>()).map(|&count| count as usize)
    }
}

/// For one list of sites that a call will write.
pub struct Room {
    pub capacity: usize,
    /// 0 if it is not known.
    pub expected: usize,
    list: usize,
}

impl Frame {
    pub fn calibrating(observer: Observer) -> Self {
        Self { observer: Some(observer), ..Self::default() }
    }

    /// Its report is cleared in the queue's order, so a graph that captures this clears it on every replay.
    pub fn no_wait(queue: &Queue, counts: Vec<usize>, margin: f64) -> Result<Self> {
        let words = queue.empty(DType::I64, &[TENON_SPARSE_REPORT_SIZE + counts.len().div_ceil(2)])?;
        report::clear(&queue.exec, words.tensor())?;
        let report = words.rows(0..TENON_SPARSE_REPORT_SIZE);
        Ok(Self { no_wait: Some(NoWait { words, report, counts, margin }), ..Self::default() })
    }

    /// Only a frame that does not wait has one.
    pub fn report(&self) -> Option<&Array> {
        self.no_wait.as_ref().map(|no_wait| &no_wait.report)
    }

    /// Waits for the queue, and returns the first fault in a frame that did not.
    pub fn check(&self, queue: &Queue) -> Result<Counted> {
        let Some(NoWait { words, .. }) = &self.no_wait else { return Ok(Counted::default()) };
        let mut copy = super::zeroed_words(2 * words.tensor().count())?;
        queue.download(words.tensor(), &mut copy)?;
        let fault =
            report::fault_in(bytemuck::pod_read_unaligned(bytemuck::cast_slice(&copy[..2 * TENON_SPARSE_REPORT_SIZE])));
        fault.map_or(Ok(Counted { address: words.address(), words: copy }), |(_, fault)| Err(fault))
    }

    /// Where a frame that does not wait keeps a list's count.
    pub(super) fn count_of(&self, room: &Room) -> Option<Array> {
        let offset = size_of::<report::Words>() + size_of::<i32>() * room.list;
        self.no_wait.as_ref().map(|no_wait| no_wait.words.view(DType::I32, offset, &[1], &[1]))
    }

    /// For the next list, which cannot have more than `most` sites.
    pub(super) fn next_room(&self, most: usize) -> Result<Room> {
        let list = self.lists.fetch_add(1, Relaxed);
        let Some(NoWait { counts, margin, .. }) = &self.no_wait else {
            return Ok(Room { capacity: most, expected: 0, list });
        };
        require!(
            list < counts.len(),
            "the frame makes more lists of sites than its {} capacities; calibrate them on the same network",
            counts.len()
        );
        Ok(Room { capacity: most.min((counts[list] as f64 * margin).ceil() as usize), expected: counts[list], list })
    }

    pub(super) fn saw(&self, room: &Room, count: usize) {
        self.observer.iter().for_each(|observer| observer(room.list, count));
    }
}
