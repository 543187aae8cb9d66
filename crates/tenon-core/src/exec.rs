//! A checked `tenon_exec`.

use crate::abi::*;
use crate::allocator::{Allocator, Block};
use crate::cpu::{Isa, Threads};
use crate::ffi::read_struct;
use crate::{Device, Error, Result, require, supported};

/// Whether and how a call may use cuBLAS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CublasUse {
    Never,
    IfLoaded,
    Load,
}

#[derive(Clone, Copy, Debug)]
pub struct Exec {
    pub stream: usize,
    pub(crate) workspace: usize,
    pub(crate) workspace_bytes: usize,
    pub(crate) allocator: Option<Allocator>,
    pub threads: Threads,
    pub isa: Isa,
    pub allow_tf32: bool,
    pub deterministic: bool,
    pub cublas: CublasUse,
}

impl Exec {
    /// # Safety
    /// `raw` is null or readable, and its workspace and callbacks are valid while the result is used.
    pub unsafe fn read(raw: *const tenon_exec) -> Result<Self> {
        // SAFETY: the caller's promise.
        let raw = unsafe { read_struct("exec", raw) }?;
        let known = TENON_FLAG_ALLOW_TF32 | TENON_FLAG_DETERMINISTIC | TENON_FLAG_LOAD_CUBLAS | TENON_FLAG_NO_CUBLAS;
        supported!(raw.flags & !known == 0, "exec.flags has the unknown bits {:#x}", raw.flags & !known);
        require!(raw.threads >= 0, "exec.threads is {}; it must be positive, or 0 for all cores", raw.threads);
        let has = |flag| raw.flags & flag != 0;
        let cublas = if has(TENON_FLAG_NO_CUBLAS | TENON_FLAG_DETERMINISTIC) {
            CublasUse::Never
        } else if has(TENON_FLAG_LOAD_CUBLAS) {
            CublasUse::Load
        } else {
            CublasUse::IfLoaded
        };
        Ok(Self {
            stream: raw.stream as usize,
            workspace: raw.workspace as usize,
            workspace_bytes: raw.workspace_bytes,
            // SAFETY: the caller's promise.
            allocator: (!raw.allocator.is_null()).then(|| unsafe { Allocator::read(raw.allocator) }).transpose()?,
            threads: Threads::new(raw.threads as usize, raw.parallel_for, raw.parallel_for_context as usize),
            isa: Isa::best(),
            allow_tf32: has(TENON_FLAG_ALLOW_TF32),
            deterministic: has(TENON_FLAG_DETERMINISTIC),
            cublas,
        })
    }

    pub fn can_allocate(&self) -> bool {
        self.allocator.is_some()
    }

    /// Whether a call takes its own workspace. If not, its plan must match a query's, and so cannot depend on addresses.
    pub fn allocates_workspace(&self) -> bool {
        self.workspace == 0 && self.can_allocate()
    }

    pub fn for_query(&self) -> Self {
        Self { allocator: None, ..*self }
    }

    /// Memory for use in this stream's order.
    pub fn allocate(&self, device: Device, bytes: usize) -> Result<Block> {
        let missing = || Error::Invalid("exec.allocator is null; this call allocates, so it needs one".into());
        self.allocator.ok_or_else(missing)?.allocate(device, self.stream, bytes)
    }

    /// Runs `work` with a workspace of `bytes` from the allocator, if the caller gave one of those instead.
    pub fn with_workspace<T>(&self, device: Device, bytes: usize, work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        if bytes == 0 || !self.allocates_workspace() {
            return work(self);
        }
        let block = self.allocate(device, bytes)?;
        work(&Self { workspace: block.address(), workspace_bytes: bytes, ..*self })
    }

    /// For a call that is made of several, each of which allocates its own workspace.
    pub fn without_workspace(&self) -> Self {
        Self { workspace: 0, workspace_bytes: 0, ..*self }
    }

    /// These settings, with the stream and the memory of `other`.
    pub fn in_place_of(&self, other: &Self) -> Self {
        let Self { stream, workspace, workspace_bytes, allocator, .. } = *other;
        Self { stream, workspace, workspace_bytes, allocator, ..*self }
    }
}
