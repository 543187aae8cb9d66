//! From the samples' gradient to those of the input, the offset and the mask; and the samples, for the weight's.

use tenon_core::{DType, Layout, Region, Result, Workspace, gcd};
use tenon_cuda::params::{BLOCK_THREADS, CHUNK_BYTES, Divisor};
use tenon_cuda::{Gpu, Launch, Limits};

use super::backward::{PIECE_BYTES, least_column_bytes};
use super::kernels;
use crate::check::{Backward, Bands, Shape};
use crate::params::{
    BackwardParams, CELL_SLOTS, LINK_BATCH, MAX_PACKED_EXTENT, SPREAD_FIXED_BYTES, SPREAD_TAPS, SpreadParams,
    WALK_THREADS,
};

const THREADS: usize = BLOCK_THREADS as usize;
const HEAD_BYTES: usize = 2 * size_of::<u32>();
const SLOTS_BYTES: usize = CELL_SLOTS as usize * size_of::<u32>();
/// A walk has warps enough that none looks through more links than this.
const MAX_WARP_LINKS: usize = 256;
/// The chunks of slots that a thread empties between two pieces.
const EMPTIED_CHUNKS: usize = 8;
const COLUMN_BYTES: usize = least_column_bytes(PIECE_BYTES);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpreadRoute {
    /// Every sample adds to its corners: for float64, odd channels and extreme sizes.
    Direct,
    /// For wide offset groups; see `kernels/deform/backward_cells.cu`.
    Cells,
    /// For narrow ones; see `kernels/deform/backward_tiles.cu`.
    Tiles,
}

#[derive(Clone, Copy, Debug)]
pub struct Spread {
    pub route: SpreadRoute,
    /// Channels that are loaded at a time, and the lanes that share a sample.
    pub vector: usize,
    team: usize,
    /// See `SpreadParams`.
    interleaved: bool,
    /// Of the images and their sums, and of the columns.
    plane_channels: usize,
    pub run_channels: usize,
    /// The teams that an offset group takes, and the cells' lists in an image.
    slices: usize,
    lists: usize,
    heads: Region,
    slots: Region,
    links: Region,
    products: Region,
}

fn tile_shared_bytes(dtype: DType) -> usize {
    SPREAD_FIXED_BYTES as usize + SPREAD_TAPS as usize * THREADS * 4 * dtype.size()
}

pub(super) fn slot_chunks(params: &SpreadParams) -> usize {
    params.lists as usize * SLOTS_BYTES / CHUNK_BYTES as usize
}

/// The blocks that store the slopes of what `link_blocks` linked, and empty the lists.
pub(super) fn unlink_blocks(link_blocks: usize, params: &SpreadParams) -> usize {
    let emptying = Launch::striding(slot_chunks(params).div_ceil(EMPTIED_CHUNKS)).blocks[0];
    if link_blocks > 0 { link_blocks.max(emptying) } else { 0 }
}

/// Whether a piece is several rows of tiles that are mostly full, within that kernel's 32-bit indices.
fn suits_tiles(shape: &Shape, bands: &Bands, dtype: DType, limits: &Limits) -> bool {
    let row_values = (shape.channels * shape.taps() + shape.output_channels).saturating_mul(shape.output[1]);
    bands.channels.is_multiple_of(shape.offset_group_channels())
        && shape.output[1] > 4
        && row_values <= COLUMN_BYTES / 8 / dtype.size()
        && shape.largest_extent() < MAX_PACKED_EXTENT as usize
        && shape.input[0] * shape.input[1] < 1 << 26
        && tile_shared_bytes(dtype) + 1024 <= limits.shared_bytes
}

impl Spread {
    /// Without its workspace, which `reserve` adds.
    pub fn choose(problem: &Backward, bands: &Bands, ordered: bool, limits: &Limits) -> Self {
        let (shape, dtype) = (&problem.conv.shape, problem.conv.input.dtype);
        let channels = shape.offset_group_channels();
        let vector = if gcd(bands.channels, channels).is_multiple_of(4) { 4 } else { 1 };
        let in_fours = vector == 4 && dtype != DType::F64 && !shape.input.contains(&0);
        let lists = (shape.input[0] + 1) * (shape.input[1] + 1) * shape.offset_groups;
        // Every piece walks all the lists of its image, so an image of many pieces would take quadratic time.
        let suits_cells = lists.saturating_mul(channels) < 1 << 31
            && shape.image_pixels().saturating_mul(shape.channels * shape.taps() * dtype.size()) <= 16 * COLUMN_BYTES;
        let (route, lane_channels, lanes) = match channels {
            32.. if in_fours && suits_cells => (SpreadRoute::Cells, 8, [8, 32]),
            ..32 if in_fours && suits_tiles(shape, bands, dtype, limits) => (SpreadRoute::Tiles, 4, [2, 8]),
            _ => (SpreadRoute::Direct, vector, [1, 32 / vector]),
        };
        let team = channels.div_ceil(lane_channels).next_power_of_two().clamp(lanes[0], lanes[1]);
        let [plane_channels, run_channels] =
            if route == SpreadRoute::Tiles { [channels; 2] } else { [shape.channels, bands.channels] };
        let [heads, slots, links, products] = [Region::default(); 4];
        let (slices, lists) =
            if route == SpreadRoute::Cells { (channels.div_ceil(lane_channels * team), lists) } else { (0, 0) };
        let interleaved =
            route == SpreadRoute::Direct && vector == 4 && !ordered && !(in_fours && limits.image_arch >= 90);
        Self {
            route,
            vector,
            team,
            interleaved,
            plane_channels,
            run_channels,
            slices,
            lists,
            heads,
            slots,
            links,
            products,
        }
    }

