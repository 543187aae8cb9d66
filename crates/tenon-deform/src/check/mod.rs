//! From the caller's arguments to problems that are known to make sense.

mod backward;
mod conv;
mod sample;

pub use backward::{Backward, Bands};
pub use conv::{Conv, Shape};
pub use sample::{Sample, SampleBackward};
