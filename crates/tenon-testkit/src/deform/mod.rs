//! Deformable convolution's cases and reference.

mod cases;
mod reference;

pub use cases::{BENCHMARKS, Case, Offsets, TABLE, Values};
pub use reference::{gradients, reference, sample};
