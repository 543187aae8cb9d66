//! The fused and depthwise routes: pack some images, convolve them, and go on to the next.

use std::ffi::c_void;
use std::ops::Range;

use tenon_core::{Result, Tensor, Workspace};
use tenon_cuda::params::{CHUNK_BYTES, Divisor, EpilogueParams, STEP_CHUNKS, Strided, TileParams};
use tenon_cuda::{Gpu, Launch};

use super::kernels;
use crate::check::{Conv, Shape};
use crate::pack::cuda::weights_and_planes;
use crate::params::{ConvParams, PlaneParams, RESIDENT_THREADS, ResidentParams, WindowParams};
use crate::plan::{FusedForm, PackedKernel, PackedWork, Planes};

const THREADS: usize = Launch::THREADS as usize;

/// A tile is eight rows of a strip of the image.
const STRIP_WIDTH: usize = 16;

pub fn pack(gpu: &Gpu, conv: &Conv, work: &PackedWork, workspace: &Workspace) -> Result<()> {
    weights_and_planes(gpu, conv, work, conv_params(conv, work, workspace, 0, 0), true, 0..0)
}

pub fn forward(gpu: &Gpu, conv: &Conv, work: &PackedWork, workspace: &Workspace) -> Result<()> {
    let (shape, planes, dtype) = (&conv.shape, &work.planes, conv.input.dtype);
    for first in (0..shape.batch).step_by(work.images) {
        let images = first..shape.batch.min(first + work.images);
        let pixels = images.len() * shape.image_pixels();
        let params = conv_params(conv, work, workspace, first, pixels);
        let is_resident = matches!(work.kernel, PackedKernel::Resident(_));
        let packed_images = if is_resident { 0..0 } else { images.clone() };
        weights_and_planes(gpu, conv, work, params, first == 0 && !workspace.is_packed(), packed_images)?;

        if let PackedKernel::Fused(tiling, _) = &work.kernel {
            let form = FusedForm::of(tiling, pixels, &gpu.limits());
            let suffix = if form == FusedForm::Crowded { "_crowded" } else { "" };
            let kernel = kernels::FUSED.of(format_args!("{}_{}{suffix}", tiling.math.tag(), tiling.width));
            gpu.launch(&kernel, form.launch(tiling, pixels, &gpu.limits()), &params)?;
            gpu.launch(&kernels::MERGE.of(dtype.tag()), tiling.merge_launch(pixels), &params)?;
        } else if is_resident {
            run_resident(gpu, conv, planes, params, images)?;
        } else {
            let blocks = (pixels.div_ceil(2) * planes.slab_chunks).div_ceil(THREADS) * planes.slabs;
            gpu.launch(&kernels::DEPTHWISE.of(dtype.tag()), Launch::blocks(blocks), &params)?;
        }
    }
    Ok(())
}

fn run_resident(gpu: &Gpu, conv: &Conv, planes: &Planes, params: ConvParams, images: Range<usize>) -> Result<()> {
    let (shape, pixels) = (&conv.shape, conv.shape.image_pixels());
    let launch = Launch {
        threads: pixels.div_ceil(pixels.div_ceil(RESIDENT_THREADS as usize)).next_multiple_of(32) as u32,
        shared_bytes: planes.shared_bytes(shape),
        ..Launch::blocks(images.len() * planes.slabs)
    };
    let params = ResidentParams {
        // With no cache to please, whole rows are best for the offsets and the output.
        conv: ConvParams { window: window_params(shape, images.len() * pixels, shape.output[1]), ..params },
        input: Strided::new(&conv.input.skip(images.start)),
    };
    gpu.launch(&kernels::RESIDENT.of(conv.input.dtype.tag()), launch, &params)
}

/// For `pixels` from the image `first` on.
fn conv_params(conv: &Conv, work: &PackedWork, workspace: &Workspace, first: usize, pixels: usize) -> ConvParams {
    let (shape, planes, dtype) = (&conv.shape, &work.planes, conv.input.dtype);
    let tiles = match &work.kernel {
        PackedKernel::Fused(tiling, regions) => tiling.params(workspace, regions),
        PackedKernel::Depthwise(weights) | PackedKernel::Resident(weights) => {
            TileParams { weights: workspace.pointer(*weights), ..TileParams::default() }
        }
    };
    let channel_bytes = |tensor: &Tensor| tensor.strides()[1] as i64 * tensor.dtype.size() as i64;
    let from_first = |tensor: Option<&Tensor>| Strided::optional(&tensor.map(|tensor| tensor.skip(first)));
    let step_slabs = STEP_CHUNKS as usize / planes.slab_chunks;
    ConvParams {
        planes: plane_params(shape, work, workspace),
        window: window_params(shape, pixels, STRIP_WIDTH),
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
    }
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

fn window_params(shape: &Shape, pixels: usize, strip_width: usize) -> WindowParams {
    let ([height, width], narrow) = (shape.output, |pair: [usize; 2]| pair.map(|value| value as u32));
    // A warp's pixels would span many rows of a narrow strip, and its tiles would finish last. So it joins its neighbour.
    let full_strips = width.saturating_sub(strip_width.div_ceil(2)) / strip_width;
    WindowParams {
        pixels: pixels as u32,
        image_pixels: Divisor::new(shape.image_pixels()),
        full_strips: full_strips as u32,
        strip_pixels: Divisor::new(strip_width * height),
        full_strip: Divisor::new(strip_width),
        last_strip: Divisor::new(width - full_strips * strip_width),
        taps: Divisor::new(shape.taps()),
        kernel_width: Divisor::new(shape.kernel[1]),
        stride: narrow(shape.stride),
        pad: narrow(shape.pad),
        dilation: narrow(shape.dilation),
    }
}
