//! The pieces from which the CPU back ends are built.

mod cells;
pub mod exp;
mod finish;
mod halves;
mod pool;
pub mod product;
mod simd;
mod threads;
mod turn;

pub use cells::{Cells, Floats, clamped_count};
pub use finish::{Finisher, activate};
pub use simd::{Isa, Real, apart, prefetch};
pub use threads::Threads;
