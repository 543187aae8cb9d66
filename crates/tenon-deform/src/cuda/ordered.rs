//! The input's gradient in the deterministic mode; see `kernels/deform/backward_ordered.cu`.

use tenon_core::{Layout, Region, Result, Workspace};
use tenon_cuda::params::Divisor;
use tenon_cuda::{Gpu, Launch};

use super::kernels;
use crate::check::Conv;
use crate::params::{BackwardParams, OrderedParams};

#[derive(Clone, Copy, Debug)]
pub struct Ordered {
    heads: Region,
    links: Region,
}

fn image_lists(conv: &Conv) -> usize {
    (conv.shape.input[0] + 1) * (conv.shape.input[1] + 1) * conv.shape.offset_groups
}

impl Ordered {
    /// The workspace for each image of a piece, and for each of its samples.
    pub fn bytes(conv: &Conv) -> [usize; 2] {
        [image_lists(conv) * size_of::<u32>(), 4 * conv.input.dtype.sum_type().size()]
    }

    pub fn reserve(conv: &Conv, images: usize, samples: usize, layout: &mut Layout) -> Result<Self> {
        let [image_bytes, sample_bytes] = Self::bytes(conv);
        Ok(Self { heads: layout.reserve(&[images, image_bytes])?, links: layout.reserve(&[samples, sample_bytes])? })
    }

    /// A thread of the last step takes `vector` channels.
    pub fn run(
        &self,
        conv: &Conv,
        vector: usize,
        gpu: &Gpu,
        workspace: &Workspace,
        piece: &BackwardParams,
    ) -> Result<()> {
        let (shape, tag, images) = (&conv.shape, conv.input.dtype.tag(), piece.images as usize);
        let (lists, pixel_samples) = (images * image_lists(conv), shape.offset_groups * shape.taps());
        let ordered = OrderedParams {
            heads: workspace.pointer(self.heads),
            lists: lists as i64,
            links: workspace.pointer(self.links),
            pixel_samples: Divisor::new(pixel_samples),
        };
        let params = BackwardParams { ordered, ..*piece };
        gpu.launch(&kernels::ORDERED_CLEAR, Launch::striding(lists), &params)?;
        gpu.launch(
            &kernels::ORDERED_LINK.of(tag),
            Launch::striding(piece.conv.pixels as usize * pixel_samples),
            &params,
        )?;
        gpu.launch(&kernels::ORDERED_SORT.of(tag), Launch::striding(lists), &params)?;
        let runs = images * shape.input[0] * shape.input[1] * shape.channels / vector;
        gpu.launch(&kernels::ORDERED_GATHER.of(format_args!("{tag}_{vector}")), Launch::striding(runs), &params)
    }
}
