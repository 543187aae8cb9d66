//! Points to voxels.

use tenon_core::Problem;
use tenon_core::ffi::read_struct;
use tenon_core::memory::Operands;
use tenon_core::{DType, Device, Result, Tensor, require, supported};

use super::sites::{MAX_EXTENT, MAX_ROWS, grid};
use super::{Reduction, Sites};
use crate::ffi::*;
use crate::geometry::AXES;
use crate::report::Report;

pub struct Voxelize {
    pub points: Tensor,
    pub offsets: Option<Tensor>,
    pub output: Sites,
    pub features: Option<Tensor>,
    pub voxels: Option<Tensor>,
    pub point_counts: Option<Tensor>,
    pub point_voxels: Option<Tensor>,
    /// By point column, the reverse of the grid's axes.
    pub origin: [f64; AXES],
    pub size: [f64; AXES],
    /// Where the range ends, unless the cells alone decide.
    pub end: Option<[f64; AXES]>,
    pub hard: bool,
    /// [`MAX_ROWS`] where there is no limit.
    pub max_points: usize,
    pub max_voxels: usize,
    pub reduction: Reduction,
    pub(crate) report: Report,
}

impl Problem for Voxelize {
    type Args = tenon_sparse_voxelize_args;
    const NAME: &str = "sparse_voxelize";

    unsafe fn check(args: *const Self::Args) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (args, optional) = unsafe { (read_struct("args", args)?, |name, raw| Tensor::read_optional(name, raw)) };
        // SAFETY: the caller's promise.
        let (points, coordinates, count) = unsafe {
            (
                Tensor::read("points", args.points)?,
                Tensor::read("coordinates", args.coordinates)?,
                Tensor::read("count", args.count)?,
            )
        };
        let (offsets, features) =
            (optional("batch_offsets", args.batch_offsets)?, optional("features", args.features)?);
        let [entries] = offsets.map_or(Ok([2]), |offsets| offsets.sizes("[batch_size + 1]"))?;
        require!(
            entries >= 2,
            "batch_offsets has {entries} entries; it needs one more than the batch size, which is at least 1"
        );

        let (mode, hard) = (args.mode, args.mode == TENON_SPARSE_VOXELIZE_HARD);
        supported!(
            hard || mode == TENON_SPARSE_VOXELIZE_DYNAMIC,
            "mode is {mode}; it must be a TENON_SPARSE_VOXELIZE_* value, 1 or 2"
        );
        let (max_points, max_voxels) = (args.max_points, args.max_voxels);
        require!(!hard || max_points >= 1, "max_points is {max_points}; hard voxelisation needs at least 1");
        require!(max_voxels >= 0, "max_voxels is {max_voxels}; it must be positive, or 0 for no limit");
        require!(
            hard || (max_points == 0 && max_voxels == 0 && args.voxels.is_null()),
            "dynamic voxelisation keeps every point; max_points ({max_points}) and max_voxels ({max_voxels}) must be 0, and voxels null"
        );
        let limit = |value: i64| if value == 0 { MAX_ROWS } else { (value as usize).min(MAX_ROWS) };

        let dimensions = Sites::dimensions(&coordinates)?;
        let grid = grid("the voxel grid", dimensions, entries as i64 - 1, spatial_shape(&args, dimensions)?)?;
        let problem = Self {
            points,
            offsets,
            output: Sites::new(coordinates, Some(count), grid, 0)?,
            features,
            voxels: optional("voxels", args.voxels)?,
            point_counts: optional("point_counts", args.point_counts)?,
            point_voxels: optional("point_voxels", args.point_voxels)?,
            origin: args.range_min,
            size: args.voxel_size,
            end: Some(args.range_max).filter(|_| grid.is_bounded() && args.grid_size == [0; AXES]),
            hard,
            max_points: limit(max_points),
            max_voxels: limit(max_voxels),
            reduction: if features.is_some() { Reduction::from_abi(args.reduction, 0)? } else { Reduction::Sum },
            report: Report::new(optional("report", args.report)?, &points)?,
        };
        problem.check_tensors().map(|()| problem)
    }

    fn device(&self) -> Device {
        self.points.device
    }

    fn operands(&self) -> Operands<'_> {
        let optional = [&self.features, &self.voxels, &self.point_counts, &self.point_voxels, &self.report.0]
            .into_iter()
            .flatten();
        Operands::default()
            .reading([&self.points])
            .reading(&self.offsets)
            .writing(self.output.tensors())
            .writing(optional)
    }
}

