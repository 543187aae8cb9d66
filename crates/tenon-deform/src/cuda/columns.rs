//! The columns route: sample, multiply and finish, a batch of pixels at a time.

use std::ptr::null_mut;

use tenon_core::{Exec, Result, Workspace};
use tenon_cuda::params::{EpilogueParams, Matrix, ProductParams, Strided};
use tenon_cuda::product::Product;
use tenon_cuda::{Gpu, Launch};

use super::kernels;
use crate::check::Conv;
use crate::params::{COLUMN_CHANNELS, ColumnParams};
use crate::plan::ColumnWork;

impl ColumnParams {
    pub(crate) fn new(conv: &Conv) -> Self {
        let shape = &conv.shape;
        let wide = |pair: [usize; 2]| pair.map(|value| value as i64);
        Self {
            input: Strided::new(&conv.input),
            weight: Strided::new(&conv.weight),
            offset: Strided::new(&conv.offset),
            mask: Strided::optional(&conv.mask),
            epilogue: EpilogueParams::new(&conv.epilogue, &conv.output),
            columns: null_mut(),
            weights: null_mut(),
            sums: null_mut(),
            first_pixel: 0,
            pixels: 0,
            output_channels: shape.output_channels as i64,
            group_channels: shape.group_channels() as i64,
            offset_groups: shape.offset_groups as i64,
            offset_group_channels: shape.offset_group_channels() as i64,
            input_size: wide(shape.input),
            output_size: wide(shape.output),
            kernel: wide(shape.kernel),
            stride: wide(shape.stride),
            pad: wide(shape.pad),
            dilation: wide(shape.dilation),
        }
    }
}

pub fn forward(gpu: &Gpu, conv: &Conv, exec: &Exec, work: &ColumnWork, workspace: &Workspace) -> Result<()> {
    let (shape, dtype) = (&conv.shape, conv.input.dtype);
    let [weights, columns, sums] = [work.weights, work.columns, work.sums].map(|region| workspace.address(region));
    let mut params =
        ColumnParams { columns: columns as _, weights: weights as _, sums: sums as _, ..ColumnParams::new(conv) };
    if !workspace.is_packed() {
        crate::pack::cuda::matrix(gpu, conv, work, workspace)?;
    }

    let (rows, depth) = (shape.group_output_channels(), shape.group_channels() * shape.taps());
    let samples = shape.offset_groups * shape.offset_group_channels().div_ceil(COLUMN_CHANNELS as usize) * shape.taps();
    let all_pixels = shape.batch * shape.image_pixels();
    for first in (0..all_pixels).step_by(work.pixels) {
        let pixels = work.pixels.min(all_pixels - first);
        (params.first_pixel, params.pixels) = (first as i64, pixels as i64);
        gpu.launch(&kernels::COLUMNS_SAMPLE.of(dtype.tag()), Launch::striding(samples * pixels), &params)?;
        let product = ProductParams {
            left: Matrix::dense(weights, rows, depth),
            right: Matrix::dense(columns, depth, pixels),
            result: Matrix::dense(sums, rows, pixels),
            batch: shape.groups as i64,
            rows: rows as i64,
            columns: pixels as i64,
            depth: depth as i64,
        };
        let scratch = workspace.address(work.product_scratch);
        Product { params: product, dtype: dtype.sum_type(), allow_tf32: exec.allow_tf32, scratch }.run(gpu)?;
        gpu.launch(
            &kernels::COLUMNS_FINISH.of(dtype.tag()),
            Launch::striding(shape.output_channels * pixels),
            &params,
        )?;
    }
    Ok(())
}
