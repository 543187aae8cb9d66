//! Conversions between sparse and dense tensors.

use tenon_core::OnCpu;
use tenon_core::cpu::Floats;
use tenon_core::{Exec, Layout, Result, Workspace};

use super::index::{Index, IndexRegions};
use super::list::List;
use crate::check::{Dense, DenseSites, FromDense, ToDense};
use crate::geometry::Site;
use crate::report::Source;

impl Dense {
    /// The offsets of a site's channels.
    fn cells(&self, site: &Site) -> impl Iterator<Item = isize> + use<> {
        let [batch, channel, axes @ ..] = self.strides();
        let first = site.batch as isize * batch
            + site.at.iter().zip(axes).map(|(&at, stride)| at as isize * stride).sum::<isize>();
        (0..self.channels() as isize).map(move |index| first + index * channel)
    }
}

impl OnCpu for ToDense {
    type Plan = IndexRegions;

    fn plan(&self, _: &Exec, layout: &mut Layout) -> Result<IndexRegions> {
        Index::reserve(layout, self.0.sites.capacity())
    }

    fn run(&self, exec: &Exec, regions: &IndexRegions, workspace: &mut Workspace) -> Result<()> {
        let (Self(problem, features), list) = (self, List::new(&self.0.sites, Source::ToDense));
        problem.report.record(Index::new(&mut workspace.slices(), regions).fill(&list))?;
        let (dense, values, [row_stride, stride]) =
            (Floats::new(&problem.dense), Floats::new(features), features.stride_array());
        dense.clear(&problem.dense, &exec.threads)?;
        list.for_each(|row, site, _| {
            for (channel, cell) in problem.cells(site).enumerate() {
                dense.set::<f64>(cell, values.get(row as isize * row_stride + channel as isize * stride));
            }
            None
        });
        Ok(())
    }
}

impl OnCpu for FromDense {
    type Plan = ();

    fn plan(&self, _: &Exec, _: &mut Layout) -> Result<()> {
        Ok(())
    }

    fn run(&self, exec: &Exec, (): &(), _: &mut Workspace) -> Result<()> {
        let (Self(problem, features), list) = (self, List::new(&self.0.sites, Source::FromDense));
        problem.report.record(list.for_each(|_, _, _| None))?;
        let (dense, values, [row_stride, stride]) =
            (Floats::new(&problem.dense), Floats::new(features), features.stride_array());
        values.clear(features, &exec.threads)?;
        list.for_each(|row, site, _| {
            for (channel, cell) in problem.cells(site).enumerate() {
                values.set::<f64>(row as isize * row_stride + channel as isize * stride, dense.get(cell));
            }
            None
        });
        Ok(())
    }
}

impl OnCpu for DenseSites {
    type Plan = ();

    fn plan(&self, _: &Exec, _: &mut Layout) -> Result<()> {
        Ok(())
    }

    fn run(&self, _: &Exec, (): &(), _: &mut Workspace) -> Result<()> {
        let (list, dense, mut found) = (List::new(&self.0.sites, Source::DenseSites), Floats::new(&self.0.dense), 0);
        let cells = if self.0.dense.is_empty() { 0 } else { list.grid.volume() as u64 };
        for site in (0..cells).map(|key| list.grid.site(key)) {
            if self.0.cells(&site).any(|cell| dense.get::<f64>(cell) != 0.0) {
                list.put(found, &site);
                found += 1;
            }
        }
        self.0.report.record(list.close(found))
    }
}
