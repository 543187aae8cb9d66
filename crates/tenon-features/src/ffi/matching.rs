use tenon_core::abi::*;
use tenon_core::ffi::{read_handle, read_struct};
use tenon_core::{Tensor, growable, require, supported};
use tenon_runtime::export::with_handles;

use super::tenon_features_lightglue;
use crate::lightglue::Rules;

/// Run every layer, however confident an earlier one is.
pub const TENON_FEATURES_NO_EARLY_EXIT: u64 = 1;
/// Keep every point to the end, however unlikely to match.
pub const TENON_FEATURES_NO_PRUNING: u64 = 2;

/// One image's points, from any source. The tensors are of any float type, and have any strides.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_features_points {
    /// `sizeof(tenon_features_points)`.
    pub struct_size: usize,
    /// [N, 2], as (x, y) in pixels. N is at most 2^16.
    pub keypoints: *const tenon_tensor,
    /// [N, the width that the weights were trained on].
    pub descriptors: *const tenon_tensor,
    /// [N], in pixels. Only SIFT's weights read it.
    pub scales: *const tenon_tensor,
    /// [N], in radians. Only SIFT's weights read it.
    pub orientations: *const tenon_tensor,
    /// (width, height). Zeros mean the extent of the keypoints.
    pub image_size: [f64; 2],
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_features_match_args {
    /// `sizeof(tenon_features_match_args)`.
    pub struct_size: usize,
    /// The matcher.
    pub model: *const tenon_features_lightglue,
    /// The first image's points.
    pub a: *const tenon_features_points,
    /// The second image's points.
    pub b: *const tenon_features_points,
    /// The probability that a match must pass. 0 means 0.1, and a negative value keeps every mutual pair.
    pub threshold: f64,
    /// `TENON_FEATURES_NO_EARLY_EXIT` and `TENON_FEATURES_NO_PRUNING`.
    pub flags: u64,
    /// Written: int32 [M, 2], a row of `a` and a row of `b`, in the order of the first.
    pub pairs: *mut *mut tenon_array,
    /// Written: float32 [M], each pair's probability.
    pub scores: *mut *mut tenon_array,
    /// Optional, written: how many layers ran.
    pub layers: *mut i64,
}

growable!(tenon_features_points => 56, tenon_features_match_args => 72);

/// Matches two images' points. It needs an allocator.
pub unsafe extern "C" fn tenon_features_match(
    exec: *const tenon_exec,
    args: *const tenon_features_match_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        with_handles("lightglue", exec, args, error, |exec, args| {
            let (model, threshold, flags) = (&read_handle("model", args.model)?.model, args.threshold, args.flags);
            let known = TENON_FEATURES_NO_EARLY_EXIT | TENON_FEATURES_NO_PRUNING;
            supported!(flags <= known, "args.flags is {flags:#x}, which has unknown bits");
            require!(threshold <= 1.0, "threshold is {threshold}; a probability is at most 1");
            require!(!args.pairs.is_null() && !args.scores.is_null(), "pairs or scores is null");
            let points = |raw, [side, keypoints, descriptors, scales, orientations]: [&'static str; 5]| {
                let raw: tenon_features_points = read_struct(side, raw)?;
                model.check(
                    exec,
                    Tensor::read(keypoints, raw.keypoints)?,
                    Tensor::read(descriptors, raw.descriptors)?,
                    [
                        Tensor::read_optional(scales, raw.scales)?,
                        Tensor::read_optional(orientations, raw.orientations)?,
                    ],
                    raw.image_size,
                )
            };
            let sides = [
                points(args.a, ["a", "a.keypoints", "a.descriptors", "a.scales", "a.orientations"])?,
                points(args.b, ["b", "b.keypoints", "b.descriptors", "b.scales", "b.orientations"])?,
            ];
            let rules = Rules {
                early_exit: flags & TENON_FEATURES_NO_EARLY_EXIT == 0,
                pruning: flags & TENON_FEATURES_NO_PRUNING == 0,
                threshold: if threshold == 0.0 { 0.1 } else { threshold as f32 },
            };
            let matches = model.match_points(exec, &sides, &rules)?;
            for (target, array) in [args.pairs, args.scores].into_iter().zip([matches.pairs, matches.scores]) {
                target.write_unaligned(array.export());
            }
            if !args.layers.is_null() {
                args.layers.write_unaligned(matches.layers as i64);
            }
            Ok(())
        })
    }
}
