//! Output sites and kernel maps.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tenon_core::OnCpu;
use tenon_core::cpu::Cells;
use tenon_core::{Exec, Layout, Region, Result, Workspace};

use super::hash::Hash;
use super::index::{Index, IndexRegions};
use super::list::List;
use super::rows::{Table, ones};
use super::walk::{Joined, Walker};
use crate::check::{FindSites, Map, MapBuild, Neighbors};
use crate::params::{FAULT_RESULT_OUTSIDE, Fault};
use crate::report::Source;

const TASK_ROWS: usize = 512;

/// What a look-up costs, in multiply-adds.
const LOOKUP_COST: usize = 200;

impl OnCpu for FindSites {
    /// With the keys that each input row reaches.
    type Plan = (Region, Region);

    fn plan(&self, _: &Exec, layout: &mut Layout) -> Result<Self::Plan> {
        let most = self.most_sites();
        Ok((Hash::reserve(layout, 2 * most)?, layout.reserve(&[most, size_of::<u64>()])?))
    }

    fn run(&self, exec: &Exec, (hash, keys): &Self::Plan, workspace: &mut Workspace) -> Result<()> {
        let (input, output) = (List::new(&self.input, Source::FindInput), List::new(&self.output, Source::FindOutput));
        let (mut slices, window) = (workspace.slices(), &self.geometry.window);
        let (mut seen, each) = (Hash::new(&mut slices, *hash), window.candidates());
        let keys = &mut slices.take::<u64>(*keys)[..input.count() * each];

        // Threads find each task's keys and pack them at the front of its share. Only the numbering is serial.
        let (first_fault, reached) = (Mutex::new(None::<Fault>), AtomicUsize::new(0));
        exec.threads.for_work(keys.len() * LOOKUP_COST).for_each(
            keys.chunks_mut(TASK_ROWS * each).enumerate(),
            |(task, keys)| {
                let (mut walker, mut used) = (Walker::new(window, &output.grid, false, window.taps()), 0);
                let fault =
                    input.for_each_in(task * TASK_ROWS..task * TASK_ROWS + keys.len() / each, |row, site, _| {
                        let Joined { stencil, centre, outside } = walker.walk(site);
                        for &(_, step) in stencil {
                            (keys[used], used) = (centre.wrapping_add(step), used + 1);
                        }
                        outside
                            .filter(|_| !output.grid.is_bounded())
                            .map(|site| output.fault(FAULT_RESULT_OUTSIDE, [row, 0], &site))
                    });
                keys.iter_mut().skip(used).take(1).for_each(|end| *end = u64::MAX);
                reached.fetch_add(used, Relaxed);
                if let (Some(fault), Ok(mut first)) = (fault, first_fault.lock()) {
                    *first = Some(first.filter(|first| first.row < fault.row).unwrap_or(fault));
                }
            },
        )?;
        seen.clear(2 * reached.into_inner());
        let mut found = 0;
        for &key in keys.chunks(TASK_ROWS * each).flat_map(|keys| keys.iter().take_while(|&&key| key != u64::MAX)) {
            if seen.insert(key, 0).is_none() {
                output.put(found, &output.grid.site(key));
                found += 1;
            }
        }
        self.report.record(first_fault.into_inner().ok().flatten().or(output.close(found)))
    }
}

impl OnCpu for MapBuild {
    type Plan = IndexRegions;

    fn plan(&self, _: &Exec, layout: &mut Layout) -> Result<IndexRegions> {
        Index::reserve(layout, self.most_sites())
    }

    fn run(&self, exec: &Exec, regions: &IndexRegions, workspace: &mut Workspace) -> Result<()> {
        let (input, output) = (
            List::new(&self.input, Source::MapInput),
            self.output.as_ref().map(|sites| List::new(sites, Source::MapOutput)),
        );
        let (mut index, window) = (Index::new(&mut workspace.slices(), regions), &self.geometry.window);
        // The table is filled from the side that has fewer sites to look up: a strided layer's inputs each reach few outputs.
        let from_output = output.is_none() || window.transposed;
        let (walked, indexed) =
            if from_output { (output.unwrap_or(input), input) } else { (input, output.unwrap_or(input)) };
        let checks_walked = output.is_some() && !(from_output && self.trusts_output);
        let fault = checks_walked.then(|| index.fill(&walked)).flatten().or_else(|| index.fill(&indexed));
        self.report.record(fault)?;

        let (words, count, taps) =
            (Cells::<i32>::new(&self.map.memory), output.unwrap_or(input).count(), window.taps());
        let set = |row: usize, tap: usize, source: usize| {
            words.set((Map::TABLE_START + row * taps + tap) as isize, source as i32)
        };
        let tasks = |rows: usize| (0..rows).step_by(TASK_ROWS).map(move |first| first..rows.min(first + TASK_ROWS));
        let threads = exec.threads.for_work(count * taps * LOOKUP_COST);
        words.set(0, count as i32);
        threads.for_each(tasks(count), |rows| {
            words.fill((Map::TABLE_START + rows.start * taps) as isize, rows.len() * taps, -1)
        })?;
        // Without a fault every site is distinct, so no two tasks write one entry.
        threads.for_each(tasks(if fault.is_none() { walked.count() } else { 0 }), |rows| {
            // A submanifold map is symmetric, so the first half of the taps also gives the second.
            let mirrored = output.is_none();
            let mut walker =
                Walker::new(window, &indexed.grid, from_output, if mirrored { taps / 2 + 1 } else { taps });
            for row in rows {
                let Joined { stencil, centre, .. } = walker.walk(&walked.site(row));
                for part in stencil.chunks(32) {
                    let likely = part
                        .iter()
                        .rfold(0, |mask, &(_, step)| mask << 1 | u32::from(index.may_have(centre.wrapping_add(step))));
                    for (tap, step) in ones(likely).map(|at| part[at]) {
                        let Some(other) = index.get(centre.wrapping_add(step)) else { continue };
                        if from_output {
                            set(row, tap, other as usize);
                        }
                        if mirrored || !from_output {
                            set(other as usize, if mirrored { taps - 1 - tap } else { tap }, row);
                        }
                    }
                }
            }
        })
    }
}

impl OnCpu for Neighbors {
    type Plan = ();

    fn plan(&self, _: &Exec, _: &mut Layout) -> Result<()> {
        Ok(())
    }

    fn run(&self, _: &Exec, (): &(), _: &mut Workspace) -> Result<()> {
        let (table, cells) = (Table::new(&self.map), Cells::<i32>::new(&self.table));
        for row in 0..self.map.output_rows {
            (0..self.map.taps()).for_each(|tap| cells.set(self.table.offset([row, tap]), -1));
            if row < table.count {
                table.inputs(row).for_each(|(tap, input)| cells.set(self.table.offset([row, tap]), input as i32));
            }
        }
        Ok(())
    }
}
