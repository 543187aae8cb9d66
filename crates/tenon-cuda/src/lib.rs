//! The CUDA driver, kernel loading and launching, and cuBLAS, as a guest in someone else's process.

mod cublas;
mod device;
mod driver;
mod gpu;
mod loader;
mod module;
pub mod operation;
pub mod params;
pub mod product;
pub mod tiles;
pub mod weight_gradient;

pub use device::Limits;
pub use gpu::{Gpu, Launch};
pub use module::{Image, Module};

mod kernels {
    use crate::device::Build;
    use crate::{Image, Module};

    pub static BUILD: Build = Build { cuda_major: CUDA_MAJOR, targets: env!("TENON_TARGETS") };

    include!(concat!(env!("OUT_DIR"), "/kernels.rs"));
}
