//! Reading and writing a list of sites.

use std::ops::Range;

use tenon_core::Tensor;
use tenon_core::cpu::{Cells, clamped_count};

use crate::check::Sites;
use crate::geometry::{AXES, Site};
use crate::params::{FAULT_CAPACITY, FAULT_OUTSIDE, Fault, Grid};
use crate::report::Source;

#[derive(Clone, Copy)]
pub struct List {
    pub grid: Grid,
    pub capacity: usize,
    coordinates: Cells<i32>,
    strides: [isize; 2],
    count: Option<Tensor>,
    source: Source,
}

impl List {
    pub fn new(sites: &Sites, source: Source) -> Self {
        let (coordinates, strides) = (Cells::new(&sites.coordinates), sites.coordinates.stride_array());
        Self { grid: sites.grid, capacity: sites.capacity(), coordinates, strides, count: sites.count, source }
    }

    pub fn count(&self) -> usize {
        clamped_count(&self.count, self.capacity)
    }

    #[inline(always)]
    fn offset(&self, row: usize, column: usize) -> isize {
        row as isize * self.strides[0] + column as isize * self.strides[1]
    }

    #[inline(always)]
    pub fn site(&self, row: usize) -> Site {
        let (read, first) =
            (|column| i64::from(self.coordinates.get(self.offset(row, column))), self.grid.first_axis());
        Site { batch: read(0), at: std::array::from_fn(|axis| if axis < first { 0 } else { read(1 + axis - first) }) }
    }

    pub fn fault(&self, kind: i64, rows: [usize; 2], site: &Site) -> Fault {
        Fault::new(kind, self.source, &self.grid, rows, site)
    }

    /// Calls `visit` with the row, site and key of each site inside the grid, and returns the first fault.
    pub fn for_each(&self, visit: impl FnMut(usize, &Site, u64) -> Option<Fault>) -> Option<Fault> {
        self.for_each_in(0..self.count(), visit)
    }

    pub fn for_each_in(
        &self,
        rows: Range<usize>,
        mut visit: impl FnMut(usize, &Site, u64) -> Option<Fault>,
    ) -> Option<Fault> {
        let mut first = None;
        for row in rows {
            let site = self.site(row);
            if let Some(key) = self.grid.key(&site) {
                if let Some(fault) = visit(row, &site, key) {
                    first.get_or_insert(fault);
                }
            } else {
                first.get_or_insert(self.fault(FAULT_OUTSIDE, [row, 0], &site));
            }
        }
        first
    }

    /// Does nothing past the capacity.
    #[inline(always)]
    pub fn put(&self, row: usize, site: &Site) {
        if row < self.capacity {
            self.coordinates.set(self.offset(row, 0), site.batch as i32);
            self.coordinates.write(
                self.offset(row, 1),
                self.strides[1],
                &site.at[self.grid.first_axis()..AXES],
                |at| at as i32,
            );
        }
    }

    /// Stores the count and zeroes the rows past it.
    pub fn close(&self, found: usize) -> Option<Fault> {
        self.count.iter().for_each(|count| Cells::new(count).set(0, found.min(self.capacity) as i32));
        let columns = 1 + AXES - self.grid.first_axis();
        if self.strides == [columns as isize, 1] {
            self.coordinates.fill(self.offset(found, 0), self.capacity.saturating_sub(found) * columns, 0);
        } else {
            (found..self.capacity).for_each(|row| self.put(row, &Site::default()));
        }
        (found > self.capacity).then(|| self.fault(FAULT_CAPACITY, [found, self.capacity], &Site::default()))
    }
}

/// Fills a tensor of one axis, if it is there.
pub fn write_integers<T: bytemuck::Pod>(tensor: &Option<Tensor>, values: impl Iterator<Item = T>) {
    if let Some(tensor) = tensor {
        let cells = Cells::new(tensor);
        (0..tensor.count()).zip(values).for_each(|(index, value)| cells.set(tensor.offset([index]), value));
    }
}

/// The sample of a point.
pub fn sample_of(batch_indices: &Option<Tensor>, point: usize) -> i64 {
    batch_indices.as_ref().map_or(0, |tensor| Cells::<i32>::new(tensor).get(tensor.offset([point])).into())
}
