//! `libtenon_features.so`. A `checkpoint` becomes a `model` of one `backend`'s layers, which `cpu` or `cuda` runs.

mod aliked;
mod backend;
mod checkpoint;
mod deformable;
pub mod ffi;
mod lightglue;
mod params;
mod replay;
mod self_test;

mod kernels {
    #[allow(unused_imports)]
    use tenon_cuda::{Family, Image, Kernel, Module};
    include!(concat!(env!("OUT_DIR"), "/kernels.rs"));
}
