//! `libtenon_distance.so`. A call flows one way: `ffi`, `check`, `plan`, `pack`, then `cpu` or `cuda`.
//!
//! The product is the C ABI. The Rust items are public for tests. docs/distances.md explains the accuracy.

pub mod check;
mod cpu;
mod cuda;
pub mod ffi;
mod index;
mod pack;
mod params;
mod plan;
mod self_test;
