//! The order of the output pixels. An image is cut into bands of rows, and a band into strips of columns, so that
//! the pixels of a tile are close in both directions and their samples share cache lines.

use std::ops::Range;

use super::images::{BORDER_TOP, Images};
use crate::check::Shape;
use crate::plan::MAX_TILE_PIXELS;

/// The columns of a strip.
pub const STRIP: usize = 32;
/// The rows of a band.
pub const BAND: usize = MAX_TILE_PIXELS / STRIP;

/// The output pixels of a tile, as (image, row, column).
pub struct Positions {
    all: [[usize; 3]; MAX_TILE_PIXELS],
    /// The packed pixel at the image's row and column 0, and the row and column of the first tap, all counted from the
    /// border's last. Float64 holds them exactly, and has the vector instructions that 64-bit integers lack.
    pub origins: [[f64; MAX_TILE_PIXELS]; 3],
    /// Where each run of pixels in one row starts, and where the last one ends.
    bounds: [u8; MAX_TILE_PIXELS + 1],
    runs: usize,
}

impl Positions {
    /// `pixels` are numbered across the whole batch, whose images are packed from `first_image` on.
    pub fn new(shape: &Shape, pixels: Range<usize>, first_image: usize) -> Self {
        let mut positions = Self { all: [[0; 3]; _], origins: [[0.0; _]; 3], bounds: [0; _], runs: 0 };
        let (mut start, [rows, pitch]) = (0, Images::<f32>::padded_size(shape));
        while start < pixels.len() {
            let ([image, y, left], length) = run_from(shape, pixels.start + start);
            let end = pixels.len().min(start + length);
            let along = |axis: usize, at: usize| ((at * shape.stride[axis] + 1) as i64 - shape.pad[axis] as i64) as f64;
            let base = (((image - first_image) * rows + BORDER_TOP - 1) * pitch) as f64;
            let [bases, tops, lefts] = &mut positions.origins;
            for (i, x) in (start..end).zip(left..) {
                (positions.all[i], bases[i], tops[i], lefts[i]) = ([image, y, x], base, along(0, y), along(1, x));
            }
            positions.runs += 1;
            (positions.bounds[positions.runs], start) = (end as u8, end);
        }
        positions
    }

    #[inline(always)]
    pub fn count(&self) -> usize {
        self.bounds[self.runs].into()
    }

    pub fn all(&self) -> &[[usize; 3]] {
        &self.all[..self.count()]
    }

    /// The indices of each run of pixels that lies in one row.
    #[inline(always)]
    pub fn runs(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        self.bounds[..self.runs + 1].windows(2).map(|run| run[0].into()..run[1].into())
    }

    /// The runs, with their first positions.
    #[inline(always)]
    pub fn rows(&self) -> impl Iterator<Item = ([usize; 3], Range<usize>)> {
        self.runs().map(|run| (self.all[run.start], run))
    }
}

/// A pixel's position, and the length of its strip's row from there on.
fn run_from(shape: &Shape, pixel: usize) -> ([usize; 3], usize) {
    let [height, width] = shape.output;
    let (image, in_image) = (pixel / (height * width), pixel % (height * width));
    let (top, in_band) = (in_image / (BAND * width) * BAND, in_image % (BAND * width));
    let strip_pixels = BAND.min(height - top) * STRIP;
    let (left, in_strip) = (in_band / strip_pixels * STRIP, in_band % strip_pixels);
    let columns = STRIP.min(width - left);
    ([image, top + in_strip / columns, left + in_strip % columns], columns - in_strip % columns)
}
