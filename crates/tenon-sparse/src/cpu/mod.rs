//! The CPU back end.

mod backward;
mod conv;
mod dense;
mod hash;
mod index;
mod interpolate;
mod list;
mod map;
mod merge;
mod octree;
mod pool;
pub(crate) mod rows;
mod totals;
mod voxelize;
mod walk;
mod weight_gradient;
