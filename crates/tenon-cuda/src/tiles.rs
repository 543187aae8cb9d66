//! The host's side of the gathered product in `kernels/common`: its arithmetic, tile shape and scratch.

use std::ffi::c_void;

use tenon_core::{DType, Layout, Region, Result, Workspace};

use crate::params::*;
use crate::{Launch, Limits};

/// The most static shared memory that an operator's kernel adds to the weight slots.
const OPERATOR_SHARED_BYTES: usize = 15 << 10;

/// How the tiled kernels multiply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Math {
    F16,
    BF16,
    Tf32,
    /// Float32 accuracy from a TF32 product plus a bfloat16 product of what that leaves out.
    F32,
}

impl Math {
    /// Float64 has no tiled kernels.
    pub fn of(dtype: DType, allow_tf32: bool) -> Option<Self> {
        match dtype {
            DType::F16 => Some(Self::F16),
            DType::BF16 => Some(Self::BF16),
            DType::F32 => Some(if allow_tf32 { Self::Tf32 } else { Self::F32 }),
            _ => None,
        }
    }

    /// The arithmetic's part in a kernel's name.
    pub fn tag(self) -> &'static str {
        ["f16", "bf16", "tf32", "f32"][self as usize]
    }

    pub fn dtype(self) -> DType {
        [DType::F16, DType::BF16, DType::F32, DType::F32][self as usize]
    }

    pub fn chunk_elements(self) -> usize {
        CHUNK_BYTES as usize / self.dtype().size()
    }

    /// How many products, and how many packed copies of the weights, a step takes.
    pub fn passes(self) -> usize {
        if self == Self::F32 { 2 } else { 1 }
    }

    /// The tile widths that have kernels and that the device has the shared memory for. Float32 keeps two sets
    /// of sums, so half as many fit in registers.
    pub fn widths(self, limits: &Limits) -> impl Iterator<Item = usize> + use<> {
        let (slots, room) = (slots(limits), limits.shared_bytes - OPERATOR_SHARED_BYTES - PIPE_HEADER_BYTES as usize);
        [32, 64, 128, 256]
            .into_iter()
            .filter(move |width| width * self.passes() <= 256 && slots * self.slot_bytes(*width) <= room)
    }

    /// The slots and the shared memory of a ring of weights.
    pub fn pipe(self, limits: &Limits, width: usize) -> (u32, usize) {
        (slots(limits) as u32, PIPE_HEADER_BYTES as usize + slots(limits) * self.slot_bytes(width))
    }

    /// The bytes of one stage of one tile's weights.
    fn slot_bytes(self, width: usize) -> usize {
        self.passes() * width * (STAGE_STEPS * STEP_CHUNKS * CHUNK_BYTES) as usize
    }
}

/// Enough slots to cover the latency of L2; any more would come out of the L1 cache that the gather needs.
fn slots(limits: &Limits) -> usize {
    PIPE_MIN_SLOTS as usize + usize::from(limits.image_arch == 90)
}

/// A product of gathered rows with `groups` matrices of `steps` steps by `group_columns` columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    pub math: Math,
    pub groups: usize,
    pub group_columns: usize,
    pub steps: usize,
    /// Output channels of a tile.
    pub width: usize,
    /// How many blocks share a tile's reduction. A second kernel adds their sums in order.
    pub splits: usize,
}

/// The workspace of a [`Tiling`].
#[derive(Clone, Copy, Debug)]
pub struct TileRegions {
    weights: Region,
    partial_sums: Region,
}

impl Tiling {
    pub fn all_column_tiles(&self) -> usize {
        self.groups * self.group_columns.div_ceil(self.width)
    }

    pub fn tiles(&self, rows: usize) -> usize {
        rows.div_ceil(TILE_ROWS as usize) * self.all_column_tiles()
    }

    /// Roughly what splitting the reduction adds, as measured on an H100.
    pub fn merge_cycles(&self, rows: usize, limits: &Limits) -> usize {
        let partial_bytes = self.tiles(rows) * self.splits * TILE_ROWS as usize * self.width * size_of::<f32>();
        if self.splits > 1 { 4000 + 250 * self.splits + partial_bytes / (8 * limits.multiprocessors) } else { 0 }
    }

    pub fn reserve(&self, layout: &mut Layout, rows: usize) -> Result<TileRegions> {
        let partial_copies = if self.splits > 1 { self.splits } else { 0 };
        Ok(TileRegions {
            // The last stage may start on the last step.
            weights: layout.reserve(&[
                self.all_column_tiles() * self.steps / STAGE_STEPS as usize + 1,
                self.math.slot_bytes(self.width),
            ])?,
            partial_sums: layout.reserve(&[
                partial_copies,
                self.tiles(rows),
                TILE_ROWS as usize,
                self.width,
                size_of::<f32>(),
            ])?,
        })
    }

    pub fn params(&self, limits: &Limits, workspace: &Workspace, regions: &TileRegions) -> TileParams {
        TileParams {
            weights: workspace.address(regions.weights) as *mut c_void,
            partial_sums: if self.splits > 1 { workspace.address(regions.partial_sums) } else { 0 } as *mut c_void,
            groups: self.groups as u32,
            group_columns: self.group_columns as u32,
            width: self.width as u32,
            column_tiles: Divisor::new(self.group_columns.div_ceil(self.width)),
            all_column_tiles: Divisor::new(self.all_column_tiles()),
            steps: self.steps as u32,
            splits: self.splits as u32,
            slots: slots(limits) as u32,
        }
    }

    pub fn weight_pack_blocks(&self) -> usize {
        self.all_column_tiles() * (self.width / PACK_SPAN as usize) * self.steps.div_ceil(PACK_SPAN as usize)
    }

    pub fn product_launch(&self, limits: &Limits, rows: usize) -> Launch {
        let shared_bytes = self.math.pipe(limits, self.width).1;
        Launch { blocks: [self.tiles(rows), self.splits, 1], threads: BLOCK_THREADS, shared_bytes }
    }

    /// The launch that adds up a split reduction; empty if there is none.
    pub fn merge_launch(&self, rows: usize) -> Launch {
        let patches = if self.splits > 1 { self.width.div_ceil(PATCH_COLUMNS as usize) } else { 0 };
        Launch { blocks: [self.tiles(rows), patches, 1], threads: BLOCK_THREADS, shared_bytes: 0 }
    }
}
