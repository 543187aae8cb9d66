//! The CUDA driver, kernel loading and launching, and cuBLAS, as a guest in someone else's process.

mod cublas;
mod device;
mod driver;
mod gpu;
pub mod loader;
mod module;
pub mod operation;
pub mod params;
pub mod product;
pub mod self_test;
pub mod tiles;
pub mod weight_gradient;

pub use device::{Limits, best_image};
pub use driver::explain;
pub use gpu::{Gpu, Launch};
pub use module::{Image, Module};

/// The CUDA release that the kernels were built with, and nvcc's names for their targets. Without nvcc, 0 and none.
pub fn build() -> (i32, &'static str) {
    (kernels::BUILD.cuda_major, kernels::BUILD.targets)
}

mod kernels {
    use crate::device::Build;
    use crate::{Image, Module};

    pub static BUILD: Build = Build { cuda_major: CUDA_MAJOR, targets: env!("TENON_TARGETS") };

    include!(concat!(env!("OUT_DIR"), "/kernels.rs"));
}
