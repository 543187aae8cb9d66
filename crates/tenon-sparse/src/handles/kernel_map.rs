//! Kernel maps in memory of Tenon's own.

use std::ptr::{null, null_mut};

use tenon_core::ffi::Growable;
use tenon_core::{DType, Problem, Result};
use tenon_runtime::{Array, Queue};

use super::distinct::Distinct;
use super::watch::Watch;
use super::{Frame, List};
use crate::check::{Map, MapBuild};
use crate::ffi::*;

#[derive(Clone)]
pub struct KernelMap {
    pub memory: Array,
    pub state: [u64; 30],
    /// Of the input and of the output.
    pub rows: [usize; 2],
}

impl KernelMap {
    fn of(memory: Array, map: &Map) -> Self {
        Self { memory, state: map.state(), rows: map.rows() }
    }

    pub(super) fn between(
        lists: [&List; 2],
        window: &tenon_sparse_window,
        queue: &Queue,
        watch: &Watch,
        trusts_output: bool,
    ) -> Result<Self> {
        build(lists, window, queue, watch, |build| build.trusts_output = trusts_output)
            .map(|(memory, map)| Self::of(memory, &map))
    }

    /// For lists in which some rows share a site; None if none do. It waits.
    pub(super) fn among_repeats(
        lists: [&List; 2],
        window: &tenon_sparse_window,
        queue: &Queue,
    ) -> Result<Option<Self>> {
        let (keeps_sites, dimensions) = (window.kind == TENON_SPARSE_SUBMANIFOLD, lists[0].dimensions());
        let input = Distinct::of(lists[0], queue)?;
        let sides = [input.clone(), if keeps_sites { input } else { Distinct::of(lists[1], queue)? }];
        let Some(repeating) = sides.iter().flatten().next() else { return Ok(None) };
        if keeps_sites && window.kernel[..dimensions].iter().all(|&size| size == 1) {
            return Self::identity(queue, repeating.count, lists[0]).map(Some);
        }
        let distinct = [0, 1].map(|side| sides[side].as_ref().map_or(lists[side], |side| &side.list));
        let watch = Watch::new(&Frame::default(), queue, 0)?;
        let (memory, map) = build(distinct, window, queue, &watch, |build| {
            build.map.repeating = sides.each_ref().map(|side| side.as_ref().map(|side| side.rows));
        })?;
        for (side, start) in sides.iter().zip(map.group_starts()) {
            let Some(Distinct { words, .. }) = side else { continue };
            let target = memory.view(DType::I32, 4 * start, words.tensor().shape(), &[1]);
            // SAFETY: the words live until the wait below.
            unsafe { queue.overwrite(&target, words.tensor()) }?;
        }
        watch.finish(queue).map(|_| Some(Self::of(memory, &map)))
    }

    /// A one-tap submanifold layer is a `Linear`, and takes each row for itself.
    fn identity(queue: &Queue, count: usize, list: &List) -> Result<Self> {
        let mut words = super::zeroed_words(Map::TABLE_START + list.rows())?;
        words[0] = count as i32;
        words[Map::TABLE_START..].iter_mut().zip(0..i32::MAX).for_each(|(word, row)| *word = row);
        let memory = queue.upload(DType::U8, &[4 * words.len()], bytemuck::cast_slice(&words))?;
        let map = Map { symmetric: true, ..Map::of_one_tap(*memory.tensor(), [list.rows(); 2], list.dimensions()) };
        Ok(Self::of(memory, &map))
    }
}

/// A map's bytes, and its description.
pub(super) fn build(
    lists: [&List; 2],
    window: &tenon_sparse_window,
    queue: &Queue,
    watch: &Watch,
    adjust: impl FnOnce(&mut MapBuild),
) -> Result<(Array, Map)> {
    let keeps_sites = window.kind == TENON_SPARSE_SUBMANIFOLD;
    let (lists, mut map) = (lists.map(List::raw), tenon_sparse_map { data: null_mut(), bytes: 0, state: [0; _] });
    let descriptor = &raw mut map;
    let args = tenon_sparse_map_args {
        input: &lists[0],
        window,
        output: if keeps_sites { null() } else { &lists[1] },
        map: descriptor,
        report: watch.report.raw(),
        // Networks stack several layers on one set, but go to another with one layer.
        flags: if keeps_sites { 0 } else { TENON_SPARSE_MAP_SINGLE_USE },
        ..Growable::new()
    };
    // SAFETY: every pointer is to a local or to a live array.
    unsafe {
        let mut build = MapBuild::check(&args)?;
        adjust(&mut build);
        let (memory, map) = (queue.empty(DType::U8, &[build.map.bytes()])?, build.map);
        ((*descriptor).data, (*descriptor).bytes) = (memory.address() as _, map.bytes());
        build.build(&queue.exec).map(|()| (memory, map))
    }
}
