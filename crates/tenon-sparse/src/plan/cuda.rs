//! A convolution's workspace on a GPU, once its route is chosen.

use tenon_core::{Activation, Exec, Layout, Region, Result, Tensor};
use tenon_cuda::Limits;
use tenon_cuda::params::CHUNK_BYTES;
use tenon_cuda::tiles::{Math, TileRegions, Tiling};

use super::route::{Route, group_chunks, tiling, unpadded_tiling};
use crate::check::Conv;
use crate::cuda::OrderPlan;

/// The kernels take a row's pitch in 32 bits of bytes.
const MAX_PITCH: usize = 1 << 29;

const CHUNK: usize = CHUNK_BYTES as usize;

/// On any route but the direct one.
#[derive(Clone, Copy, Debug)]
pub struct TiledWork {
    pub route: Route,
    pub tiling: Tiling,
    pub regions: TileRegions,
    /// For the features as whole, aligned chunks.
    pub copy: Option<Region>,
    /// For a map that lacks what the route reads.
    pub(crate) order: Option<OrderPlan>,
}

#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "boxing would allocate in every call")]
pub enum ConvPlan {
    /// The output is empty.
    Nothing,
    Tiled(TiledWork),
    /// With the packed weights.
    Direct(Region),
}

impl ConvPlan {
    /// Unless the call allocates its own workspace, that has room for whatever any addresses may need.
    pub fn new(conv: &Conv, exec: &Exec, route: Route, limits: &Limits, layout: &mut Layout) -> Result<Self> {
        let (map, weights, any_addresses) = (&conv.gather.map, &conv.weights, !exec.allocates_workspace());
        // With a number for each order of the packed weights.
        let (tiling, packing) = match (route, Math::of(conv.dtype(), exec.allow_tf32)) {
            _ if conv.gather.output.is_empty() => return Ok(Self::Nothing),
            (Route::Tiled { width, split }, Some(math)) => (tiling(conv, math, width, split), 0),
            (Route::Narrow { width }, Some(math)) => (unpadded_tiling(conv, math, width), 1),
            (Route::Staged { width, .. }, Some(math)) => (unpadded_tiling(conv, math, width), 2),
            _ => {
                let key = [conv.dtype() as usize, weights.groups, weights.group_outputs, 0, 0, 0];
                return layout.keep(&[conv.direct_weight_chunks(), CHUNK], key).map(Self::Direct);
            }
        };
        let copy = (any_addresses || !reads_chunks(conv))
            .then(|| layout.reserve(&[map.input_rows, weights.groups, group_chunks(conv), CHUNK]))
            .transpose()?;
        let sorts = route.gains_from_sorting(conv, tiling.math, limits);
        let lists = matches!(route, Route::Staged { .. }) && (any_addresses || !has_aligned_lists(conv));
        let order = (sorts || lists).then(|| OrderPlan::for_one_call(map, sorts, lists, layout)).transpose()?;
        Ok(Self::Tiled(TiledWork {
            route,
            tiling,
            regions: tiling.keep(layout, map.output_rows, packing)?,
            copy,
            order,
        }))
    }
}

fn has_aligned_rows(tensor: &Tensor) -> bool {
    let [pitch, stride] = tensor.stride_array();
    stride == 1
        && tensor.address().is_multiple_of(CHUNK)
        && (pitch.unsigned_abs() * tensor.dtype.size()).is_multiple_of(CHUNK)
}

fn fills_chunks(conv: &Conv, channels: usize) -> bool {
    (channels * conv.dtype().size()).is_multiple_of(CHUNK)
}

/// Whether the features' chunks are whole, adjacent and aligned.
pub(crate) fn reads_chunks(conv: &Conv) -> bool {
    let features = &conv.gather.features;
    has_aligned_rows(features)
        && usize::try_from(features.strides()[0]).is_ok_and(|pitch| pitch < MAX_PITCH)
        && fills_chunks(conv, conv.weights.group_channels)
}

/// Whether those of the output and the residual are, and the rest of the epilogue is simple.
pub(crate) fn writes_chunks(conv: &Conv) -> bool {
    let (output, epilogue) = (&conv.gather.output, &conv.gather.epilogue);
    has_aligned_rows(output)
        && epilogue.residual.iter().all(has_aligned_rows)
        && fills_chunks(conv, conv.weights.group_outputs)
        && epilogue.per_channel().all(|operand| operand.strides() == [1])
        && !matches!(epilogue.activation, Activation::Selu | Activation::Silu)
}

pub(crate) fn has_aligned_lists(conv: &Conv) -> bool {
    conv.gather.map.sorted && conv.gather.map.memory.address().is_multiple_of(CHUNK)
}

/// Whether the weights are [output channel][tap][chunk] as they lie.
pub(crate) fn has_staged_weights(conv: &Conv) -> bool {
    let w = &conv.weights;
    let taps = w.kernel.into_iter().zip(w.tap_strides).rev();
    let mut axes = [(w.group_channels, w.channel_stride)]
        .into_iter()
        .chain(taps)
        .chain([(w.group_outputs, w.output_stride), (w.groups, w.group_stride)]);
    let dense = axes
        .try_fold(1, |expected, (size, stride)| (size == 1 || stride == expected).then_some(expected * size as isize));
    dense.is_some() && w.origin == 0 && w.tensor.address().is_multiple_of(CHUNK) && fills_chunks(conv, w.group_channels)
}
