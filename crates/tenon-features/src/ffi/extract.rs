use tenon_core::abi::*;
use tenon_core::ffi::read_handle;
use tenon_core::{Tensor, growable, require, supported};
use tenon_runtime::export::with_handles;

use super::tenon_features_aliked;
use crate::aliked::{Picture, Selection};

/// The image's channels are blue, green and red, as OpenCV has them.
pub const TENON_FEATURES_BGR: u64 = 1;

/// What one extraction takes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct tenon_features_costs {
    /// Of the encoder, the scores, the keypoints and the descriptors.
    pub milliseconds: [f64; 4],
    /// The most that it holds at once, apart from the weights.
    pub peak_bytes: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_features_extract_args {
    /// `sizeof(tenon_features_extract_args)`.
    pub struct_size: usize,
    /// The extractor.
    pub model: *const tenon_features_aliked,
    /// [H, W], or [H, W, C] with 1, 3 or 4 channels, of which a fourth is ignored. uint8, or of a float type from 0 to 1.
    /// It may have any strides.
    pub image: *const tenon_tensor,
    /// Optional uint8 [H, W] or [H, W, 1]. No keypoint is kept where it is 0.
    pub mask: *const tenon_tensor,
    /// The score that a keypoint must pass. 0 means 0.2. If it is negative, or none passes, the mean score takes its place.
    pub threshold: f64,
    /// Past this many, only the best are kept, best first; fewer come in row-major order. 0 means 5000.
    pub max_keypoints: i64,
    /// If not 0, it replaces the last two: the best maxima, however weak, best first.
    pub top_k: i64,
    /// `TENON_FEATURES_BGR`, or 0.
    pub flags: u64,
    /// Written: float32 [N, 2], as (x, y) from the centre of the first pixel.
    pub keypoints: *mut *mut tenon_array,
    /// Written: float32 [N].
    pub scores: *mut *mut tenon_array,
    /// Written: float32 [N, 128], or [N, 64] from t16, each of length 1.
    pub descriptors: *mut *mut tenon_array,
    /// Optional, written. For this the image is run once more, with a wait after each stage.
    pub costs: *mut tenon_features_costs,
}

growable!(tenon_features_extract_args => 96);

/// Finds an image's keypoints and describes them. It needs an allocator.
pub unsafe extern "C" fn tenon_features_extract(
    exec: *const tenon_exec,
    args: *const tenon_features_extract_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        with_handles("aliked", exec, args, error, |exec, args| {
            let tenon_features_extract_args { threshold, max_keypoints, top_k, flags, .. } = args;
            let model = &read_handle("model", args.model)?.model;
            supported!(flags <= TENON_FEATURES_BGR, "args.flags is {flags:#x}, which has unknown bits");
            require!(threshold <= 1.0, "threshold is {threshold}; scores are at most 1");
            require!(max_keypoints >= 0, "max_keypoints is {max_keypoints}; it cannot be negative");
            require!(top_k >= 0, "top_k is {top_k}; it cannot be negative");
            let targets = [args.keypoints, args.scores, args.descriptors];
            require!(!targets.iter().any(|target| target.is_null()), "keypoints, scores or descriptors is null");
            let selection = match top_k {
                0 => Selection::Above {
                    threshold: (threshold >= 0.0).then_some(if threshold == 0.0 { 0.2 } else { threshold as f32 }),
                    most: if max_keypoints == 0 { 5000 } else { max_keypoints as usize },
                },
                _ => Selection::Best(top_k as usize),
            };
            let (image, mask) = (Tensor::read("image", args.image)?, Tensor::read_optional("mask", args.mask)?);
            let picture = Picture::check(exec, model.device(), image, flags != 0, mask)?;
            let found = model.extract(exec, &picture, &selection)?;
            if !args.costs.is_null() {
                let (times, bytes) = model.costs(exec, &picture, &selection)?;
                let milliseconds = std::array::from_fn(|stage| times[stage]);
                args.costs.write_unaligned(tenon_features_costs { milliseconds, peak_bytes: bytes as u64 });
            }
            for (target, array) in targets.into_iter().zip([found.keypoints, found.scores, found.descriptors]) {
                target.write_unaligned(array.export());
            }
            Ok(())
        })
    }
}
