//! Float64 references, case tables and guarded buffers for Tenon's tests. Not shipped.

mod array;
mod buffer;
mod call;
pub mod deform;
pub mod distance;
mod epilogue;
pub mod gpu;
mod host;
mod placed;
pub mod sparse;

pub use array::{Array, MASKING, Precision, Rng, seeds};
pub use buffer::Buffer;
pub use call::{Failure, Runner, call};
pub use epilogue::{EpilogueCase, EpilogueValues, PlacedEpilogue};
pub use host::Host;
pub use placed::{Arrangement, Placed, encode};

/// Makes the tests `cpu` and `gpu` of each function that takes a device.
#[macro_export]
macro_rules! on_both_devices {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            fn cpu() {
                super::$name(tenon_core::Device::Cpu);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn gpu() {
                super::$name(tenon_core::Device::Cuda(0));
            }
        }
    )+};
}
