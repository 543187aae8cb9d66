//! A convolution's weights in the order that its kernels read.

pub mod cpu;
pub mod cuda;