impl Voxelize {
    pub fn point_rows(&self) -> usize {
        self.points.shape()[0]
    }

    pub fn columns(&self) -> usize {
        self.points.shape()[1]
    }

    pub fn limits_voxels(&self) -> bool {
        self.max_voxels < self.point_rows()
    }

    fn check_tensors(&self) -> Result<()> {
        let ([rows, columns], dimensions, capacity) =
            (self.points.sizes("[N, F]")?, self.output.grid.dimensions, self.output.capacity());
        require!(
            columns >= dimensions as usize,
            "points has {columns} columns; the coordinates need {dimensions} for the position"
        );
        supported!(
            rows.max(columns) <= MAX_ROWS,
            "points has shape {:?}; the limit is 2^31 - 1 a side",
            self.points.shape()
        );
        let shapes: [(_, &[usize], _); 4] = [
            (&self.features, &[capacity, columns], "the capacity and the points' columns"),
            (&self.voxels, &[capacity, self.max_points, columns], "the capacity, max_points and the points' columns"),
            (&self.point_counts, &[capacity], "the capacity"),
            (&self.point_voxels, &[rows], "one entry for each point"),
        ];
        for (tensor, shape, reason) in shapes {
            tensor.iter().try_for_each(|tensor| tensor.expect_shape(shape, reason))?;
        }
        for tensor in [&self.points].into_iter().chain(&self.features).chain(&self.voxels) {
            tensor.expect_float()?;
            tensor.expect_on_device_of(&self.output.coordinates)?;
        }
        for tensor in [&self.offsets, &self.point_counts, &self.point_voxels].into_iter().flatten() {
            tensor.expect_dtype(DType::I32)?;
            tensor.expect_on_device_of(&self.points)?;
        }
        Ok(())
    }
}

fn spatial_shape(args: &tenon_sparse_voxelize_args, dimensions: usize) -> Result<[i64; AXES]> {
    let [size, low, high] = [&args.voxel_size, &args.range_min, &args.range_max].map(|values| &values[..dimensions]);
    require!(
        size.iter().all(|&size| size > 0.0 && (size as f32).is_normal()),
        "voxel_size is {size:?}; each must be positive and finite"
    );
    let (mut shape, given) = ([0; AXES], args.grid_size != [0; AXES]);
    if given || low.iter().chain(high).any(|&bound| bound != 0.0) {
        for column in 0..dimensions {
            let cells =
                if given { args.grid_size[column] as f64 } else { cells_over(low[column], high[column], size[column]) };
            let extent =
                || if given { format!("grid_size {:?}", args.grid_size) } else { format!("range_max {high:?}") };
            require!(
                (1.0..=MAX_EXTENT as f64).contains(&cells) && low[column].is_finite(),
                "range_min {low:?}, {} and voxel_size {size:?} give {cells} cells on axis {column}; it needs 1 to 2^30",
                extent()
            );
            shape[dimensions - 1 - column] = cells as i64;
        }
    }
    Ok(shape)
}

/// A partial last cell counts, unless it is only the rounding of settings that were once float32.
fn cells_over(low: f64, high: f64, size: f64) -> f64 {
    let (cells, noise) = ((high - low) / size, 2.0 * f64::from(f32::EPSILON) * (low.abs() + high.abs()) / size);
    if cells > 0.0 { (cells - noise.min(0.01)).ceil().max(1.0) } else { cells.round() }
}
