//! `libtenon_sparse.so`. A call flows one way: `ffi`, `check`, `plan`, `pack`, then `cpu` or `cuda`.
//! `handles` keeps sites, maps and octrees between calls.
//!
//! The product is the C ABI. The Rust items are public for tests, which force each route in turn.

pub mod check;
mod cpu;
pub mod cuda;
pub mod ffi;
mod geometry;
pub mod handles;
mod pack;
pub mod params;
pub mod plan;
mod report;
mod self_test;
