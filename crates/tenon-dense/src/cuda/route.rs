//! Which kernel runs a layer.

use tenon_core::{DType, Result};
use tenon_cuda::params::{STAGED_THREADS, TILE_ROWS};
use tenon_cuda::{Gpu, Launch, Limits};

use super::{Layer, Rows, kernels};
use crate::params::{DIRECT_ROWS, LINEAR_RING_BYTES, LayerParams};

const BLOCK_WARPS: usize = Launch::THREADS as usize / 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    /// `kernels/dense/direct.cu`.
    Direct { shares_steps: bool },
    /// `kernels/dense/linear.cu`. `plain` does without the tensor cores.
    Linear { width: usize, plain: bool },
}

impl Route {
    /// Those that can run a layer.
    pub fn all(layer: &Layer, dtype: DType, limits: &Limits) -> impl Iterator<Item = Self> + use<> {
        let other = if dtype == DType::F32 {
            Self::Linear { width: 64, plain: true }
        } else {
            Self::Linear { width: 128, plain: false }
        };
        let linear = Self::linear_serves(layer, limits).then_some([Self::Linear { width: 64, plain: false }, other]);
        [false, true].map(|shares_steps| Self::Direct { shares_steps }).into_iter().chain(linear.into_iter().flatten())
    }

    fn linear_serves(layer: &Layer, limits: &Limits) -> bool {
        limits.image_arch >= 80 && layer.kernel == 1
    }

    pub fn choose(layer: &Layer, input: &Rows, limits: &Limits) -> Self {
        let tiles = |rows: u32, width: usize| input.count().div_ceil(rows as usize) * layer.outputs.div_ceil(width);
        let (is_half, multiprocessors) = (input.dtype() == DType::F16, limits.multiprocessors);
        let is_large = layer.outputs.min(layer.inputs) >= 64 && 3 * tiles(TILE_ROWS, 64) >= multiprocessors;
        if Self::linear_serves(layer, limits) && is_large {
            let is_wide = is_half && layer.outputs >= 128 && tiles(TILE_ROWS, 128) >= 2 * multiprocessors;
            return Self::Linear { width: if is_wide { 128 } else { 64 }, plain: !is_half && limits.has_slow_tf32 };
        }
        let row_bytes = layer.kernel * layer.kernel * layer.inputs * input.dtype().size();
        Self::Direct { shares_steps: tiles(DIRECT_ROWS, 32) < 4 * multiprocessors && row_bytes >= 256 }
    }

    pub(super) fn launch(self, gpu: &Gpu, dtype: DType, params: LayerParams) -> Result<()> {
        let blocks = |rows: usize, width: usize| {
            [(params.input.count as usize).div_ceil(rows), (params.outputs as usize).div_ceil(width), 1]
        };
        match self {
            Self::Direct { shares_steps } => {
                let (width, tiles) =
                    (if params.outputs <= 16 { 16 } else { 32 }, if shares_steps { 1 } else { BLOCK_WARPS });
                let launch = Launch {
                    blocks: blocks(tiles * DIRECT_ROWS as usize, width),
                    shared_bytes: usize::from(shares_steps) * Launch::THREADS as usize * width * size_of::<f32>(),
                    ..Launch::blocks(1)
                };
                let kernel = kernels::DIRECT.of(format_args!("{}_{width}", dtype.tag()));
                gpu.launch(&kernel, launch, &LayerParams { shares_steps, ..params })
            }
            Self::Linear { width, plain } => {
                let launch = Launch {
                    blocks: blocks(TILE_ROWS as usize, width),
                    threads: STAGED_THREADS,
                    shared_bytes: LINEAR_RING_BYTES as usize,
                    clustered: false,
                };
                let math = if plain { "fma32" } else { dtype.tag() };
                gpu.launch(&kernels::LINEAR.of(format_args!("{math}_{width}")), launch, &params)
            }
        }
    }
}
