//! Parallel tasks whose threads each have working memory of their own.

use tenon_core::{Exec, Result};
use tenon_runtime::Buffer;

/// Parts of these sizes, one after another.
pub fn divide<const N: usize>(mut memory: &mut [f32], sizes: [usize; N]) -> [&mut [f32]; N] {
    sizes.map(|size| memory.split_off_mut(..size).expect("the memory holds every part"))
}

/// Calls `work` on every task, with parts of at least these sizes that start on a cache line.
pub fn with_scratch<const N: usize, I: ExactSizeIterator + Send>(
    exec: &Exec,
    sizes: [usize; N],
    tasks: I,
    work: impl Fn(I::Item, [&mut [f32]; N]) + Sync,
) -> Result<()> {
    let sizes = sizes.map(|size| size.max(1).next_multiple_of(16));
    let own = sizes.iter().sum();
    let mut memory = Buffer::new(exec, &[exec.threads.count().min(tasks.len()), own])?;
    exec.threads.for_each_with(memory.chunks_exact_mut(own), tasks, |memory, task| work(task, divide(memory, sizes)))
}
