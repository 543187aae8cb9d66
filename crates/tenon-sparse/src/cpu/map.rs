//! Output sites and kernel maps.

use tenon_core::cpu::Cells;
use tenon_core::{Exec, Layout, Result, Workspace};
use tenon_cuda::operation::OnCpu;

use super::hash::{Hash, HashRegions};
use super::list::List;
use crate::check::{FindSites, Map, MapBuild};
use crate::geometry::{AXES, Site};
use crate::params::{FAULT_RESULT_OUTSIDE, Grid, Window};
use crate::report::Source;

const TASK_ROWS: usize = 512;

/// What a look-up costs, in multiply-adds.
const LOOKUP_COST: usize = 200;

/// Calls `visit` with the tap and site of everything that `site` is joined to, in the order of the taps.
/// The site's key in `grid` is `None` if it is outside.
#[inline(always)]
fn for_each_joined(
    window: &Window,
    grid: &Grid,
    site: &Site,
    is_output: bool,
    mut visit: impl FnMut(usize, &Site, Option<u64>),
) {
    let ([_, size_1, size_2, size_3], mut joined) = (window.sizes(), *site);
    // Each step yields a tap along the axis, the coordinate there and the key so far.
    let along = |axis: usize, key: Option<u64>| {
        (0..window.sizes()[axis]).filter_map(move |k| {
            let at = window.across(axis, site.at[axis], k, is_output)?;
            Some((k, at, key.zip(grid.index(axis, at)).map(|(key, index)| key * grid.extent[axis] as u64 + index)))
        })
    };
    for (k0, at0, key) in along(0, Some(site.batch as u64)) {
        for (k1, at1, key) in along(1, key) {
            for (k2, at2, key) in along(2, key) {
                for (k3, at3, key) in along(AXES - 1, key) {
                    joined.at = [at0, at1, at2, at3];
                    visit(((k0 * size_1 + k1) * size_2 + k2) * size_3 + k3, &joined, key);
                }
            }
        }
    }
}

impl OnCpu for FindSites {
    type Plan = HashRegions;

    fn plan(&self, _: &Exec, layout: &mut Layout) -> Result<HashRegions> {
        HashRegions::reserve(layout, self.most_sites() + self.most_sites() / 4)
    }

    fn run(&self, _: &Exec, regions: &HashRegions, workspace: &mut Workspace) -> Result<()> {
        let (input, output) = (List::new(&self.input, Source::FindInput), List::new(&self.output, Source::FindOutput));
        let (mut seen, window, mut found) = (Hash::new(&mut workspace.slices(), regions), &self.geometry.window, 0);
        let most = input.count() * window.candidates();
        seen.clear(most + most / 4);
        let fault = input.for_each(|row, site, _| {
            let mut fault = None;
            for_each_joined(window, &output.grid, site, false, |_, reached, key| match key {
                Some(key) if seen.insert(key, 0).is_none() => {
                    output.put(found, reached);
                    found += 1;
                }
                None if !output.grid.is_bounded() => {
                    fault = Some(output.fault(FAULT_RESULT_OUTSIDE, [row, 0], reached))
                }
                _ => {}
            });
            fault
        });
        self.report.record(fault.or(output.close(found)))
    }
}

impl OnCpu for MapBuild {
    type Plan = HashRegions;

    fn plan(&self, _: &Exec, layout: &mut Layout) -> Result<HashRegions> {
        HashRegions::reserve(layout, Hash::INDEX_SLOTS * self.most_sites())
    }

    fn run(&self, exec: &Exec, regions: &HashRegions, workspace: &mut Workspace) -> Result<()> {
        let (input, output) = (
            List::new(&self.input, Source::MapInput),
            self.output.as_ref().map(|sites| List::new(sites, Source::MapOutput)),
        );
        let mut hash = Hash::new(&mut workspace.slices(), regions);
        let output_fault = output.and_then(|output| hash.index(&output));
        self.report.record(output_fault.or(hash.index(&input)))?;

        let (output, words, window) =
            (output.unwrap_or(input), Cells::<i32>::new(&self.map.memory), &self.geometry.window);
        let (count, taps) = (output.count(), window.taps());
        words.set(0, count as i32);
        exec.threads.for_work(count * taps * LOOKUP_COST).for_each((0..count).step_by(TASK_ROWS), |first| {
            for row in first..count.min(first + TASK_ROWS) {
                let (site, start) = (output.site(row), (Map::TABLE_START + row * taps) as isize);
                (0..taps).for_each(|tap| words.set(start + tap as isize, -1));
                if output.grid.key(&site).is_some() {
                    for_each_joined(window, &input.grid, &site, true, |tap, _, key| {
                        if let Some(source) = key.and_then(|key| hash.get(key)) {
                            words.set(start + tap as isize, source as i32);
                        }
                    });
                }
            }
        })
    }
}
