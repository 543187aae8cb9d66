//! The distinct sites of a list in which some repeat.

use tenon_core::ffi::Growable;
use tenon_core::{DType, Result, require};
use tenon_runtime::{Array, Queue};

use super::watch::Watch;
use super::{Frame, List, kernel_map, zeroed_words};
use crate::check::{Groups, Map};
use crate::ffi::*;

#[derive(Clone)]
pub(super) struct Distinct {
    /// In the order of their first rows.
    pub list: List,
    /// Those of its [`Groups`].
    pub words: Array,
    /// The other list's rows, and how many of them count.
    pub rows: usize,
    pub count: usize,
}

impl Distinct {
    /// None if no site repeats. It waits, and names a row that is outside the grid.
    pub fn of(all: &List, queue: &Queue) -> Result<Option<Self>> {
        let (frame, rows, ones) = (Frame::default(), all.rows(), [1; 4]);
        let one_tap =
            |kind| tenon_sparse_window { kernel: ones, stride: ones, dilation: ones, kind, ..Growable::new() };
        let list = all.reached(&frame, queue, &one_tap(TENON_SPARSE_REGULAR))?;
        let watch = Watch::unless(true, &frame, queue, 0)?;
        let (to_rows, _) = kernel_map::build([&list, all], &one_tap(TENON_SPARSE_INVERSE), queue, &watch, |build| {
            build.trusts_output = true;
        })?;
        let (mut words, [order, _]) = (zeroed_words(Groups::words(rows, list.rows()))?, Groups::starts(rows));
        queue.download(to_rows.tensor(), &mut words[..order])?;
        let count = words[0] as usize;
        if count == list.rows() {
            return Ok(None);
        }
        let (owners, rest) = words[Map::TABLE_START..].split_at_mut(rows);
        let (order, ends) = rest.split_at_mut(rows);
        group(&owners[..count], order, ends)?;
        let words = queue.upload(DType::I32, &[words.len()], bytemuck::cast_slice(&words))?;
        Ok(Some(Self { list, words, rows, count }))
    }

    pub fn groups(&self) -> Groups {
        Groups { words: *self.words.tensor(), rows: self.rows, sites: self.list.rows() }
    }
}

/// A counting sort of the rows by their owners. `ends` starts as zeros.
fn group(owners: &[i32], order: &mut [i32], ends: &mut [i32]) -> Result<()> {
    require!(owners.iter().all(|&owner| (owner as usize) < ends.len()), "the coordinates changed during the call");
    owners.iter().for_each(|&owner| ends[owner as usize] += 1);
    ends.iter_mut().fold(0, |start, end| start + std::mem::replace(end, start));
    for (row, &owner) in owners.iter().enumerate() {
        order[ends[owner as usize] as usize] = row as i32;
        ends[owner as usize] += 1;
    }
    Ok(())
}
