//! ALIKED (Zhao et al., 2023). The paper's feature map, of every pixel and channel, is never built: scores are
//! summed level by level, and descriptors read the levels where they need them.

mod describe;
mod detect;
mod encode;
mod picture;
mod score;

use tenon_core::cpu::Isa;
use tenon_core::{DType, Exec, Result, supported};
use tenon_runtime::Array;

use crate::checkpoint;
use describe::DescriptorHead;
pub use detect::Selection;
use encode::Encoder;
pub use picture::Picture;
use score::ScoreHead;

const LEVELS: usize = 4;
/// How many pixels of the picture one of each level spans. The picture is padded to a multiple of the last.
const STEPS: [usize; LEVELS] = [1, 2, 8, 32];

/// What the width of a level is a multiple of.
const fn width_step(level: usize) -> usize {
    STEPS[LEVELS - 1] / STEPS[level]
}

pub struct Aliked {
    encoder: Encoder,
    score_head: ScoreHead,
    descriptor_head: DescriptorHead,
}

pub struct Features {
    pub keypoints: Array,
    pub scores: Array,
    pub descriptors: Array,
}

impl Aliked {
    pub fn load(file: Vec<u8>, isa: Isa) -> Result<Self> {
        const ANCHOR: &str = "desc_head.agg_weights";
        checkpoint::open(file, "ALIKED", ANCHOR, |weights| {
            let [samples, width, _] = weights.sizes(ANCHOR)?;
            supported!(width % 32 == 0, "'{ANCHOR}' has {width} channels; they must be a multiple of 32");
            Ok(Self {
                encoder: Encoder::new(weights, isa, width / LEVELS)?,
                score_head: ScoreHead::new(weights, isa, width / LEVELS)?,
                descriptor_head: DescriptorHead::new(weights, isa, samples, width)?,
            })
        })
    }

    pub fn extract(&self, exec: &Exec, picture: &Picture, selection: &Selection) -> Result<Features> {
        let pyramid = self.encoder.encode(exec, picture)?;
        let score_map = self.score_head.score(exec, &pyramid)?;
        let (keypoints, scores) = detect::detect(exec, &score_map, picture, selection)?;
        let descriptors = self.descriptor_head.describe(exec, &pyramid, &keypoints)?;
        let count = keypoints.len();
        Ok(Features {
            keypoints: keypoints.into_array(DType::F32, &[count, 2]),
            scores: scores.into_array(DType::F32, &[count]),
            descriptors: descriptors.into_array(DType::F32, &[count, self.descriptor_head.width]),
        })
    }
}
