//! Points to voxels. Each point is given its voxel, and then the points are gathered in their own order.

use tenon_core::OnCpu;
use tenon_core::cpu::{Cells, Floats};
use tenon_core::{DType, Exec, Layout, Region, Result, Workspace};

use super::hash::Hash;
use super::list::{List, write_integers};
use super::totals::Totals;
use crate::check::Voxelize;
use crate::geometry::{AXES, Site};
use crate::params::{FARTHEST_CELL, FAULT_FAR_POINT, FAULT_OFFSETS, FAULT_WIDE_CLOUD, Fault, Grid};
use crate::report::Source;

const DROPPED: u64 = u64::MAX;

type Found<T> = std::result::Result<T, Box<Fault>>;

#[derive(Debug)]
pub struct Plan {
    hash: Region,
    /// For each point: first its key, then its voxel.
    of_point: Region,
    /// The distinct keys, for dynamic voxelisation to sort.
    distinct: Region,
    kept: Region,
    totals: Region,
}

impl OnCpu for Voxelize {
    type Plan = Plan;

    fn plan(&self, _: &Exec, layout: &mut Layout) -> Result<Plan> {
        let (points, voxels) = (self.point_rows(), self.point_rows().min(self.output.capacity()));
        Ok(Plan {
            hash: Hash::reserve(layout, 2 * points)?,
            of_point: layout.reserve(&[points, size_of::<u64>()])?,
            distinct: layout.reserve(&[(!self.hard).into(), points, size_of::<u64>()])?,
            kept: layout.reserve(&[voxels, size_of::<u32>()])?,
            totals: Totals::reserve(layout, self.features.map_or(0, |_| voxels), self.columns())?,
        })
    }

    fn run(&self, exec: &Exec, plan: &Plan, workspace: &mut Workspace) -> Result<()> {
        let (mut slices, list) = (workspace.slices(), List::new(&self.output, Source::Voxels));
        let mut hash = Hash::new(&mut slices, plan.hash);
        let (of_point, distinct) = (slices.take::<u64>(plan.of_point), slices.take::<u64>(plan.distinct));
        let grid = self.find_keys(&list, of_point).or_else(|fault| {
            of_point.fill(DROPPED);
            self.report.record(Some(*fault)).map(|()| self.output.grid)
        })?;

        hash.clear(2 * of_point.len());
        let found = if self.hard {
            self.number_as_met(&list, &grid, of_point, &mut hash)
        } else {
            number_sorted(&list, &grid, of_point, distinct, &mut hash)
        };
        for entry in of_point.iter_mut().filter(|key| **key != DROPPED) {
            *entry = hash.get(*entry).map(u64::from).filter(|&voxel| voxel < list.capacity as u64).unwrap_or(DROPPED);
        }
        let (kept, totals) = (slices.take(plan.kept), Totals::new(self.reduction, slices.take(plan.totals)));
        self.gather(exec, of_point, kept, totals)?;
        self.report.record(list.close(found))
    }
}

fn number_sorted(list: &List, grid: &Grid, keys: &[u64], distinct: &mut [u64], hash: &mut Hash) -> usize {
    let mut found = 0;
    for &key in keys.iter().filter(|&&key| key != DROPPED && hash.insert(key, 0).is_none()) {
        distinct[found] = key;
        found += 1;
    }
    distinct[..found].sort_unstable();
    hash.clear(2 * found);
    for (voxel, &key) in distinct[..found].iter().enumerate() {
        hash.insert(key, voxel);
        list.put(voxel, &grid.site(key));
    }
    found
}

impl Voxelize {
    /// Returns the grid that the keys count in: without bounds, the one just around the points.
    fn find_keys(&self, list: &List, keys: &mut [u64]) -> Found<Grid> {
        let mut grid = self.output.grid;
        if !grid.is_bounded() {
            let (mut least, mut greatest) = ([i64::MAX; AXES], [i64::MIN; AXES]);
            self.for_each_site(list, |_, site| {
                for axis in 0..AXES {
                    (least[axis], greatest[axis]) = (least[axis].min(site.at[axis]), greatest[axis].max(site.at[axis]));
                }
            })?;
            if least[0] <= greatest[0] {
                (grid.lower, grid.extent) = (least, std::array::from_fn(|axis| greatest[axis] - least[axis] + 1));
            }
            if grid.volume() >= u128::from(DROPPED) {
                return Err(list.fault(FAULT_WIDE_CLOUD, [0; 2], &Site { batch: 0, at: grid.extent }).into());
            }
        }
        keys.fill(DROPPED);
        self.for_each_site(list, |row, site| keys[row] = grid.key(site).unwrap_or(DROPPED)).map(|()| grid)
    }

