//! `libtenon_features.so`. A `checkpoint` becomes a model, whose files follow the sections of its paper.

mod aliked;
mod checkpoint;
pub mod ffi;
mod lightglue;
