//! The caller's image and mask as the network takes them.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use tenon_core::cpu::{Cells, Floats};
use tenon_core::{DType, Exec, Result};
use tenon_dense::Image;

use crate::aliked::picture::{FLOAT_RANGE, Frame, Picture, expect_no_stray};

impl Picture {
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
        expect_no_stray(stray.into_inner()).map(|()| padded)
    }
}
