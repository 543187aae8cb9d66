//! Where repeating work is rehearsed and recorded: a stream of its own, since the caller's may be one that cannot be
//! captured.

use std::sync::Arc;

use tenon_core::{Device, Exec, Result};

use crate::arena::Arena;
use crate::branches::Branches;
use crate::{Context, Graph};

pub struct Recorder {
    exec: Exec,
    context: Arc<Context>,
}

impl Recorder {
    pub fn new(settings: &Exec, device: Device) -> Result<Self> {
        // SAFETY: no stream is lent, and the context lives as long as the `Exec`.
        unsafe {
            let context = Context::new(device, None)?;
            Ok(Self { exec: context.lend(settings)?, context })
        }
    }

    /// The settings, on that stream and its memory.
    pub fn exec(&self) -> &Exec {
        &self.exec
    }

    /// Rehearses `work`, and frees what it used before making the arena for it.
    pub fn arena_for<T>(&self, work: impl FnOnce(&Exec, &Branches) -> Result<T>) -> Result<Arena> {
        let requests = Arena::rehearse(&self.exec, self.context.device, work)?;
        self.context.synchronize()?;
        self.context.trim();
        Arena::new(&self.exec, self.context.device, &requests)
    }

    pub fn record<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(Graph, T)> {
        self.context.capture(work)
    }
}
