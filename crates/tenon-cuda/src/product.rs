//! Plain batched matrix products: cuBLAS where it is at hand and worth it, else Tenon's own kernel.

use std::cell::Cell;

use tenon_core::{DType, Result};

use crate::cublas::Handle;
use crate::params::{PLAIN_TILE, ProductParams};
use crate::{Gpu, Launch, kernels};

/// Below this many multiply-adds, cuBLAS's lead is too small for the 64 MiB and the start-up that a handle costs.
const CUBLAS_FROM: u128 = 1 << 28;

thread_local! {
    /// For tests: the cuBLAS handle that served this thread's last product, unless Tenon's own kernel did.
    pub static LAST_HANDLE: Cell<Option<usize>> = const { Cell::new(None) };
}

pub struct Product {
    pub params: ProductParams,
    /// Float32 or float64.
    pub dtype: DType,
    pub allow_tf32: bool,
    /// The address of [`Self::SCRATCH_BYTES`] of workspace.
    pub scratch: usize,
}

impl Product {
    /// cuBLAS works in the caller's memory, so that it allocates nothing during a graph capture.
    pub const SCRATCH_BYTES: usize = 4 << 20;

    pub fn run(&self, gpu: &Gpu) -> Result<()> {
        let p = &self.params;
        let work: u128 = [p.batch, p.rows, p.columns, p.depth].map(|size| size as u128).iter().product();
        let handle = gpu.queue().filter(|_| work >= CUBLAS_FROM).and_then(|queue| Some((queue, Handle::of(queue)?)));
        LAST_HANDLE.set(handle.and_then(|(queue, handle)| handle.multiply(queue, self).map(|()| handle.raw)));
        if LAST_HANDLE.get().is_some() {
            return Ok(());
        }
        let tiles = |size: i64| (size as usize).div_ceil(PLAIN_TILE as usize);
        let launch = Launch::striding(p.batch as usize * tiles(p.rows) * tiles(p.columns) * Launch::THREADS as usize);
        gpu.launch(&kernels::PLAIN_PRODUCT.of(self.dtype.tag()), launch, p)
    }
}
