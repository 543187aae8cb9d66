//! The host's side of the gathered product in `kernels/common`: its arithmetic, tile shape and scratch.

use std::ffi::c_void;

use tenon_core::{DType, Layout, Region, Result, Workspace};

use crate::params::*;
use crate::{Launch, Limits};

/// The steps that one block may sum: more would drift out of the tolerance inside the tensor cores.
pub const MAX_BLOCK_STEPS: usize = 1 << 12;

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

    /// The tile widths that have kernels. Float32 keeps two sets of sums, so half as many fit in registers.
    pub fn compiled_widths(self) -> impl Iterator<Item = usize> {
        [32, 64, 128, 256].into_iter().filter(move |&width| width * self.passes() <= 256)
    }

    /// Those whose ring of weights fits the device.
    pub fn widths(self, limits: &Limits) -> impl Iterator<Item = usize> + use<> {
        let limits = *limits;
        self.compiled_widths()
            .filter(move |&width| self.pipe_bytes(&limits, width) + self.operator_shared_bytes() <= limits.shared_bytes)
    }

    /// As `kWarpStrips` in `kernels/common/product.cuh` has it.
    pub fn warp_strips(self, width: usize, limits: &Limits) -> u32 {
        if limits.is_ampere_class() && self.passes() * width <= 128 { 2 } else { 1 }
    }

    /// The most static shared memory that an operator's kernel adds to the weight slots.
    pub fn operator_shared_bytes(self) -> usize {
        if self.dtype().is_half() { 15 << 10 } else { 19 << 10 }
    }

    /// The shared memory of a ring of weights.
    pub fn pipe_bytes(self, limits: &Limits, width: usize) -> usize {
        let slots = if limits.is_hopper() { HOPPER_PIPE_SLOTS } else { PIPE_SLOTS };
        PIPE_HEADER_BYTES as usize + slots as usize * self.slot_bytes(width)
    }

    /// The bytes of one stage of one tile's weights.
    pub fn slot_bytes(self, width: usize) -> usize {
        self.passes() * width * (STAGE_STEPS * STEP_CHUNKS * CHUNK_BYTES) as usize
    }
}

/// How many blocks share a tile's reduction. Their sums are added in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Split {
    pub parts: usize,
    /// Whether they are one cluster, which adds the sums itself. Otherwise a second kernel does.
    pub clustered: bool,
}

impl Split {
    pub const WHOLE: Self = Self { parts: 1, clustered: false };

    fn can_cluster(parts: usize, limits: &Limits) -> bool {
        limits.is_hopper() && (2..=Launch::MAX_CLUSTER).contains(&parts)
    }

    /// The ways that a GPU has to split a reduction into `parts`.
    pub fn ways(parts: usize, limits: &Limits) -> impl Iterator<Item = Self> + use<> {
        let ways = 1 + usize::from(Self::can_cluster(parts, limits));
        [false, true].into_iter().take(ways).map(move |clustered| Self { parts, clustered })
    }

    pub fn at_most(self, parts: usize) -> Self {
        if parts > 1 { Self { parts: self.parts.min(parts), ..self } } else { Self::WHOLE }
    }

    /// How many copies of the sums go through the workspace.
    pub fn stored_parts(self) -> usize {
        if self.parts > 1 && !self.clustered { self.parts } else { 0 }
    }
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
    pub split: Split,
}

/// The workspace of a [`Tiling`].
#[derive(Clone, Copy, Debug)]
pub struct TileRegions {
    pub weights: Region,
    partial_sums: Region,
}

impl Tiling {
    pub fn all_column_tiles(&self) -> usize {
        self.groups * self.group_columns.div_ceil(self.width)
    }

    pub fn tiles(&self, rows: usize) -> usize {
        rows.div_ceil(TILE_ROWS as usize) * self.all_column_tiles()
    }

