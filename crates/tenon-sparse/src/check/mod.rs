//! From the caller's arguments to problems that are known to make sense.

mod backward;
mod conv;
mod dense;
mod map;
mod sites;
mod voxelize;
mod window;

pub use backward::{ConvBackward, PoolBackward, ReduceBackward};
pub use conv::{Conv, Gather, GlobalPool, Pool, Reduction};
pub use dense::{Dense, DenseSites, FromDense, ToDense};
pub use map::{FindSites, Map, MapBuild};
pub use sites::Sites;
pub use voxelize::Voxelize;
pub use window::Geometry;
