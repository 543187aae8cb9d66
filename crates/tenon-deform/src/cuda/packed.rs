//! The fused and depthwise routes: pack some images, convolve them, and go on to the next.

use std::ffi::c_void;

use tenon_core::{Result, Tensor, Workspace};
use tenon_cuda::params::{CHUNK_BYTES, Divisor, EpilogueParams, STEP_CHUNKS, Strided, TileParams};
use tenon_cuda::{Gpu, Launch};

use super::kernels::{DEPTHWISE, FUSED_FLOAT, FUSED_HALF, PACK};
use super::params::{ConvParams, PackParams, PlaneParams, WindowParams};
use crate::check::{Conv, Shape};
use crate::plan::{PackedKernel, PackedWork, is_lean};

const THREADS: usize = Launch::THREADS as usize;

/// A warp's pixels are one row of a strip, and a tile is eight such rows.
const STRIP_WIDTH: usize = 16;

pub fn forward(gpu: &Gpu, conv: &Conv, work: &PackedWork, workspace: &Workspace) -> Result<()> {
    let (shape, planes, dtype) = (&conv.shape, &work.planes, conv.input.dtype);
    let (tiles, pack_name, mut weight_blocks) = match &work.kernel {
        PackedKernel::Fused(tiling, regions) => (
            tiling.params(workspace, regions),
            format!("deform_pack_fused_{}", tiling.math.tag()),
            tiling.weight_pack_blocks(),
        ),
        PackedKernel::Depthwise(weights) => (
            TileParams { weights: workspace.address(*weights) as *mut c_void, ..TileParams::default() },
            format!("deform_pack_depthwise_{}", dtype.tag()),
            (planes.slabs * shape.taps() * planes.slab_chunks).div_ceil(THREADS),
        ),
    };
    let plane_blocks = planes.plane_pixels().div_ceil(THREADS);
    let channel_bytes = |tensor: &Tensor| tensor.strides()[1] as i64 * tensor.dtype.size() as i64;
    let step_slabs = STEP_CHUNKS as usize / planes.slab_chunks;

    for first in (0..shape.batch).step_by(work.images) {
        let images = work.images.min(shape.batch - first);
        let pixels = images * shape.image_pixels();
        let from_first = |tensor: Option<&Tensor>| Strided::optional(&tensor.map(|tensor| tensor.skip(first)));
        let params = ConvParams {
            planes: plane_params(shape, work, workspace),
            window: window_params(shape, pixels),
            offset: from_first(Some(&conv.offset)),
            mask: from_first(conv.mask.as_ref()),
            offset_bytes: channel_bytes(&conv.offset),
            mask_bytes: conv.mask.as_ref().map_or(0, channel_bytes),
            mixed_types: conv.mask.iter().chain([&conv.offset]).any(|tensor| tensor.dtype != dtype),
            tiles,
            repeat: Divisor::new(planes.repeat),
            repeat_chunks: ((planes.repeat - 1) * planes.plane_pixels() * planes.slab_chunks) as u32,
            table_steps: (planes.slab_chunks * planes.repeat) as u32,
            step_units: [step_slabs / planes.repeat, step_slabs].map(|units| units as u32),
            runs: (planes.slabs / planes.repeat / shape.groups) as u32,
            offset_group_runs: Divisor::new(planes.slabs / planes.repeat / shape.offset_groups),
            epilogue: EpilogueParams {
                residual: from_first(conv.epilogue.residual.as_ref()),
                ..EpilogueParams::new(&conv.epilogue, &conv.output.skip(first))
            },
        };
        let pack = PackParams {
            conv: params,
            input: from_first(Some(&conv.input)),
            weight: Strided::new(&conv.weight),
            multiplier: Divisor::new(planes.multiplier),
            weight_blocks: weight_blocks as u32,
            planes: (images * planes.slabs) as u32,
            plane_blocks: Divisor::new(plane_blocks),
        };
        gpu.launch(
            &PACK,
            &pack_name,
            Launch::blocks(weight_blocks + (images * planes.slabs).div_ceil(step_slabs) * plane_blocks),
            &pack,
        )?;
        weight_blocks = 0;

        if let PackedKernel::Fused(tiling, _) = &work.kernel {
            let module = if dtype.is_half() { &FUSED_HALF } else { &FUSED_FLOAT };
            let lean = if is_lean(tiling, pixels, &gpu.limits()) { "_lean" } else { "" };
            let name = format!("deform_fused_{}_{}{lean}", tiling.math.tag(), tiling.width);
            gpu.launch(module, &name, tiling.product_launch(&gpu.limits(), pixels), &params)?;
            gpu.launch(module, &format!("deform_merge_{}", dtype.tag()), tiling.merge_launch(pixels), &params)?;
        } else {
            let blocks = (pixels.div_ceil(2) * planes.slab_chunks).div_ceil(THREADS) * planes.slabs;
            gpu.launch(&DEPTHWISE, &format!("deform_depthwise_{}", dtype.tag()), Launch::blocks(blocks), &params)?;
        }
    }
    Ok(())
}

fn plane_params(shape: &Shape, work: &PackedWork, workspace: &Workspace) -> PlaneParams {
    let planes = &work.planes;
    PlaneParams {
        data: workspace.address(work.region) as *mut c_void,
        height: shape.input[0] as u32,
        width: shape.input[1] as u32,
        pitch: Divisor::new(planes.pitch),
        plane_pixels: planes.plane_pixels() as u32,
        pixel_bytes: planes.slab_chunks as u32 * CHUNK_BYTES,
        slab_shift: planes.slab_chunks.ilog2(),
        slabs: Divisor::new(planes.slabs),
        segment_channels: planes.segment_channels as u32,
        segment_slabs: Divisor::new(planes.segment_slabs),
    }
}

fn window_params(shape: &Shape, pixels: usize) -> WindowParams {
    let ([height, width], narrow) = (shape.output, |pair: [usize; 2]| pair.map(|value| value as u32));
    WindowParams {
        pixels: pixels as u32,
        image_pixels: Divisor::new(shape.image_pixels()),
        width: width as u32,
        strip_pixels: Divisor::new(STRIP_WIDTH * height),
        full_strip: Divisor::new(STRIP_WIDTH),
        last_strip: Divisor::new(width % STRIP_WIDTH),
        taps: Divisor::new(shape.taps()),
        kernel_width: Divisor::new(shape.kernel[1]),
        stride: narrow(shape.stride),
        pad: narrow(shape.pad),
        dilation: narrow(shape.dilation),
    }
}
