//! `libtenon_network.so`. A file passes four rooms: `onnx` imports it as a `graph`, `passes` rewrite that, and `run`
//! plans its memory and runs it.

pub mod ffi;
pub mod graph;
pub mod onnx;
pub mod params;
pub mod passes;
mod pointwise;
pub mod run;
mod self_test;
