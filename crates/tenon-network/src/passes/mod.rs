//! What turns an imported graph into one that runs fast. Memory is planned later, once a frame's sizes are known.

mod fusion;
mod schedule;

pub use fusion::{drop_unused, fold_norms, fuse_epilogues};
pub use schedule::{Step, share_maps};

use crate::graph::Graph;

/// Returns a step for each node that is left.
pub fn optimise(graph: &mut Graph) -> Vec<Step> {
    drop_unused(graph);
    fold_norms(graph);
    fuse_epilogues(graph);
    share_maps(graph)
}
