//! From the caller's arguments to problems that are known to make sense.

mod backward;
mod conv;
mod dense;
mod interpolate;
mod map;
mod octree;
mod repeats;
mod sites;
mod voxelize;
mod window;

pub use backward::{ConvBackward, PoolBackward, ReduceBackward};
pub use conv::{Conv, Gather, GlobalPool, Pool, Reduction};
pub use dense::{Dense, DenseSites, FromDense, ToDense};
pub use interpolate::Interpolation;
pub use map::{FindSites, Map, MapBuild, Neighbors};
pub use octree::{LevelRows, OctreeBuild, OctreeLevel};
pub use repeats::{Groups, Merge};
pub use sites::{MAX_ROWS, Sites};
pub use voxelize::Voxelize;
pub use window::Geometry;
