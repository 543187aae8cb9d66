//! Conversions between sparse and dense tensors.

use tenon_core::Problem;
use tenon_core::ffi::read_struct;
use tenon_core::memory::Operands;
use tenon_core::{Device, Result, Tensor, require};

use super::Sites;
use super::sites::expect_few_channels;
use crate::ffi::tenon_sparse_dense_args;
use crate::geometry::AXES;
use crate::report::Report;

pub struct Dense {
    pub sites: Sites,
    pub dense: Tensor,
    pub(crate) report: Report,
}

impl Dense {
    pub fn channels(&self) -> usize {
        self.dense.shape()[1]
    }

    /// Along the batch, the channels and the four axes.
    pub fn strides(&self) -> [isize; 2 + AXES] {
        let (own, missing) = (self.dense.strides(), self.sites.grid.first_axis());
        std::array::from_fn(|axis| {
            if axis < 2 {
                own[axis]
            } else if axis < 2 + missing {
                0
            } else {
                own[axis - missing]
            }
        })
    }

    unsafe fn read(args: &tenon_sparse_dense_args) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (sites, dense, report) = unsafe {
            (
                Sites::read(Sites::ONLY, args.sites)?,
                Tensor::read("dense", args.dense)?,
                Tensor::read_optional("report", args.report)?,
            )
        };
        let grid = &sites.grid;
        require!(grid.is_bounded(), "sites.spatial_shape is all zeros; an unbounded grid has no dense form");
        let leading = [grid.batch_size as usize, dense.shape().get(1).copied().unwrap_or(0)];
        let expected: Vec<_> =
            leading.into_iter().chain(grid.extent[grid.first_axis()..].iter().map(|&size| size as usize)).collect();
        dense.expect_shape(&expected, "the batch size, the channels and the spatial shape")?;
        expect_few_channels(&dense)?;
        dense.expect_float()?;
        dense.expect_on_device_of(&sites.coordinates)?;
        Ok(Self { sites, dense, report: Report::new(report, &dense)? })
    }

    unsafe fn read_with_features(args: *const tenon_sparse_dense_args) -> Result<(Self, Tensor)> {
        // SAFETY: the caller's promise.
        let (dense, features) = unsafe {
            let args = read_struct("args", args)?;
            (Self::read(&args)?, Tensor::read("features", args.features)?)
        };
        let channels = dense.sites.channels_of(&features)?;
        require!(channels == dense.channels(), "features has {channels} channels but dense has {}", dense.channels());
        dense.dense.expect_like(&features).map(|()| (dense, features))
    }
}

/// With the features that are read.
pub struct ToDense(pub Dense, pub Tensor);

/// With the features that are written.
pub struct FromDense(pub Dense, pub Tensor);

pub struct DenseSites(pub Dense);

impl Problem for ToDense {
    type Args = tenon_sparse_dense_args;
    const NAME: &str = "sparse_to_dense";

    unsafe fn check(args: *const Self::Args) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Dense::read_with_features(args) }.map(|(dense, features)| Self(dense, features))
    }

    fn device(&self) -> Device {
        self.1.device
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .reading(self.0.sites.tensors())
            .reading([&self.1])
            .writing([&self.0.dense])
            .writing(&self.0.report.0)
    }
}

impl Problem for FromDense {
    type Args = tenon_sparse_dense_args;
    const NAME: &str = "sparse_from_dense";

    unsafe fn check(args: *const Self::Args) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Dense::read_with_features(args) }.map(|(dense, features)| Self(dense, features))
    }

    fn device(&self) -> Device {
        self.1.device
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .reading(self.0.sites.tensors())
            .reading([&self.0.dense])
            .writing([&self.1])
            .writing(&self.0.report.0)
    }
}

impl Problem for DenseSites {
    type Args = tenon_sparse_dense_args;
    const NAME: &str = "sparse_dense_sites";

    unsafe fn check(args: *const Self::Args) -> Result<Self> {
        // SAFETY: the caller's promise.
        let dense = unsafe { Dense::read(&read_struct("args", args)?) }?;
        dense.sites.expect_count("sites").map(|()| Self(dense))
    }

    fn device(&self) -> Device {
        self.0.dense.device
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().reading([&self.0.dense]).writing(self.0.sites.tensors()).writing(&self.0.report.0)
    }
}
