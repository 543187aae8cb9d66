//! The caller's image and mask, checked, and as the network takes them.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use tenon_core::cpu::{Cells, Floats};
use tenon_core::memory::Operands;
use tenon_core::{DType, Device, Exec, Result, Tensor, require, supported};
use tenon_dense::Image;

use super::{LEVELS, STEPS};

/// A position is a float32, which past this has no room for its fraction.
const MAX_SIDE: usize = 1 << 16;
/// Pixels are numbered in 32 bits.
const MAX_PIXELS: usize = 1 << 28;
/// Resampling overshoots, but not by this much.
const FLOAT_RANGE: std::ops::RangeInclusive<f32> = -1.0..=2.0;

/// Where a picture lies in its padded self. Pairs are (rows, columns).
#[derive(Clone, Copy)]
pub struct Frame {
    pub size: [usize; 2],
    pub padded: [usize; 2],
    pub origin: [usize; 2],
}

pub struct Picture {
    pub frame: Frame,
    image: Tensor,
    /// The channels that hold red, green and blue.
    colours: [usize; 3],
    mask: Option<Tensor>,
}

impl Picture {
    pub fn check(exec: &Exec, image: Tensor, is_bgr: bool, mask: Option<Tensor>) -> Result<Self> {
        let shape = image.shape();
        require!(
            matches!(shape, [_, _] | [_, _, 1 | 3 | 4]) && !image.is_empty(),
            "image has shape {shape:?}; it must be [height, width], or [height, width, 1, 3 or 4 channels], with a pixel"
        );
        let size = [shape[0], shape[1]];
        let padded = size.map(|side| side.next_multiple_of(STEPS[LEVELS - 1]));
        supported!(
            size[0].max(size[1]) <= MAX_SIDE && size[0] * size[1] <= MAX_PIXELS,
            "image has shape {shape:?}; the limits are 2^16 pixels a side and 2^28 in all"
        );
        require!(
            image.dtype == DType::U8 || DType::FLOATS.contains(&image.dtype),
            "image is {}; it must be uint8, or of a float type from 0 to 1",
            image.dtype
        );
        require!(image.device == Device::Cpu, "image is on {}; it must be on the CPU, like the model", image.device);
        if let Some(mask) = &mask {
            let rank = if mask.shape().len() == 3 { 3 } else { 2 };
            mask.expect_beside(&[size[0], size[1], 1][..rank], DType::U8, &image)?;
        }
        Operands::default().reading([&image]).reading(&mask).admit(exec, 0)?;
        let colours = match shape.get(2) {
            None | Some(1) => [0; 3],
            _ if is_bgr => [2, 1, 0],
            _ => [0, 1, 2],
        };
        let origin = [0, 1].map(|axis| (padded[axis] - size[axis]) / 2);
        Ok(Self { frame: Frame { size, padded, origin }, image, colours, mask })
    }

    pub fn allows(&self, y: usize, x: usize) -> bool {
        self.mask.as_ref().is_none_or(|mask| Cells::<u8>::new(mask).get(mask.offset([y, x])) != 0)
    }

    /// RGB from 0 to 1, with its edge pixels repeated. A value that is not finite counts as black.
    pub fn padded(&self, exec: &Exec) -> Result<Image> {
        let (Frame { size: [height, width], padded, origin: [top, left] }, image) = (self.frame, &self.image);
        let (step, stray) = (image.strides()[1], AtomicU32::new(0));
        let padded = Image::by_rows(exec, [padded[0], padded[1], 3], width, |y, row, scratch| {
            let values = &mut scratch[..width];
            for (channel, colour) in self.colours.into_iter().enumerate() {
                let first = image.offset([y.saturating_sub(top).min(height - 1), 0, colour]);
                if image.dtype == DType::U8 {
                    Cells::<u8>::new(image).read(first, step, values, |byte| f32::from(byte) / 255.0);
                } else {
                    Floats::new(image).read(first, step, values);
                    for value in values.iter_mut().filter(|value| !FLOAT_RANGE.contains(value)) {
                        let found = std::mem::take(value);
                        stray.fetch_max(if found.is_finite() { found.to_bits() } else { 0 }, Relaxed);
                    }
                }
                for (x, pixel) in row.chunks_exact_mut(3).enumerate() {
                    pixel[channel] = values[x.saturating_sub(left).min(width - 1)];
                }
            }
        })?;
        let stray = f32::from_bits(stray.into_inner());
        require!(stray == 0.0, "image has the value {stray}; in a float type it must be from 0 to 1");
        Ok(padded)
    }
}