    /// The workspace for each image of a piece, and for each of its samples.
    pub fn bytes(&self) -> [usize; 2] {
        let chunks = if self.route == SpreadRoute::Cells { 1 + self.slices } else { 0 };
        [self.lists * (HEAD_BYTES + SLOTS_BYTES), chunks * CHUNK_BYTES as usize]
    }

    pub fn reserve(self, problem: &Backward, images: usize, samples: usize, layout: &mut Layout) -> Result<Self> {
        if self.route != SpreadRoute::Cells {
            return Ok(self);
        }
        let has_slopes = problem.offset.is_some() || problem.mask.is_some();
        Ok(Self {
            heads: layout.reserve(&[images, self.lists, HEAD_BYTES])?,
            slots: layout.reserve(&[images, self.lists, SLOTS_BYTES])?,
            links: layout.reserve(&[samples, CHUNK_BYTES as usize])?,
            products: layout.reserve(&[has_slopes.into(), self.slices, samples, CHUNK_BYTES as usize])?,
            ..self
        })
    }

    /// A tile's kernel is compiled for its team, with room for all that team's channels.
    fn plane_pitch(&self) -> usize {
        if self.route == SpreadRoute::Tiles { self.team * self.vector } else { self.plane_channels }
    }

    /// In all the planes of one image.
    pub fn image_values(&self, shape: &Shape) -> usize {
        shape.input[0] * shape.input[1] * (shape.channels / self.plane_channels.max(1) * self.plane_pitch())
    }

    /// The blocks that enter the samples of some pixels in their cells' lists.
    pub fn link_blocks(&self, shape: &Shape, pixels: usize) -> usize {
        let batches = (shape.offset_groups * shape.taps()).div_ceil(LINK_BATCH as usize);
        if self.route == SpreadRoute::Cells { Launch::striding(pixels * batches).blocks[0] } else { 0 }
    }

    /// As `SpreadTile` has it.
    fn tile_width(&self) -> usize {
        if self.team == 2 { 16 } else { 8 }
    }

    pub fn params(&self, shape: &Shape, workspace: &Workspace) -> SpreadParams {
        let [parts, columns, image_rows] = match self.route {
            SpreadRoute::Direct => [1; 3],
            SpreadRoute::Cells => [self.slices, shape.input[1] + 1, shape.input[0] + 1],
            SpreadRoute::Tiles => [
                shape.taps().div_ceil(SPREAD_TAPS as usize),
                shape.output[1].div_ceil(self.tile_width()),
                shape.output[0],
            ],
        }
        .map(Divisor::new);
        SpreadParams {
            team: self.team as u32,
            plane_channels: Divisor::new(self.plane_channels),
            run_channels: Divisor::new(self.run_channels),
            plane_pitch: self.plane_pitch() as u32,
            interleaved: self.interleaved,
            parts,
            offset_groups: Divisor::new(shape.offset_groups),
            columns,
            image_rows,
            first_row: 0,
            first_column: 0,
            heads: workspace.pointer(self.heads),
            slots: workspace.pointer(self.slots),
            lists: (self.heads.bytes / HEAD_BYTES) as u32,
            links: workspace.pointer(self.links),
            products: workspace.pointer(self.products),
            warp_links: 0,
        }
    }

    pub fn run(&self, problem: &Backward, gpu: &Gpu, params: &BackwardParams) -> Result<()> {
        let (shape, dtype, pixels) = (&problem.conv.shape, problem.conv.input.dtype, params.conv.pixels as usize);
        let (shifts, teams) = (shape.offset_groups * shape.taps(), THREADS / self.team);
        let launch = |kernel, launch, spread| gpu.launch(&kernel, launch, &BackwardParams { spread, ..*params });
        let spread = params.spread;
        match self.route {
            SpreadRoute::Direct => launch(
                kernels::SPREAD.of(format_args!("{}_{}", dtype.tag(), self.vector)),
                Launch::blocks(pixels.div_ceil(teams) * shifts),
                spread,
            ),
            SpreadRoute::Tiles => {
                let (width, across) = (shape.output[1], self.tile_width());
                let first = params.conv.first_pixel as usize - params.first_image as usize * shape.image_pixels();
                let (first_row, first_column) = (first / width, first % width);
                let tiles = (first_column + pixels).div_ceil(width * (teams / across)) * width.div_ceil(across);
                let blocks = Launch::blocks(tiles * shape.taps().div_ceil(SPREAD_TAPS as usize) * shape.offset_groups);
                let shape = Launch { shared_bytes: tile_shared_bytes(dtype), ..blocks };
                launch(
                    kernels::SPREAD_TILE.of(format_args!("{}_{}", dtype.tag(), self.team)),
                    shape,
                    SpreadParams { first_row: first_row as u32, first_column: first_column as u32, ..spread },
                )
            }
            SpreadRoute::Cells => {
                let walks = params.images as usize * self.lists * self.slices;
                let warps = (walks * self.team).div_ceil(32).max((pixels * shifts).div_ceil(MAX_WARP_LINKS));
                let (blocks, warp_links) = (
                    Launch::blocks(warps.div_ceil(WALK_THREADS as usize / 32)),
                    (pixels * shifts).div_ceil(warps) as u32,
                );
                launch(
                    kernels::WALK_CELL.of(dtype.tag()),
                    Launch { threads: WALK_THREADS, ..blocks },
                    SpreadParams { warp_links, ..spread },
                )
            }
        }
    }
}
