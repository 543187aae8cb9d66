//! The parameters of ALIKED's and LightGlue's own kernels. Kernels see this file as `features_params.h`.

use std::ffi::c_void;

use bytemuck::{Pod, Zeroable};
use tenon_cuda::params::{AnyFloats, Divisor, Strided};

pub const LEVELS: usize = 4;
/// Of the window in which a keypoint is the maximum.
pub const DETECTOR_RADIUS: usize = 2;
/// The pixels of one block.
pub const SCORE_TILE_WIDTH: usize = 32;
pub const SCORE_TILE_HEIGHT: usize = 16;
pub const MAXIMA_TILE: usize = 32;
/// Scores are summed in fixed point, so that their mean does not depend on the order.
#[expect(dead_code, reason = "only kernels read it")]
pub const SCORE_UNITS: u32 = 1 << 26;
/// The bits of a float32 from 0 to 1 fit this many.
pub const RANK_BITS: u32 = 30;

/// See `aliked::Frame`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct FrameParams {
    pub size: [u32; 2],
    pub padded: [u32; 2],
    pub origin: [u32; 2],
}

/// See `aliked::Selection`. A negative threshold means the mean score.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Rule {
    pub threshold: f32,
    pub most: u32,
    pub is_top_k: u32,
}

/// What one extraction keeps on the device, and reports at its end. It starts as zeros.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Detection {
    pub total_score: u64,
    pub rule: Rule,
    pub has_one_above: u32,
    /// The maxima that the rule allows, and the keypoints that were kept of them.
    pub found: u32,
    pub count: i32,
    /// The bits of a pixel's value that is out of range.
    pub stray: u32,
    pub has_overflowed: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PictureParams {
    pub frame: FrameParams,
    pub image: AnyFloats,
    pub colours: [u32; 3],
    pub range: [f32; 2],
    pub mask: AnyFloats,
    pub rule: Rule,
    /// Eight channels for each padded pixel, and a byte for each real one.
    pub padded: *mut c_void,
    pub allowed: *mut u8,
    pub detection: *mut Detection,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PyramidParams {
    pub frame: FrameParams,
    pub levels: [*mut c_void; LEVELS],
    /// One pixel of a level spans two to this power of the picture's.
    pub shifts: [u32; LEVELS],
    /// From the padded picture's first row or column to its last.
    pub steps: [Divisor; 2],
    pub channels: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ScoreParams {
    /// Float32, with eight channels.
    pub shares: PyramidParams,
    pub detection: *mut Detection,
    pub scores: *mut f32,
    /// The weights from 8 channels to 4, from 4 to 4, and from 4 to 1.
    pub first: [f32; 288],
    pub second: [f32; 144],
    pub last: [f32; 36],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct DetectParams {
    pub frame: FrameParams,
    pub detection: *mut Detection,
    /// One for each pixel.
    pub allowed: *const u8,
    pub scores: *const f32,
    pub maxima: *mut f32,
    pub keys: *mut u64,
    pub order: *const u32,
    pub capacity: u32,
    pub keypoints: *mut f32,
    pub keypoint_scores: *mut f32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct DescribeParams {
    pub pyramid: PyramidParams,
    pub detection: *mut Detection,
    pub keypoints: *const f32,
    pub shifts: Strided,
    pub samples: u32,
    pub vectors: *mut c_void,
}

/// What one match keeps on the device, and reports at its end. It starts as zeros. Pairs are the two sides.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Progress {
    /// The points of the next layer; those of this one, if it is the last; and those of the last.
    pub active: [i32; 2],
    pub finishing: [i32; 2],
    pub finished: [i32; 2],
    /// Of both sides, at the start.
    pub points: u32,
    pub threshold: f32,
    pub image_sizes: [[f32; 2]; 2],
    pub layers: u32,
    pub matches: u32,
    /// For each of `SideParams::fields`: 0, or the complement of the first row that is not finite.
    pub bad_rows: [[u32; 4]; 2],
    /// Of the descriptors.
    pub squares: [f32; 2],
    pub non_zero_rows: [u32; 2],
    pub has_overflowed: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SideParams {
    /// The descriptors, keypoints, scales and orientations.
    pub fields: [AnyFloats; 4],
    pub count: u32,
    /// Zeros if it is unknown.
    pub image_size: [f32; 2],
}

/// Here and below, each side has `capacity` rows of every array.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PointsParams {
    pub sides: [SideParams; 2],
    pub capacity: u32,
    pub threshold: f32,
    pub progress: *mut Progress,
    pub width: u32,
    pub padded_width: u32,
    pub descriptors: Strided,
    /// [angles][coordinates].
    pub frequencies: *const f32,
    pub angles: u32,
    pub coordinates: u32,
    pub turns: *mut f32,
    pub origins: *mut i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Classifier {
    pub weights: *const f32,
    pub bias: *const f32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct AdaptParams {
    pub progress: *mut Progress,
    pub capacity: u32,
    pub width: u32,
    pub layer: u32,
    pub is_last: bool,
    pub states: Strided,
    pub matchability: Classifier,
    /// Null without the early exit.
    pub confidence: Classifier,
    pub bar: f32,
    pub least_matchability: f32,
    pub depth_confidence: f32,
    /// Of matchability.
    pub logits: *mut f32,
    pub marks: *mut u8,
    pub origins: *mut i32,
    /// Null without pruning: each kept point's row before it.
    pub sources: *mut u32,
    pub next_states: Strided,
}

/// A point's match, or -1.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Choice {
    pub partner: i32,
    pub score: f32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct AssignParams {
    pub progress: *mut Progress,
    pub capacity: u32,
    pub width: u32,
    pub projected: *const c_void,
    /// At first the logits of matchability.
    pub own: *mut f32,
    pub shares: u32,
    pub parts: *mut c_void,
    pub choices: *mut Choice,
    pub origins: *const i32,
    pub pairs: *mut i32,
    pub scores: *mut f32,
}
