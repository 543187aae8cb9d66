//! The sums of rows that share sites.

use tenon_core::cpu::{Cells, Floats};
use tenon_core::{Exec, Layout, OnCpu, Result, Workspace};

use crate::check::{Groups, Merge};

const TASK_SITES: usize = 256;
const PIECE: usize = 128;

impl Merge {
    fn site(&self, site: usize) {
        let (words, [order, ends]) = (Cells::<i32>::new(&self.groups.words), Groups::starts(self.groups.rows));
        // The words are in the caller's memory, and may be damaged.
        let word = |at: usize, most: usize| (words.get(at as isize) as usize).min(most);
        let end_of = |site: usize| word(ends + site, self.groups.rows);
        let members = (site.checked_sub(1).map_or(0, end_of)..end_of(site)).take(self.most_rows);
        let (channels, stride) = (self.sums.shape()[1], self.rows.strides()[1]);
        for first in (0..channels).step_by(PIECE) {
            let (mut sums, mut values, length) = ([0f64; PIECE], [0f64; PIECE], PIECE.min(channels - first));
            for row in members.clone().map(|at| word(order + at, self.groups.rows - 1)) {
                Floats::new(&self.rows).read(self.rows.offset([row, first]), stride, &mut values[..length]);
                sums.iter_mut().zip(&values[..length]).for_each(|(sum, value)| *sum += value);
            }
            Floats::new(&self.sums).write(self.sums.offset([site, first]), 1, &sums[..length]);
        }
    }
}

impl OnCpu for Merge {
    type Plan = ();

    fn plan(&self, _: &Exec, _: &mut Layout) -> Result<()> {
        Ok(())
    }

    fn run(&self, exec: &Exec, (): &(), _: &mut Workspace) -> Result<()> {
        let sites = self.groups.sites;
        exec.threads.for_work(16 * self.rows.count()).for_each((0..sites).step_by(TASK_SITES), |first| {
            (first..sites.min(first + TASK_SITES)).for_each(|site| self.site(site))
        })
    }
}
