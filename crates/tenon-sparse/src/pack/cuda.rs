use tenon_core::Result;
use tenon_cuda::params::{BLOCK_THREADS, Strided, WeightParams};
use tenon_cuda::{Gpu, Launch};

use crate::check::Conv;
use crate::cuda::kernels;
use crate::params::{ConvParams, PackParams};
use crate::plan::{Route, TiledWork};

fn params(conv: &Conv, params: ConvParams, weight_blocks: usize) -> PackParams {
    let mut weight = WeightParams::new(&conv.weights);
    if conv.weights.is_channelwise() {
        // The direct kernels take such a layer as one group.
        weight.values.strides[1] = weight.values.strides[0];
    }
    let loose_features = Strided::new(&conv.gather.features);
    PackParams { conv: params, weight, weight_blocks: weight_blocks as u32, loose_features }
}

pub fn for_direct(gpu: &Gpu, conv: &Conv, of: ConvParams) -> Result<()> {
    let kernel = kernels::PACK.of(format_args!("direct_{}", conv.dtype().tag()));
    gpu.launch(&kernel, Launch::striding(conv.direct_weight_chunks()), &params(conv, of, 0))
}

/// One launch packs the weights, if asked to, and copies `feature_chunks` of the features.
pub fn for_tiles(
    gpu: &Gpu,
    conv: &Conv,
    work: &TiledWork,
    of: ConvParams,
    with_weights: bool,
    feature_chunks: usize,
) -> Result<()> {
    let (tiling, math) = (&work.tiling, work.tiling.math.tag());
    let (route, tag, weight_blocks) = match work.route {
        Route::Staged { .. } => ("staged", conv.dtype().tag(), Launch::striding(tiling.weight_chunks()).blocks[0]),
        Route::Narrow { .. } => ("narrow", math, tiling.weight_chunks().div_ceil(BLOCK_THREADS as usize)),
        _ => ("tiled", math, tiling.weight_pack_blocks()),
    };
    let weight_blocks = usize::from(with_weights) * weight_blocks;
    let launch = Launch::blocks(weight_blocks + Launch::striding(feature_chunks).blocks[0]);
    let kernel = kernels::PACK.of(format_args!("{route}_{tag}"));
    gpu.launch(&kernel, launch, &params(conv, of, weight_blocks))
}
