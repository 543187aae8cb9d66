//! One image's points as the caller gives them, checked.

use tenon_core::memory::Operands;
use tenon_core::{Error, Exec, Result, Tensor, require, supported};

use super::LightGlue;
use crate::backend::expect_readable;

/// The work grows with its square.
const MAX_POINTS: usize = 1 << 16;

pub struct Points {
    pub count: usize,
    pub keypoints: Tensor,
    pub descriptors: Tensor,
    /// The scales and the orientations, for a model that takes them.
    pub frames: Option<[Tensor; 2]>,
    /// (width, height)
    pub image_size: Option<[f64; 2]>,
}

pub fn not_finite(name: &str, row: usize) -> Error {
    Error::Invalid(format!("{name} has a value that is not finite in row {row}"))
}

/// The network was trained on such descriptors, and finds few matches among others. Rows of zeros are padding.
pub fn expect_unit_length(name: &str, squares: f64, non_zero_rows: usize) -> Result<()> {
    let length = if non_zero_rows > 0 { (squares / non_zero_rows as f64).sqrt() } else { 1.0 };
    require!((0.5..=2.0).contains(&length), "{name} has rows of length {length:.2e}; normalise each to length 1");
    Ok(())
}

impl LightGlue {
    /// An `image_size` of zeros is unknown.
    pub fn check(
        &self,
        exec: &Exec,
        keypoints: Tensor,
        descriptors: Tensor,
        frames: [Option<Tensor>; 2],
        image_size: [f64; 2],
    ) -> Result<Points> {
        let ([count, _], sizes) = (keypoints.sizes("[points, 2]")?, self.sizes());
        keypoints.expect_shape(&[count, 2], "an (x, y) for each point")?;
        descriptors.expect_shape(&[count, sizes.descriptor_width], "for these keypoints and weights")?;
        supported!(count <= MAX_POINTS, "there are {count} keypoints; the limit is 2^16");
        let frames = frames[0].zip(frames[1]).map(<[_; 2]>::from).filter(|_| sizes.coordinates == 4);
        require!(
            sizes.coordinates == 2 || frames.is_some(),
            "these weights also take scales and orientations, as SIFT's"
        );
        frames.iter().flatten().try_for_each(|tensor| tensor.expect_shape(&[count], "one for each keypoint"))?;
        let tensors = || [&keypoints, &descriptors].into_iter().chain(frames.iter().flatten());
        for tensor in tensors() {
            tensor.expect_float()?;
            expect_readable(tensor, self.device())?;
        }
        Operands::default().reading(tensors()).admit(exec, 0)?;
        let image_size = Some(image_size).filter(|&size| size != [0.0; 2]);
        let is_sound = image_size.iter().flatten().all(|side| (1.0..1e9).contains(side));
        require!(is_sound, "image_size is {:?}; it must be in pixels, or zeros", image_size.unwrap_or_default());
        Ok(Points { count, keypoints, descriptors, frames, image_size })
    }
}
