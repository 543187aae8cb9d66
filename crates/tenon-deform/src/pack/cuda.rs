use tenon_core::{Result, Workspace};
use tenon_cuda::params::{Divisor, STEP_CHUNKS, Strided};
use tenon_cuda::{Gpu, Launch};

use crate::check::Conv;
use crate::cuda::kernels;
use crate::params::{ColumnParams, ConvParams, PackParams};
use crate::plan::{ColumnWork, PackedKernel, PackedWork};

const THREADS: usize = Launch::THREADS as usize;

/// One launch packs the weights, if asked to, and the planes of `images`, which may be none.
pub fn weights_and_planes(
    gpu: &Gpu,
    conv: &Conv,
    work: &PackedWork,
    params: ConvParams,
    with_weights: bool,
    images: std::ops::Range<usize>,
) -> Result<()> {
    let planes = &work.planes;
    let (kernel, weight_blocks) = match &work.kernel {
        PackedKernel::Fused(tiling, _) => {
            (kernels::PACK.of(format_args!("fused_{}", tiling.math.tag())), tiling.weight_pack_blocks())
        }
        PackedKernel::Depthwise(_) | PackedKernel::Resident(_) => (
            kernels::PACK.of(format_args!("depthwise_{}", conv.input.dtype.tag())),
            (planes.slabs * conv.shape.taps() * planes.slab_chunks).div_ceil(THREADS),
        ),
    };
    let (weight_blocks, plane_blocks) =
        (usize::from(with_weights) * weight_blocks, planes.plane_pixels().div_ceil(THREADS));
    let pack = PackParams {
        conv: params,
        input: Strided::new(&conv.input.skip(images.start)),
        weight: Strided::new(&conv.weight),
        multiplier: Divisor::new(planes.multiplier),
        weight_blocks: weight_blocks as u32,
        planes: (images.len() * planes.slabs) as u32,
        plane_blocks: Divisor::new(plane_blocks),
    };
    let plane_groups = (images.len() * planes.slabs).div_ceil(STEP_CHUNKS as usize / planes.slab_chunks);
    gpu.launch(&kernel, Launch::blocks(weight_blocks + plane_groups * plane_blocks), &pack)
}

/// For the columns route.
pub fn matrix(gpu: &Gpu, conv: &Conv, work: &ColumnWork, workspace: &Workspace) -> Result<()> {
    let params = ColumnParams { weights: workspace.address(work.weights) as _, ..ColumnParams::new(conv) };
    gpu.launch(&kernels::COLUMNS_WEIGHTS.of(conv.input.dtype.tag()), Launch::striding(conv.weight.count()), &params)
}
