//! `libtenon_sparse.so`. A call flows one way: `ffi`, `check`, then a plan and a run in `cpu` or `cuda`.
//!
//! The product is the C ABI. The Rust items are public for tests, which force each route in turn.

pub mod check;
mod cpu;
pub mod cuda;
pub mod ffi;
mod geometry;
pub mod params;
mod report;
mod self_test;
