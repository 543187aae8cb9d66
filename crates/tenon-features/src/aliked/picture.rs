//! The caller's image and mask, checked.

use tenon_core::memory::Operands;
use tenon_core::{DType, Device, Exec, Result, Tensor, require, supported};

use super::{LEVELS, STEPS};
use crate::backend::expect_readable;

/// A position is a float32, which past this has no room for its fraction.
const MAX_SIDE: usize = 1 << 16;
/// Pixels are numbered in 32 bits.
const MAX_PIXELS: usize = 1 << 28;
/// Resampling overshoots, but not by this much.
pub const FLOAT_RANGE: std::ops::RangeInclusive<f32> = -1.0..=2.0;

/// Where a picture lies in its padded self. Pairs are (rows, columns).
#[derive(Clone, Copy, PartialEq)]
pub struct Frame {
    pub size: [usize; 2],
    pub padded: [usize; 2],
    pub origin: [usize; 2],
}

pub struct Picture {
    pub frame: Frame,
    pub image: Tensor,
    /// The channels that hold red, green and blue.
    pub colours: [usize; 3],
    pub mask: Option<Tensor>,
}

/// Takes 0, or the bits of a value that was found outside [`FLOAT_RANGE`].
pub fn expect_no_stray(bits: u32) -> Result<()> {
    require!(bits == 0, "image has the value {}; in a float type it must be from 0 to 1", f32::from_bits(bits));
    Ok(())
}

impl Picture {
    /// For a model on `device`.
    pub fn check(exec: &Exec, device: Device, image: Tensor, is_bgr: bool, mask: Option<Tensor>) -> Result<Self> {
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
        [&image].into_iter().chain(&mask).try_for_each(|tensor| expect_readable(tensor, device))?;
        if let Some(mask) = &mask {
            let rank = if mask.shape().len() == 3 { 3 } else { 2 };
            mask.expect_shape(&[size[0], size[1], 1][..rank], "to go with image")?;
            mask.expect_dtype(DType::U8)?;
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
}
