//! Features at points.

use tenon_core::Problem;
use tenon_core::ffi::read_struct;
use tenon_core::memory::Operands;
use tenon_core::{DType, Device, Result, Tensor, require, supported};

use super::Sites;
use super::sites::MAX_ROWS;
use crate::ffi::*;
use crate::report::Report;

/// With `BACKWARD`, the output is read and the features are written, as their gradients.
pub struct Interpolation<const BACKWARD: bool> {
    pub sites: Sites,
    pub points: Tensor,
    pub batch_indices: Option<Tensor>,
    pub features: Tensor,
    pub output: Tensor,
    pub origin: f64,
    pub scale: f64,
    /// A point has `1 << shift` corners: one for the nearest cell, else two along each axis.
    pub shift: usize,
    pub(crate) report: Report,
}

impl<const BACKWARD: bool> Problem for Interpolation<BACKWARD> {
    type Args = tenon_sparse_interpolate_args;
    const NAME: &'static str = "sparse_interpolate";

    unsafe fn check(args: *const Self::Args) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (args, sites, read, optional) = unsafe {
            let args = read_struct("args", args)?;
            (
                args,
                Sites::read(Sites::ONLY, args.sites)?,
                |name, raw| Tensor::read(name, raw),
                |name, raw| Tensor::read_optional(name, raw),
            )
        };
        let tenon_sparse_interpolate_args { origin, scale, method, reserved, .. } = args;
        require!(reserved == 0, "args.reserved is {reserved}; it must be 0");
        require!(
            origin.is_finite() && scale.is_finite() && scale > 0.0,
            "origin is {origin} and scale {scale}; both must be finite, and the scale positive"
        );
        let (linear, dimensions) = (method == TENON_SPARSE_INTERPOLATE_LINEAR, sites.grid.dimensions as usize);
        supported!(
            linear || method == TENON_SPARSE_INTERPOLATE_NEAREST,
            "method is {method}; it must be a TENON_SPARSE_INTERPOLATE_* value, 1 or 2"
        );

        let (points, features, output) =
            (read("points", args.points)?, read("features", args.features)?, read("output", args.output)?);
        let ([rows, columns], channels, shift) =
            (points.sizes("[N, D]")?, sites.channels_of(&features)?, if linear { dimensions } else { 0 });
        require!(columns >= dimensions, "points has {columns} columns; the sites have {dimensions} dimensions");
        supported!(rows << shift <= MAX_ROWS, "there are {rows} points; the limit is {}", MAX_ROWS >> shift);
        points.expect_float()?;
        points.expect_on_device_of(&features)?;
        output.expect_beside(&[rows, channels], features.dtype, &points)?;
        let batch_indices = optional("batch_indices", args.batch_indices)?;
        batch_indices.iter().try_for_each(|indices| indices.expect_beside(&[rows], DType::I32, &points))?;
        let report = Report::new(optional("report", args.report)?, &points)?;
        Ok(Self { sites, points, batch_indices, features, output, origin, scale, shift, report })
    }

    fn device(&self) -> Device {
        self.points.device
    }

    fn operands(&self) -> Operands<'_> {
        let (read, written) = if BACKWARD { (&self.output, &self.features) } else { (&self.features, &self.output) };
        Operands::default()
            .reading(self.sites.tensors().chain([&self.points, read]).chain(&self.batch_indices))
            .writing([written])
            .writing(&self.report.0)
    }
}
