//! LightGlue (Lindenberger et al., 2023): layers of self- and cross-attention, which stop once they are confident and
//! drop the points that cannot match, and then an assignment.

mod cpu;
mod cuda;
mod model;
mod points;

use tenon_core::{Device, Exec, Result};
use tenon_runtime::Array;

use crate::backend::{Cpu, Target};
use crate::checkpoint::{self, Checkpoint};
use crate::replay::Replays;
use model::{ANCHOR, Model, Sizes};
pub use points::Points;

/// It stops once more than this share of the points is confident.
const DEPTH_CONFIDENCE: f32 = 0.95;
/// A confident point that is less matchable than this is dropped.
const LEAST_MATCHABILITY: f32 = 0.01;

pub struct Rules {
    pub early_exit: bool,
    pub pruning: bool,
    pub threshold: f32,
}

pub struct Matched {
    pub pairs: Array,
    pub scores: Array,
    /// How many ran.
    pub layers: usize,
}

pub enum LightGlue {
    Cpu(Model<Cpu>),
    Cuda(Replays<cuda::Network>),
}

impl LightGlue {
    pub fn load(file: Vec<u8>, target: &Target) -> Result<Self> {
        checkpoint::open(file, "LightGlue", ANCHOR, |file| Self::new(file, target))
    }

    pub fn new(file: &Checkpoint, target: &Target) -> Result<Self> {
        Ok(match target {
            Target::Cpu(on) => Self::Cpu(Model::new(file, on)?),
            Target::Cuda(on) => {
                Self::Cuda(Replays::new(cuda::Network::new(Model::new(file, on)?, on.dtype)?, on.ordinal))
            }
        })
    }

    fn device(&self) -> Device {
        match self {
            Self::Cpu(_) => Device::Cpu,
            Self::Cuda(replays) => replays.device(),
        }
    }

    fn sizes(&self) -> Sizes {
        match self {
            Self::Cpu(model) => model.sizes,
            Self::Cuda(replays) => replays.model.model.sizes,
        }
    }

    pub fn match_points(&self, exec: &Exec, sides: &[Points; 2], rules: &Rules) -> Result<Matched> {
        match self {
            Self::Cpu(model) => model.match_points(exec, sides, rules),
            Self::Cuda(replays) => cuda::match_points(replays, exec, sides, rules),
        }
    }
}
