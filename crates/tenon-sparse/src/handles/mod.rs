//! What lives between calls: frames, sites with their maps, and octrees. They are built on the plain operators.

mod distinct;
mod frame;
mod kernel_map;
mod list;
mod made_sites;
mod merging;
mod site_set;
mod tally;
mod tree;
mod watch;

use std::sync::{Mutex, MutexGuard, PoisonError};

use tenon_core::Result;
use tenon_core::memory::room_for;

pub use frame::{Frame, Observer};
pub use kernel_map::KernelMap;
pub use list::List;
pub use made_sites::{VoxelOutputs, Voxels, dense_sites, voxelize};
pub use merging::{ThroughMap, execute_through};
pub use site_set::SiteSet;
pub use tally::Counted;
pub use tree::{Level, Link, Nodes, Tree, TreeShape};
pub use watch::{reporting, reporting_or};

/// A cache is whole between any two statements, so a panic leaves nothing to repair.
fn lock<T>(cache: &Mutex<T>) -> MutexGuard<'_, T> {
    cache.lock().unwrap_or_else(PoisonError::into_inner)
}

fn zeroed_words(count: usize) -> Result<Vec<i32>> {
    let mut words = room_for(count)?;
    words.resize(count, 0);
    Ok(words)
}
