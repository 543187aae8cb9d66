//! The pieces from which the CPU back ends are built.

mod cells;
mod finish;
mod pool;
pub mod product;
mod simd;
mod threads;

pub use cells::{Cells, Floats, clamped_count};
pub use finish::Finisher;
pub use simd::{Isa, Real, prefetch};
pub use threads::Threads;
