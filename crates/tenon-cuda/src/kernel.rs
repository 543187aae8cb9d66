//! Typed kernels. The build makes a static of these types from each declaration in `kernels/`, so a launch with other
//! parameters than the kernel's does not compile.

use std::borrow::Cow;
use std::fmt::Display;
use std::marker::PhantomData;

use cudarc::driver::sys::CUfunction;
use tenon_core::{Error, Result};

use crate::Module;
use crate::queue::Queue;

/// A kernel whose one argument is a `P`.
pub struct Kernel<P> {
    name: Cow<'static, str>,
    modules: &'static [&'static Module],
    params: PhantomData<fn(&P)>,
}

impl<P> Kernel<P> {
    #[doc(hidden)]
    pub const fn new(name: &'static str, modules: &'static [&'static Module]) -> Self {
        Self { name: Cow::Borrowed(name), modules, params: PhantomData }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn modules(&self) -> &[&Module] {
        self.modules
    }

    pub(crate) fn function(&self, queue: &Queue) -> Result<CUfunction> {
        let found = self.modules.iter().find_map(|module| Some((module, module.index_of(&self.name)?)));
        let (module, index) = found.ok_or_else(|| Error::Internal(format!("there is no kernel {}", self.name)))?;
        module.function(queue, index)
    }
}

/// The kernels that one macro declares, whose names go on with types and sizes.
pub struct Family<P>(#[doc(hidden)] pub Kernel<P>);

impl<P> Family<P> {
    pub fn modules(&self) -> &[&Module] {
        self.0.modules
    }

    pub fn of(&self, variant: impl Display) -> Kernel<P> {
        Kernel { name: format!("{}_{variant}", self.0.name).into(), ..self.0 }
    }
}

/// The shape of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Launch {
    pub blocks: [usize; 3],
    pub threads: u32,
    pub shared_bytes: usize,
    /// Whether the blocks along the second axis are one cluster.
    pub clustered: bool,
}

impl Launch {
    pub const THREADS: u32 = crate::params::BLOCK_THREADS;
    /// The largest cluster that every GPU with clusters can hold.
    pub const MAX_CLUSTER: usize = 8;

    pub fn blocks(blocks: usize) -> Self {
        Self { blocks: [blocks, 1, 1], threads: Self::THREADS, shared_bytes: 0, clustered: false }
    }

    /// For a kernel whose threads stride over `items`, however many there are.
    pub fn striding(items: usize) -> Self {
        Self::blocks(items.div_ceil(Self::THREADS as usize).min(1 << 20))
    }
}
