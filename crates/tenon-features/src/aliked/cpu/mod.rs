//! ALIKED on the CPU. Its files follow the sections of the paper.

mod describe;
mod detect;
mod encode;
mod picture;
mod score;

use tenon_core::{DType, Exec, Result};

use super::model::Model;
use super::{Features, Lap, Picture, Selection};
use crate::backend::Cpu;

impl Model<Cpu> {
    pub fn extract(&self, exec: &Exec, picture: &Picture, selection: &Selection, lap: Lap) -> Result<Features> {
        let pyramid = self.encode(exec, picture)?;
        lap()?;
        let score_map = self.score_head.score(exec, &pyramid)?;
        lap()?;
        let (keypoints, scores) = detect::detect(exec, &score_map, picture, selection)?;
        lap()?;
        let descriptors = self.descriptor_head.describe(exec, &pyramid, &keypoints)?;
        lap()?;
        let count = keypoints.len();
        Ok(Features {
            keypoints: keypoints.into_array(DType::F32, &[count, 2]),
            scores: scores.into_array(DType::F32, &[count]),
            descriptors: descriptors.into_array(DType::F32, &[count, self.descriptor_head.width]),
        })
    }
}
