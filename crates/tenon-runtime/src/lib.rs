//! What runs operators: plans, memory, streams and graphs. Every library links it; `ffi` is `libtenon_runtime.so`.

pub mod arena;
mod array;
pub mod branches;
mod buffer;
mod context;
pub mod export;
pub mod ffi;
pub mod file;
pub mod plan;
mod pool;
mod queue;
pub mod recorder;
pub mod self_test;

pub use array::Array;
pub use buffer::Buffer;
pub use context::{Context, Graph};
pub use plan::{Operator, PackedWeights, Plan};
pub use queue::{Place, Queue};
