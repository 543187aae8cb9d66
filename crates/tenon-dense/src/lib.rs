//! The plain layers from which whole models are built. Those for a GPU are in [`cuda`].
//!
//! On the CPU they are float32. Those on rows work on one thread and one block of rows, so that a model can keep a block in the cache from layer
//! to layer. Those on images divide their rows among the threads.

mod attention;
mod conv;
pub mod cuda;
mod image;
mod linear;
mod params;
pub mod rows;
mod scratch;

pub use attention::{KEY_BLOCK, Keys};
pub use conv::Conv;
pub use image::Image;
pub use linear::{Linear, Rows};
pub use scratch::{divide, with_scratch};
