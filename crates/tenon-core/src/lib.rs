//! What every Tenon library shares and that needs no CUDA.

pub mod abi;
pub mod allocator;
pub mod cpu;
pub mod dtype;
pub mod epilogue;
pub mod error;
pub mod exec;
pub mod ffi;
pub mod memory;
pub mod operator;
pub mod tensor;
pub mod weights;
pub mod workspace;

pub use dtype::{DType, Device};
pub use epilogue::{Activation, Epilogue};
pub use error::{Error, Result};
pub use exec::Exec;
pub use operator::{OnCpu, Problem};
pub use tensor::Tensor;
pub use weights::Weights;
pub use workspace::{Layout, Region, Workspace};

pub fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
