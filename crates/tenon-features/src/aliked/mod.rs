//! ALIKED (Zhao et al., 2023). The paper's feature map, of every pixel and channel, is never built: scores are
//! summed level by level, and descriptors read the levels where they need them.

mod cpu;
mod cuda;
mod model;
mod picture;

use std::time::Instant;

use tenon_core::{Device, Exec, Result};
use tenon_runtime::arena::{Arena, place};
use tenon_runtime::{Array, Queue};

use crate::backend::{Cpu, Target};
use crate::params::LEVELS;
use model::Model;
pub use picture::Picture;

/// How many pixels of the picture one of each level spans. The picture is padded to a multiple of the last.
const STEPS: [usize; LEVELS] = [1, 2, 8, 32];

/// The farthest that a learnt offset may reach in a map of this size.
fn offset_limit([height, width]: [usize; 2]) -> f32 {
    height.max(width) as f32 / 4.0
}

pub enum Selection {
    /// In row-major order; or the best `most`, best first, if there are more. Without a threshold, or if no maximum
    /// passes it, the mean score takes its place.
    Above { threshold: Option<f32>, most: usize },
    /// Best first.
    Best(usize),
}

pub struct Features {
    pub keypoints: Array,
    pub scores: Array,
    pub descriptors: Array,
}

/// Is called after the encoder, the scores, the keypoints and the descriptors.
type Lap<'a> = &'a mut dyn FnMut() -> Result<()>;

pub enum Aliked {
    Cpu(Box<Model<Cpu>>),
    Cuda(Box<cuda::Extractor>),
}

impl Aliked {
    pub fn load(file: Vec<u8>, target: &Target) -> Result<Self> {
        Ok(match target {
            Target::Cpu(on) => Self::Cpu(Model::load(file, on)?.into()),
            Target::Cuda(on) => Self::Cuda(cuda::Extractor::new(Model::load(file, on)?, on)?.into()),
        })
    }

    pub fn device(&self) -> Device {
        match self {
            Self::Cpu(_) => Device::Cpu,
            Self::Cuda(extractor) => extractor.replays.device(),
        }
    }

    pub fn extract(&self, exec: &Exec, picture: &Picture, selection: &Selection) -> Result<Features> {
        match self {
            Self::Cpu(model) => model.extract(exec, picture, selection, &mut || Ok(())),
            Self::Cuda(extractor) => extractor.extract(exec, picture, selection),
        }
    }

    /// Each stage's milliseconds, and the bytes that an extraction holds at once. It waits after each stage.
    pub fn costs(&self, exec: &Exec, picture: &Picture, selection: &Selection) -> Result<(Vec<f64>, usize)> {
        let queue = Queue::new(exec, self.device())?;
        let (mut times, mut since) = (Vec::new(), Instant::now());
        let lap = &mut || {
            queue.synchronize()?;
            times.push(1e3 * std::mem::replace(&mut since, Instant::now()).elapsed().as_secs_f64());
            Ok(())
        };
        let requests = Arena::rehearse(exec, self.device(), |lent, _| match self {
            Self::Cpu(model) => model.extract(lent, picture, selection, lap).map(drop),
            Self::Cuda(extractor) => extractor.run_in_stages(lent, picture, selection, lap),
        })?;
        Ok((times, place(&requests).1))
    }
}
