//! Features at points, and their gradient.

use tenon_core::OnCpu;
use tenon_core::cpu::Floats;
use tenon_core::{DType, Exec, Layout, Region, Result, Workspace};

use super::index::{Index, IndexRegions};
use super::list::{List, sample_of};
use crate::check::Interpolation;
use crate::geometry::Site;
use crate::report::Source;

impl<const BACKWARD: bool> Interpolation<BACKWARD> {
    /// The row and the weight of each site around a point.
    fn corners(&self, index: &Index, point: usize) -> impl Iterator<Item = (usize, f64)> + use<BACKWARD> {
        let (grid, mut corners) = (&self.sites.grid, [(0, 0.0); 16]);
        let position = |column: usize| {
            let value: f64 = Floats::new(&self.points).get(self.points.offset([point, column]));
            let in_cells = match self.points.dtype {
                DType::F64 => (value - self.origin) * self.scale,
                _ => f64::from((value as f32 - self.origin as f32) * self.scale as f32),
            };
            in_cells - if self.shift > 0 { 0.5 } else { 0.0 }
        };
        for (corner, found) in corners.iter_mut().enumerate().take(1 << self.shift) {
            let (mut site, mut weight) =
                (Site { batch: sample_of(&self.batch_indices, point), ..Site::default() }, 1.0);
            for column in 0..grid.dimensions as usize {
                let (position, far) = (position(column), corner >> column & 1);
                let fraction = if self.shift > 0 { position - position.floor() } else { 0.0 };
                site.at[grid.first_axis() + column] =
                    if position.abs() < 1e12 { position.floor() as i64 + far as i64 } else { i64::MAX };
                weight *= if far == 1 { fraction } else { 1.0 - fraction };
            }
            *found = grid
                .key(&site)
                .filter(|&key| index.may_have(key))
                .and_then(|key| index.get(key))
                .map_or((0, 0.0), |row| (row as usize, weight));
        }
        let total: f64 = corners.iter().map(|corner| corner.1).sum();
        corners.into_iter().filter(|corner| corner.1 > 0.0).map(move |(row, weight)| (row, weight / total))
    }
}

impl<const BACKWARD: bool> OnCpu for Interpolation<BACKWARD> {
    /// With one row of values, and then the sums of one point or of every site.
    type Plan = (IndexRegions, Region);

    fn plan(&self, _: &Exec, layout: &mut Layout) -> Result<Self::Plan> {
        let (index, rows) =
            (Index::reserve(layout, self.sites.capacity())?, if BACKWARD { self.sites.capacity() } else { 1 });
        Ok((index, layout.reserve(&[1 + rows, self.features.shape()[1], size_of::<f64>()])?))
    }

    fn run(&self, _: &Exec, (index, scratch): &Self::Plan, workspace: &mut Workspace) -> Result<()> {
        let (mut slices, channels) = (workspace.slices(), self.features.shape()[1]);
        let mut index = Index::new(&mut slices, index);
        self.report.record(index.fill(&List::new(&self.sites, Source::Interpolate)))?;
        let (values, sums) = slices.take::<f64>(*scratch).split_at_mut(channels);
        let (source, target) = if BACKWARD { (&self.output, &self.features) } else { (&self.features, &self.output) };
        let write =
            |row: usize, sums: &[f64]| Floats::new(target).write(target.offset([row]), target.strides()[1], sums);
        sums.fill(0.0);
        for point in 0..self.points.shape()[0] {
            for (row, weight) in self.corners(&index, point) {
                let (from, to) = if BACKWARD { (point, row) } else { (row, 0) };
                Floats::new(source).read(source.offset([from]), source.strides()[1], values);
                sums[to * channels..].iter_mut().zip(&*values).for_each(|(sum, value)| *sum += weight * value);
            }
            if !BACKWARD {
                write(point, sums);
                sums.fill(0.0);
            }
        }
        if BACKWARD {
            sums.chunks_exact(channels.max(1)).enumerate().for_each(|(row, sums)| write(row, sums));
        }
        Ok(())
    }
}
