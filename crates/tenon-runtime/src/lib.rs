//! What runs operators: plans, memory, streams and graphs. Every library links it; `ffi` is `libtenon_runtime.so`.

pub mod arena;
mod array;
mod context;
pub mod export;
pub mod ffi;
pub mod plan;
mod pool;
mod queue;
pub mod self_test;

pub use array::Array;
pub use context::{Context, Graph};
pub use plan::{Operator, PackedWeights, Plan};
pub use queue::{Place, Queue};