    /// This product in each width, and with each number of splits from `fewest` to `most`, that could be the fastest.
    pub fn candidates(
        self,
        widths: impl Iterator<Item = usize>,
        rows: usize,
        [fewest, most]: [usize; 2],
        limits: &Limits,
    ) -> impl Iterator<Item = Self> {
        let widths = widths.filter(move |&width| width == 32 || width / 2 < self.group_columns);
        widths.flat_map(move |width| {
            let tiles = Self { width, ..self }.tiles(rows).max(1);
            let enough = (4 * limits.multiprocessors).div_ceil(tiles);
            (fewest..=enough.max(fewest).min(most).min(16)).map(move |parts| {
                // A cluster stays within a group of about sixteen multiprocessors, so large ones cannot fill the GPU.
                let fits = parts == 2 || 5 * tiles * parts <= 4 * limits.multiprocessors;
                Self { width, split: Split { parts, clustered: fits && Split::can_cluster(parts, limits) }, ..self }
            })
        })
    }

    /// The blocks that the busiest multiprocessor gets.
    pub fn busiest(&self, rows: usize, limits: &Limits) -> usize {
        (self.tiles(rows) * self.split.parts).div_ceil(limits.multiprocessors)
    }

    /// Of a split reduction, in the workspace.
    pub fn partial_bytes(&self, rows: usize) -> usize {
        (self.tiles(rows) * self.split.stored_parts())
            .saturating_mul(TILE_ROWS as usize * self.width * size_of::<f32>())
    }

    /// Roughly what splitting the reduction adds, as measured on an H100.
    pub fn merge_cycles(&self, rows: usize, limits: &Limits) -> usize {
        match self.split {
            Split::WHOLE => 0,
            Split { parts, clustered: true } => self.busiest(rows, limits) * (2500 + 200 * parts + 15 * self.width),
            Split { parts, .. } => 4000 + 250 * parts + self.partial_bytes(rows) / (8 * limits.multiprocessors),
        }
    }

    pub fn reserve(&self, layout: &mut Layout, rows: usize) -> Result<TileRegions> {
        let weights = layout.reserve(&self.weight_factors())?;
        Ok(TileRegions { weights, partial_sums: layout.reserve(&[self.partial_bytes(rows)])? })
    }

    /// The same for weights that may be kept. `order` tells apart the operator's ways of packing one tiling.
    pub fn keep(&self, layout: &mut Layout, rows: usize, order: usize) -> Result<TileRegions> {
        let key = [self.math as usize, self.groups, self.group_columns, self.steps, self.width, order];
        let weights = layout.keep(&self.weight_factors(), key)?;
        Ok(TileRegions { weights, partial_sums: layout.reserve(&[self.partial_bytes(rows)])? })
    }

    fn weight_factors(&self) -> [usize; 2] {
        // The last stage may start on the last step.
        [self.all_column_tiles() * self.steps / STAGE_STEPS as usize + 1, self.math.slot_bytes(self.width)]
    }

    pub fn params(&self, workspace: &Workspace, regions: &TileRegions) -> TileParams {
        TileParams {
            weights: workspace.address(regions.weights) as *mut c_void,
            partial_sums: workspace.pointer(regions.partial_sums),
            groups: self.groups as u32,
            group_columns: self.group_columns as u32,
            width: self.width as u32,
            column_tiles: Divisor::new(self.group_columns.div_ceil(self.width)),
            all_column_tiles: Divisor::new(self.all_column_tiles()),
            steps: self.steps as u32,
            splits: self.split.parts as u32,
        }
    }

    /// Of the packed weights, in one pass.
    pub fn weight_chunks(&self) -> usize {
        self.all_column_tiles() * self.steps * self.width * STEP_CHUNKS as usize
    }

    pub fn weight_pack_blocks(&self) -> usize {
        self.all_column_tiles() * (self.width / PACK_SPAN as usize) * self.steps.div_ceil(PACK_SPAN as usize)
    }

    pub fn product_launch(&self, limits: &Limits, rows: usize) -> Launch {
        let shared_bytes = self.math.pipe_bytes(limits, self.width);
        Launch {
            blocks: [self.tiles(rows), self.split.parts, 1],
            shared_bytes,
            clustered: self.split.clustered,
            ..Launch::blocks(1)
        }
    }

    /// The launch that adds up a split reduction; empty if none is needed.
    pub fn merge_launch(&self, rows: usize) -> Launch {
        let patches = if self.split.stored_parts() > 0 { self.width.div_ceil(PATCH_COLUMNS as usize) } else { 0 };
        Launch { blocks: [self.tiles(rows), patches, 1], ..Launch::blocks(1) }
    }
}
