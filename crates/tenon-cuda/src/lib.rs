//! The CUDA driver, kernel loading and launching, and cuBLAS, as a guest in someone else's process.

mod context;
mod cublas;
mod device;
mod driver;
mod gpu;
mod kernel;
pub mod loader;
mod module;
pub mod params;
pub mod product;
mod queue;
pub mod sort;
pub mod tiles;
pub mod weight_gradient;

pub use context::{Context, Stream};
pub use device::{Limits, best_image, count};
pub use driver::explain;
pub use gpu::{Gpu, OnGpu};
pub use kernel::{Family, Kernel, Launch};
pub use module::{Image, Module};

/// The CUDA release that the kernels were built with, and nvcc's names for their targets. Without nvcc, 0 and none.
pub fn build() -> (i32, &'static str) {
    (kernels::BUILD.cuda_major, kernels::BUILD.targets)
}

mod kernels {
    use crate::device::Build;
    use crate::{Family, Image, Kernel, Module};

    pub static BUILD: Build = Build { cuda_major: CUDA_MAJOR, targets: env!("TENON_TARGETS") };

    include!(concat!(env!("OUT_DIR"), "/kernels.rs"));
}
