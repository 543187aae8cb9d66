//! `libtenon_deform.so`. A call flows one way: `ffi`, `check`, `plan`, `pack`, then `cpu` or `cuda`.
//!
//! The product is the C ABI. The Rust items are public for tests, which force each route in turn.

pub mod check;
pub mod cpu;
pub mod cuda;
pub mod ffi;
mod pack;
pub mod params;
pub mod plan;
mod self_test;
