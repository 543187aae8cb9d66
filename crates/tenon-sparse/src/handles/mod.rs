//! What lives between calls: frames, sites with their maps, and octrees. They are built on the plain operators.

mod frame;
mod made_sites;
mod site_set;
mod tree;
mod watch;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use frame::{Frame, Observer};
pub use made_sites::{VoxelOutputs, Voxels, dense_sites, voxelize};
pub use site_set::{KernelMap, List, SiteSet};
pub use tree::{Level, Link, Nodes, Tree, TreeShape};
pub use watch::reporting;

/// A cache is whole between any two statements, so a panic leaves nothing to repair.
fn lock<T>(cache: &Mutex<T>) -> MutexGuard<'_, T> {
    cache.lock().unwrap_or_else(PoisonError::into_inner)
}
