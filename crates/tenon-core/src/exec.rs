//! A checked `tenon_exec`.

use crate::abi::*;
use crate::cpu::{Isa, Threads};
use crate::ffi::read_struct;
use crate::{Result, require, supported};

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
    pub threads: Threads,
    pub isa: Isa,
    pub allow_tf32: bool,
    pub deterministic: bool,
    pub cublas: CublasUse,
}

impl Exec {
    /// # Safety
    /// `raw` is null or readable, and its workspace and callback are valid while the result is used.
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
            threads: Threads::new(raw.threads as usize, raw.parallel_for, raw.parallel_for_context as usize),
            isa: Isa::best(),
            allow_tf32: has(TENON_FLAG_ALLOW_TF32),
            deterministic: has(TENON_FLAG_DETERMINISTIC),
            cublas,
        })
    }
}
