//! A layer's geometry, and the shape of its output.

use std::array::from_fn;

use tenon_core::ffi::read_struct;
use tenon_core::{Result, gcd, require, supported};
use tenon_cuda::params::Divisor;

use super::sites::{MAX_ROWS, Sites, grid};
use crate::ffi::*;
use crate::geometry::AXES;
use crate::params::{Grid, MAX_TAPS, Window};

/// Keeps a coordinate plus a window inside 32 bits.
const MAX_SPAN: i64 = 1 << 28;

#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    /// `TENON_SPARSE_SUBMANIFOLD` or a sibling.
    pub kind: i32,
    pub window: Window,
    output_padding: [i64; AXES],
}

impl Geometry {
    /// # Safety
    /// `raw` is null or readable.
    pub unsafe fn read(raw: *const tenon_sparse_window, grid: &Grid) -> Result<Self> {
        // SAFETY: the caller's promise.
        let raw = unsafe { read_struct("window", raw) }?;
        let (kind, dimensions) = (raw.kind, grid.dimensions as usize);
        require!(raw.reserved == 0, "window.reserved is {}; it must be 0", raw.reserved);
        supported!(
            (TENON_SPARSE_SUBMANIFOLD..=TENON_SPARSE_INVERSE).contains(&kind),
            "window.kind is {kind}; it must be TENON_SPARSE_SUBMANIFOLD or a sibling, 1 to 4"
        );
        let axes = |name: &str, values: [i64; AXES], least: i64| -> Result<[i64; AXES]> {
            let values = &values[..dimensions];
            require!(
                values.iter().all(|&value| value >= least),
                "window.{name} is {values:?}; each must be at least {least}"
            );
            supported!(values.iter().all(|&value| value <= MAX_SPAN), "window.{name} is {values:?}; the limit is 2^28");
            Ok(from_fn(|axis| axis.checked_sub(grid.first_axis()).map_or(least, |own| values[own])))
        };
        let (kernel, dilation, sizes) =
            (axes("kernel", raw.kernel, 1)?, axes("dilation", raw.dilation, 1)?, &raw.kernel[..dimensions]);
        let taps: i128 = kernel.iter().map(|&size| i128::from(size)).product();
        supported!(taps <= MAX_TAPS.into(), "window.kernel is {sizes:?}; the limit is {MAX_TAPS} taps");
        supported!(
            (0..AXES).all(|axis| (kernel[axis] - 1) * dilation[axis] <= MAX_SPAN),
            "window.kernel is {sizes:?} with dilation {:?}; it may span 2^28 cells",
            &raw.dilation[..dimensions]
        );
        let (stride, padding) = if kind == TENON_SPARSE_SUBMANIFOLD {
            ([1; AXES], from_fn(|axis| kernel[axis] / 2 * dilation[axis]))
        } else {
            (axes("stride", raw.stride, 1)?, axes("padding", raw.padding, 0)?)
        };
        let transposed = kind == TENON_SPARSE_TRANSPOSED || kind == TENON_SPARSE_INVERSE;
        let period: [usize; AXES] = from_fn(|axis| {
            if transposed { 1 } else { stride[axis] as usize / gcd(stride[axis] as usize, dilation[axis] as usize) }
        });
        let window = Window {
            kernel: kernel.map(|size| Divisor::new(size as usize)),
            stride: stride.map(|value| value as i32),
            padding: padding.map(|value| value as i32),
            dilation: dilation.map(|value| value as i32),
            period: period.map(|value| value as i32),
            reach: from_fn(|axis| Divisor::new((kernel[axis] as usize).div_ceil(period[axis]))),
            transposed,
        };
        Ok(Self { kind, window, output_padding: axes("output_padding", raw.output_padding, 0)? })
    }

    /// Whether the reverse of each tap is the mirrored one, which a kernel of even size lacks.
    pub fn is_symmetric(&self) -> bool {
        self.kind == TENON_SPARSE_SUBMANIFOLD && self.window.kernel.iter().all(|size| size.value % 2 == 1)
    }

    pub fn makes_sites(&self) -> bool {
        self.kind == TENON_SPARSE_REGULAR || self.kind == TENON_SPARSE_TRANSPOSED
    }

    /// The output's `spatial_shape`, and the most sites it can have.
    pub fn output_shape(&self, input: &Sites) -> Result<([i64; AXES], usize)> {
        require!(
            self.kind != TENON_SPARSE_INVERSE,
            "window.kind is inverse, whose output is the sites of an earlier layer"
        );
        let (mut shape, window) = (input.spatial_shape(), &self.window);
        if !self.makes_sites() {
            return Ok((shape, input.capacity()));
        }
        for (own, size) in shape.iter_mut().enumerate().filter(|(_, size)| **size != 0) {
            let (axis, cells) = (own + input.grid.first_axis(), *size);
            let [stride, padding, dilation] =
                [window.stride, window.padding, window.dilation].map(|values| i64::from(values[axis]));
            let kernel = i64::from(window.kernel[axis].value);
            // spconv leaves the dilation out of a transposed layer's size.
            *size = if window.transposed {
                (cells - 1) * stride - 2 * padding + kernel + self.output_padding[axis]
            } else {
                (cells + 2 * padding - dilation * (kernel - 1) - 1).div_euclid(stride) + 1
            };
            require!(
                *size >= 1,
                "axis {own} has {cells} cells, of which kernel {kernel}, stride {stride}, padding {padding} and dilation {dilation} leave none"
            );
        }
        let volume = grid("output", input.grid.dimensions as usize, input.grid.batch_size, shape)?.volume();
        Ok((shape, volume.min((input.capacity() * window.candidates()).min(MAX_ROWS) as u128) as usize))
    }
}
