//! How a convolution is cut into tasks on the CPU.

use tenon_core::cpu::Threads;
use tenon_core::cpu::product::TILE_ROWS;
use tenon_core::{DType, Exec, Layout, Region, Result};

use crate::check::Shape;
use crate::cpu::images::Images;
use crate::cpu::tile::{self, DEPTH};

/// A tile's samples stay in L2 while the weights stream past once.
pub(crate) const MAX_TILE_PIXELS: usize = 16 * TILE_ROWS;

#[derive(Clone, Copy, Debug)]
pub struct CpuWork {
    pub(crate) threads: Threads,
    /// How many images are packed at a time.
    pub(crate) images: usize,
    pub(crate) tile_pixels: usize,
    /// Values from one pixel's sums to the next's.
    pub(crate) sum_pitch: usize,
    pub(crate) packed_images: Region,
    pub(crate) weights: Region,
    pub(crate) scratch: Region,
}

impl CpuWork {
    pub fn new(shape: &Shape, dtype: DType, exec: &Exec, layout: &mut Layout) -> Result<Self> {
        let size = dtype.sum_type().size();
        let panel = exec.isa.panel_for(dtype);
        let ([rows, pitch], depth) = (Images::<f32>::padded_size(shape), shape.group_channels() * shape.taps());
        let images = Images::<f32>::at_once(shape, size);

        let pixels = images * shape.image_pixels();
        let threads = exec
            .threads
            .for_work(pixels.saturating_mul(depth).saturating_mul(shape.output_channels + 4 * shape.groups));
        let tiles = pixels.div_ceil(MAX_TILE_PIXELS).next_multiple_of(threads.count());
        let tile_pixels = pixels.div_ceil(tiles).next_multiple_of(TILE_ROWS);
        let (sum_pitch, weight_columns) = if tile::is_channelwise(shape) {
            (shape.output_channels, shape.output_channels)
        } else {
            let padded = shape.group_output_channels().next_multiple_of(panel);
            (tile::groups_at_once(shape) * padded, shape.groups * padded)
        };
        Ok(Self {
            threads,
            images,
            tile_pixels,
            sum_pitch,
            packed_images: layout.reserve(&[images, rows, pitch, shape.channels, size])?,
            weights: layout.keep(&[weight_columns, depth, size], [size, panel, shape.offset_groups, 0, 0, 0])?,
            scratch: layout.reserve(&[threads.count(), tile_pixels, DEPTH + sum_pitch, size])?,
        })
    }
}
