//! Both sides in the order that the kernels read. Neither is a weight, so nothing here is kept between calls.

pub mod cpu;
pub mod cuda;
