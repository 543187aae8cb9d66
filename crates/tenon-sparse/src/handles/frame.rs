//! One pass through a sparse network: how its results are sized, and where its faults go.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tenon_core::{Result, require};
use tenon_runtime::{Array, Queue};

use super::tally::{Counted, Tally};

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
    tally: Tally,
    counts: Vec<usize>,
    margin: f64,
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
        let tally = Tally::cleared(queue, counts.len())?;
        Ok(Self { no_wait: Some(NoWait { tally, counts, margin }), ..Self::default() })
    }

    /// Only a frame that does not wait has one.
    pub fn report(&self) -> Option<&Array> {
        self.no_wait.as_ref().map(|no_wait| &no_wait.tally.report)
    }

    /// Waits for the queue, and returns the first fault in a frame that did not.
    pub fn check(&self, queue: &Queue) -> Result<Counted> {
        self.no_wait.as_ref().map_or(Ok(Counted::default()), |no_wait| no_wait.tally.fetch(queue))
    }

    /// Where a frame that does not wait keeps a list's count.
    pub(super) fn count_of(&self, room: &Room) -> Option<Array> {
        self.no_wait.as_ref().map(|no_wait| no_wait.tally.counts(room.list..room.list + 1))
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
