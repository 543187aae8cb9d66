//! Work that is queued on one stream, but that its graph may run side by side.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tenon_core::Result;

use crate::Queue;

pub const BRANCHES: usize = 4;

/// A point in the order of queueing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Moment {
    branch: usize,
    /// For each branch, the latest of its moments that is sure to have passed by then.
    follows: [usize; BRANCHES],
}

impl Moment {
    pub fn precedes(&self, other: &Self) -> bool {
        self.follows[self.branch] <= other.follows[self.branch]
    }
}

#[derive(Default)]
struct State {
    is_enabled: bool,
    current: usize,
    follows: [[usize; BRANCHES]; BRANCHES],
    /// In a capture, what each branch ends with.
    last_nodes: [Vec<usize>; BRANCHES],
}

/// Work starts on branch 0, and ends on one that follows all the others. Memory is released on a branch that follows all
/// its uses. Outside a capture, everything runs in the order of queueing.
#[derive(Default)]
pub struct Branches(Mutex<State>);

impl Branches {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Until then all work stays on one branch, where the most memory can be reused.
    pub fn enable(&self) {
        self.state().is_enabled = true;
    }

    /// A new moment on the current branch.
    pub fn now(&self) -> Moment {
        let State { current, follows, .. } = &mut *self.state();
        follows[*current][*current] += 1;
        Moment { branch: *current, follows: follows[*current] }
    }

    /// Later work goes on `branch`, and follows what that and `after` have so far.
    pub fn switch(&self, queue: &Queue, branch: usize, after: usize) -> Result<()> {
        let Some(stream) = queue.stream.as_ref().filter(|_| self.state().is_enabled) else { return Ok(()) };
        let before = self.reorder(branch, after);
        if stream.capture()?.is_none() {
            return Ok(());
        }
        let last_nodes = &mut self.state().last_nodes;
        last_nodes[before] = stream.last_nodes()?;
        let mut nodes = [&last_nodes[branch][..], &last_nodes[after]].concat();
        nodes.sort_unstable();
        nodes.dedup();
        // SAFETY: one `Branches` serves one capture.
        unsafe { stream.follow(&nodes) }
    }

    /// Returns the branch that was current.
    pub(crate) fn reorder(&self, branch: usize, after: usize) -> usize {
        let State { current, follows, .. } = &mut *self.state();
        follows[branch] = std::array::from_fn(|other| follows[branch][other].max(follows[after][other]));
        std::mem::replace(current, branch)
    }
}
