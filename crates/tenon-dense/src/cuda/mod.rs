//! The plain layers on a GPU, in float32 or float16. They launch at once, on memory that is the model's own.

mod attention;
mod layer;
mod route;
mod rows;

use tenon_core::Result;
use tenon_cuda::{Gpu, Launch};
use tenon_runtime::{Array, Queue};

use crate::params::*;
pub use attention::{AttentionBlock, HEAD_WIDTHS};
pub use layer::{Finish, Layer, Rotation};
pub use route::Route;
pub use rows::Rows;

pub mod kernels {
    #[allow(unused_imports)]
    use tenon_cuda::{Family, Image, Kernel, Module};
    include!(concat!(env!("OUT_DIR"), "/kernels.rs"));
}

/// Where a model's layers launch and allocate.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub gpu: &'a Gpu<'a>,
    pub queue: &'a Queue,
}

impl Pass<'_> {
    /// The mean of each square of `side`, which divides both sizes.
    pub fn pooled(self, image: &Rows, side: usize) -> Result<Rows> {
        let output = Rows::new(self.queue, image.dtype(), image.sizes.map(|size| size / side), image.channels)?;
        let params = PoolParams {
            input: image.params(),
            output: output.params(),
            channels: image.channels as u32,
            side: side as u32,
        };
        let launch = Launch::striding(output.count() * image.channels * image.dtype().size() / 16);
        self.gpu.launch(&kernels::POOL.of(image.dtype().tag()), launch, &params).map(|()| output)
    }

    /// In place. `scale` and `shift` are float32.
    pub fn layer_norm_gelu(self, rows: &Rows, scale: &Array, shift: &Array) -> Result<()> {
        let (scale, shift) = (scale.address() as _, shift.address() as _);
        let params = NormParams { rows: rows.params(), channels: rows.channels as u32, scale, shift };
        self.gpu.launch(&kernels::NORM.of(rows.dtype().tag()), Launch::striding(32 * rows.count()), &params)
    }
}
