//! The CPU back end.

mod backward;
mod conv;
mod dense;
mod hash;
mod list;
mod map;
mod pool;
mod rows;
mod voxelize;
mod weight_gradient;
