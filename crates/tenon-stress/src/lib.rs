//! Every entry point of the C ABI as a small problem, and the ways in which the tests abuse them. Not shipped.

pub mod allocator;
pub mod catalogue;
pub mod hostile;
mod planted;
pub mod scene;
