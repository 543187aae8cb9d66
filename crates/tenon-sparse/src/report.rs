//! Faults that only show in the data, and how they become a status and a message.

use tenon_core::cpu::Cells;
use tenon_core::{DType, Device, Error, Exec, Result, Tensor, require};
use tenon_cuda::Gpu;

use crate::ffi::TENON_SPARSE_REPORT_SIZE;
use crate::geometry::{AXES, Site};
use crate::params::*;

pub type Words = [i64; TENON_SPARSE_REPORT_SIZE];

// SAFETY: `Fault` is `repr(C)` and made of `i64` alone.
unsafe impl bytemuck::Zeroable for Fault {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Fault {}

/// The first fault in a report's words, and the call that recorded it.
pub fn fault_in(words: Words) -> Option<(&'static str, Error)> {
    (words[0] != 0).then(|| bytemuck::cast::<Words, Fault>(words).explain())
}

const REPEAT_RULE: &str = "a site must not be duplicated, except in a layer or a dense form in a frame that waits";

/// With whatever follows it in the tensor.
pub fn clear(exec: &Exec, report: &Tensor) -> Result<()> {
    match report.device {
        Device::Cpu => {
            (0..report.count()).for_each(|at| Cells::<i64>::new(report).write(at as isize, 1, &[0], |word| word))
        }
        Device::Cuda(ordinal) => Gpu::with(ordinal, exec, |gpu| {
            gpu.expect_reachable([report].into_iter(), None)?;
            tenon_cuda::sort::fill(gpu, report.address(), report.count() * size_of::<i64>(), 0)
        })?,
    }
    Ok(())
}

/// Which list of which call a fault is in.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    Voxels,
    FindInput,
    FindOutput,
    MapInput,
    MapOutput,
    ToDense,
    FromDense,
    DenseSites,
    GlobalPool,
    Octree,
    OctreeLevel,
    Interpolate,
}

/// The call and the list of each [`Source`].
const SOURCES: [(&str, &str); 12] = [
    ("sparse_voxelize", "coordinates"),
    ("sparse_find_sites", "input.coordinates"),
    ("sparse_find_sites", "output.coordinates"),
    ("sparse_map_build", "input.coordinates"),
    ("sparse_map_build", "output.coordinates"),
    ("sparse_to_dense", "sites.coordinates"),
    ("sparse_from_dense", "sites.coordinates"),
    ("sparse_dense_sites", "sites.coordinates"),
    ("sparse_global_pool", "sites.coordinates"),
    ("sparse_octree_build", "occupied"),
    ("sparse_octree_level", "sites.coordinates"),
    ("sparse_interpolate", "sites.coordinates"),
];

impl Fault {
    pub(crate) fn new(kind: i64, source: Source, grid: &Grid, [row, other]: [usize; 2], site: &Site) -> Self {
        let [a, b, c, d] = site.at;
        Self {
            kind,
            source: source as i64,
            row: row as i64,
            other: other as i64,
            site: [site.batch, a, b, c, d],
            dimensions: grid.dimensions,
            batch_size: grid.batch_size,
            lowest: grid.lower[AXES - 1],
            extent: grid.extent,
        }
    }

    /// The call that recorded the fault, and its error.
    pub(crate) fn explain(&self) -> (&'static str, Error) {
        let known = SOURCES.get(self.source as usize).filter(|_| (1..=AXES as i64).contains(&self.dimensions));
        let garbage = (
            "sparse_report_check",
            Error::Invalid("report holds no fault of Tenon's; clear it before its first use".into()),
        );
        let Some(&(call, list)) = known else { return garbage };
        let Self { row, other, batch_size, .. } = *self;
        let first = AXES - self.dimensions as usize;
        let site: Vec<i64> = self.site[..1].iter().chain(&self.site[1 + first..]).copied().collect();
        let bounds = match self.lowest {
            0 => format!("spatial_shape {:?}", &self.extent[first..]),
            lowest => format!("an unbounded grid, whose limit is ±{}", lowest.unsigned_abs()),
        };
        let error = match self.kind {
            FAULT_OUTSIDE if !(0..batch_size).contains(&site[0]) => Error::Invalid(format!(
                "row {row} of {list} is {site:?}; its batch index must be from 0 to below batch_size ({batch_size})"
            )),
            FAULT_OUTSIDE => Error::Invalid(format!("row {row} of {list} is {site:?}, outside {bounds}")),
            FAULT_DUPLICATE => {
                let (low, high) = (row.min(other), row.max(other));
                Error::RepeatedSites(format!("rows {low} and {high} of {list} are both {site:?}; {REPEAT_RULE}"))
            }
            FAULT_CAPACITY => {
                Error::CapacityExceeded(format!("{list} has a capacity of {other} rows; {row} are needed"))
            }
            FAULT_RESULT_OUTSIDE => Error::Invalid(format!("input row {row} reaches {site:?}, outside {bounds}")),
            FAULT_OFFSETS if row == 0 => {
                Error::Invalid(format!("batch_offsets[0] is {other}; it must be 0, where the first sample starts"))
            }
            FAULT_FAR_POINT => Error::Invalid(format!(
                "row {row} of points has {:e} in column {other}, over 2^30 voxels from the origin; give a range, or move the points",
                f64::from_bits(self.site[1] as u64)
            )),
            FAULT_WIDE_CLOUD => Error::Invalid(format!(
                "the points span {:?} voxels in each of {batch_size} samples, which is 2^64 or more; give a range",
                &site[1..]
            )),
            FAULT_OFFSETS => Error::Invalid(format!(
                "batch_offsets[{row}] is {other}; the offsets must not decrease, and must lie within the points"
            )),
            FAULT_POINT => Error::Invalid(format!(
                "row {row} of points has {} in column {other}; positions must be from -1 to 1",
                f64::from_bits(self.site[1] as u64)
            )),
            FAULT_SAMPLE => Error::Invalid(format!(
                "batch_indices[{row}] is {other}; it must be from 0 to below batch_size ({batch_size})"
            )),
            _ => return garbage,
        };
        (call, error)
    }
}

/// Where a call records its fault. CPU calls may go without, and then return it at once.
#[derive(Clone, Copy, Debug)]
pub struct Report(pub Option<Tensor>);

impl Report {
    pub fn check_tensor(report: &Tensor) -> Result<()> {
        report.expect_dtype(DType::I64)?;
        report.expect_shape(&[TENON_SPARSE_REPORT_SIZE], "which is TENON_SPARSE_REPORT_SIZE")?;
        require!(report.strides() == [1], "report has strides {:?}; it must be contiguous", report.strides());
        Ok(())
    }

    pub fn new(report: Option<Tensor>, beside: &Tensor) -> Result<Self> {
        if let Some(report) = &report {
            Self::check_tensor(report)?;
            report.expect_on_device_of(beside)?;
        }
        Ok(Self(report))
    }

    pub fn for_kernel(&self) -> *mut Fault {
        self.0.expect("a GPU call has a report").address() as _
    }

    /// Records a CPU call's fault, unless an earlier one is there.
    pub fn record(&self, fault: Option<Fault>) -> Result<()> {
        match (fault, self.0.as_ref().map(Cells::<i64>::new)) {
            (Some(fault), None) => return Err(fault.explain().1),
            (Some(fault), Some(cells)) if cells.get(0) == 0 => {
                cells.write(0, 1, &bytemuck::cast::<Fault, Words>(fault), |word| word)
            }
            _ => {}
        }
        Ok(())
    }
}