    /// Of the points that are finite and before the range's end.
    fn for_each_site(&self, list: &List, mut visit: impl FnMut(usize, &Site)) -> Found<()> {
        let (points, grid) = (Floats::new(&self.points), &self.output.grid);
        let offset = |sample: i64| match &self.offsets {
            Some(offsets) => i64::from(Cells::<i32>::new(offsets).get(sample as isize * offsets.strides()[0])),
            None => sample * self.point_rows() as i64,
        };
        for entry in 0..=grid.batch_size {
            let (start, end) = (if entry == 0 { 0 } else { offset(entry - 1) }, offset(entry));
            if end < start || end > if entry == 0 { 0 } else { self.point_rows() as i64 } {
                return Err(list.fault(FAULT_OFFSETS, [entry as usize, end as usize], &Site::default()).into());
            }
            'points: for row in start as usize..end as usize {
                let (mut site, mut far) = (Site { batch: entry - 1, ..Site::default() }, None);
                for column in 0..grid.dimensions as usize {
                    let position: f64 = points.get(self.points.offset([row, column]));
                    let Some(cell) = self.cell(column, position) else { continue 'points };
                    if cell.unsigned_abs() > FARTHEST_CELL as u64 && !grid.is_bounded() {
                        far = far.or(Some((column, position.to_bits() as i64)));
                    }
                    site.at[AXES - 1 - column] = cell;
                }
                if let Some((column, bits)) = far {
                    let position = Site { batch: 0, at: [bits, 0, 0, 0] };
                    return Err(list.fault(FAULT_FAR_POINT, [row, column], &position).into());
                }
                visit(row, &site);
            }
        }
        Ok(())
    }

    fn cell(&self, column: usize, position: f64) -> Option<i64> {
        let (origin, size, end) = (self.origin[column], self.size[column], self.end.map(|end| end[column]));
        let (cell, end) = match self.points.dtype {
            DType::F64 => ((position - origin) / size, end),
            _ => (f64::from((position as f32 - origin as f32) / size as f32), end.map(|end| f64::from(end as f32))),
        };
        // Rounding can take a point just before the end past the last cell.
        let last = if end.is_some() { self.output.grid.extent[AXES - 1 - column] - 1 } else { i64::MAX };
        (position.is_finite() && !cell.is_nan() && end.is_none_or(|end| position < end))
            .then_some((cell.floor() as i64).min(last))
    }

    fn number_as_met(&self, list: &List, grid: &Grid, keys: &[u64], hash: &mut Hash) -> usize {
        let sample_keys = (grid.volume() / grid.batch_size as u128) as u64;
        let (mut found, mut sample, mut sample_start) = (0, 0, 0);
        for &key in keys.iter().filter(|&&key| key != DROPPED) {
            if key / sample_keys != sample {
                (sample, sample_start) = (key / sample_keys, found);
            }
            if found - sample_start < self.max_voxels && hash.insert(key, found).is_none() {
                list.put(found, &grid.site(key));
                found += 1;
            }
        }
        found
    }

    fn gather(&self, exec: &Exec, voxel_of_point: &[u64], kept: &mut [u32], mut totals: Totals) -> Result<()> {
        let (points, [row_stride, stride], columns) =
            (Floats::new(&self.points), self.points.stride_array(), self.columns());
        let [features, voxels] =
            [&self.features, &self.voxels].map(|tensor| tensor.map(|tensor| (Floats::new(&tensor), tensor)));
        for (values, tensor) in features.iter().chain(&voxels) {
            values.clear(tensor, &exec.threads)?;
        }
        kept.fill(0);
        for (row, &voxel) in voxel_of_point.iter().enumerate().filter(|(_, voxel)| **voxel != DROPPED) {
            let (voxel, seen) = (voxel as usize, kept[voxel as usize] as usize);
            if seen == self.max_points {
                continue;
            }
            for column in 0..columns {
                let value: f64 = points.get(row as isize * row_stride + column as isize * stride);
                if features.is_some() {
                    totals.add(voxel * columns + column, value, seen);
                }
                if let Some((values, tensor)) = &voxels {
                    values.set(tensor.offset([voxel, seen, column]), value);
                }
            }
            kept[voxel] += 1;
        }
        if let Some((values, tensor)) = &features {
            for index in 0..totals.count() {
                values.set(
                    tensor.offset([index / columns, index % columns]),
                    totals.result(index, kept[index / columns] as usize),
                );
            }
        }
        write_integers(&self.point_counts, kept.iter().map(|&count| count as i32).chain(std::iter::repeat(0)));
        write_integers(&self.point_voxels, voxel_of_point.iter().map(|&voxel| voxel as i32));
        Ok(())
    }
}
