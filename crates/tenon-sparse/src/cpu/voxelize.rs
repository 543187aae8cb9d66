//! Points to voxels. Each point is given its voxel, and then the points are gathered in their own order.

use tenon_core::cpu::{Cells, Floats};
use tenon_core::{DType, Exec, Layout, Region, Result, Workspace};
use tenon_cuda::operation::OnCpu;

use super::hash::Hash;
use super::list::{List, write_integers};
use crate::check::Voxelize;
use crate::geometry::{AXES, Site};
use crate::params::{FAULT_OFFSETS, Fault};
use crate::report::Source;

const DROPPED: u64 = u64::MAX;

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
            totals: layout.reserve(&[self.features.is_some().into(), voxels, self.columns(), size_of::<f64>()])?,
        })
    }

    fn run(&self, exec: &Exec, plan: &Plan, workspace: &mut Workspace) -> Result<()> {
        let (mut slices, list) = (workspace.slices(), List::new(&self.output, Source::Voxels));
        let mut hash = Hash::new(&mut slices, plan.hash);
        let (of_point, distinct) = (slices.take::<u64>(plan.of_point), slices.take::<u64>(plan.distinct));
        self.report.record(self.find_keys(&list, of_point))?;

        hash.clear(2 * of_point.len());
        let found = if self.hard {
            self.number_as_met(&list, of_point, &mut hash)
        } else {
            number_sorted(&list, of_point, distinct, &mut hash)
        };
        for entry in of_point.iter_mut().filter(|key| **key != DROPPED) {
            *entry = hash.get(*entry).map(u64::from).filter(|&voxel| voxel < list.capacity as u64).unwrap_or(DROPPED);
        }
        let (kept, totals) = (slices.take(plan.kept), slices.take(plan.totals));
        self.gather(exec, of_point, kept, totals)?;
        self.report.record(list.close(found))
    }
}

fn number_sorted(list: &List, keys: &[u64], distinct: &mut [u64], hash: &mut Hash) -> usize {
    let mut found = 0;
    for &key in keys.iter().filter(|&&key| key != DROPPED && hash.insert(key, 0).is_none()) {
        distinct[found] = key;
        found += 1;
    }
    distinct[..found].sort_unstable();
    hash.clear(2 * found);
    for (voxel, &key) in distinct[..found].iter().enumerate() {
        hash.insert(key, voxel);
        list.put(voxel, &list.grid.site(key));
    }
    found
}

impl Voxelize {
    fn find_keys(&self, list: &List, keys: &mut [u64]) -> Option<Fault> {
        let (points, [row_stride, stride]) = (Floats::new(&self.points), self.points.stride_array());
        let offset = |sample: i64| match &self.offsets {
            Some(offsets) => i64::from(Cells::<i32>::new(offsets).get(sample as isize * offsets.strides()[0])),
            None => sample * self.point_rows() as i64,
        };
        keys.fill(DROPPED);
        for entry in 0..=list.grid.batch_size {
            let (start, end) = (if entry == 0 { 0 } else { offset(entry - 1) }, offset(entry));
            if end < start || end > keys.len() as i64 {
                return Some(list.fault(FAULT_OFFSETS, [entry as usize, end as usize], &Site::default()));
            }
            for row in (start as usize..end as usize).filter(|_| entry > 0) {
                let mut site = Site { batch: entry - 1, ..Site::default() };
                for column in 0..list.grid.dimensions as usize {
                    site.at[AXES - 1 - column] =
                        self.cell(column, points.get(row as isize * row_stride + column as isize * stride));
                }
                keys[row] = list.grid.key(&site).unwrap_or(DROPPED);
            }
        }
        None
    }

    fn cell(&self, column: usize, position: f64) -> i64 {
        let (origin, size) = (self.origin[column], self.size[column]);
        let cell = match self.points.dtype {
            DType::F64 => (position - origin) / size,
            _ => f64::from((position as f32 - origin as f32) / size as f32),
        };
        if cell.is_nan() { i64::MAX } else { cell.floor() as i64 }
    }

    fn number_as_met(&self, list: &List, keys: &[u64], hash: &mut Hash) -> usize {
        let sample_keys = (list.grid.volume() / list.grid.batch_size as u128) as u64;
        let (mut found, mut sample, mut sample_start) = (0, 0, 0);
        for &key in keys.iter().filter(|&&key| key != DROPPED) {
            if key / sample_keys != sample {
                (sample, sample_start) = (key / sample_keys, found);
            }
            if found - sample_start < self.max_voxels && hash.insert(key, found).is_none() {
                list.put(found, &list.grid.site(key));
                found += 1;
            }
        }
        found
    }

    fn gather(&self, exec: &Exec, voxel_of_point: &[u64], kept: &mut [u32], totals: &mut [f64]) -> Result<()> {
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
                if let Some(total) = totals.get_mut(voxel * columns + column) {
                    *total = self.reduction.step(*total, value, seen);
                }
                if let Some((values, tensor)) = &voxels {
                    values.set(tensor.offset([voxel, seen, column]), value);
                }
            }
            kept[voxel] += 1;
        }
        if let Some((values, tensor)) = &features {
            for (index, &total) in totals.iter().enumerate() {
                values.set(
                    tensor.offset([index / columns, index % columns]),
                    self.reduction.result(total, kept[index / columns] as usize),
                );
            }
        }
        write_integers(&self.point_counts, kept.iter().map(|&count| count as i32).chain(std::iter::repeat(0)));
        write_integers(&self.point_voxels, voxel_of_point.iter().map(|&voxel| voxel as i32));
        Ok(())
    }
}
