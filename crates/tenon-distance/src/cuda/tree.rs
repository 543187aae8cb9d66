//! Builds the trees of `kernels/distance/tree.cuh`.

use tenon_core::{DType, Layout, Region, Result, Workspace, supported};
use tenon_cuda::sort::SortPlan;
use tenon_cuda::{Gpu, Launch};

use super::{kernels, tile_launch};
use crate::check::{MAX_ROWS, Rows};
use crate::params::*;

const FAN: usize = TREE_FAN as usize;
/// Three of these fill a key.
const MAX_AXIS_BITS: u32 = 21;

/// How a tree for each of some clouds lies in memory.
#[derive(Clone, Copy, Debug)]
pub struct Forest {
    real: DType,
    clouds: usize,
    rows: usize,
}

impl Forest {
    pub fn new(real: DType, clouds: usize, rows: usize) -> Result<Self> {
        supported!(
            clouds.saturating_mul(rows) <= MAX_ROWS,
            "{clouds} clouds have room for {rows} points each; on a GPU the limit is {MAX_ROWS} in all"
        );
        Ok(Self { real, clouds, rows })
    }

    pub fn bytes(&self) -> usize {
        let shape = self.params(0);
        self.bytes_of(shape.leaf_count, 3) + self.bytes_of(shape.node_count, 6)
    }

    /// Of every cloud's leaves or nodes, whose entries have a number beside their coordinates.
    fn bytes_of(&self, count: u32, coordinates: usize) -> usize {
        self.clouds * count as usize * FAN * (coordinates * self.real.size() + size_of::<u32>())
    }

    pub fn params(&self, address: usize) -> TreeParams {
        let mut count = self.rows.div_ceil(FAN) as u32;
        let nodes = (address + self.bytes_of(count, 3)) as _;
        let mut tree = TreeParams { leaves: address as _, nodes, leaf_count: count, ..TreeParams::default() };
        while tree.levels == 0 || count > 1 {
            count = count.div_ceil(TREE_FAN).max(1);
            (tree.node_count, tree.levels) = (tree.node_count + count, tree.levels + 1);
            tree.starts[tree.levels as usize] = tree.node_count;
        }
        assert!(tree.levels <= TREE_LEVELS);
        tree
    }
}

#[derive(Debug)]
pub struct BuildPlan {
    pub forest: Forest,
    axis_bits: u32,
    grids: Region,
    sort: SortPlan,
}

impl BuildPlan {
    pub fn new(forest: Forest, layout: &mut Layout) -> Result<Self> {
        let cloud_bits = forest.clouds.next_power_of_two().ilog2();
        // Each digit costs a pass, and a small cloud is searched quickly in any order.
        let axis_bits = ((u64::BITS - cloud_bits) / 3).min(forest.rows.max(1).ilog2() + 5).min(MAX_AXIS_BITS);
        let sort = SortPlan::new(layout, forest.clouds * forest.rows, cloud_bits + 3 * axis_bits)?;
        Ok(Self { forest, axis_bits, grids: layout.reserve(&[forest.clouds, 4, forest.real.size()])?, sort })
    }

    /// Fills the forest at `address` with `points`.
    pub fn run(&self, gpu: &Gpu, workspace: &Workspace, points: &Rows, address: usize) -> Result<TreeParams> {
        let (Forest { real, clouds, rows }, tree) = (self.forest, self.forest.params(address));
        let mut params = BuildParams {
            source: points.into(),
            side: points.into(),
            clouds: clouds as i64,
            grids: workspace.pointer(self.grids),
            axis_bits: self.axis_bits,
            keys: self.sort.keys(workspace),
            tree,
            ..BuildParams::default()
        };
        gpu.launch(&kernels::TREE_GRID.of(real.tag()), tile_launch(clouds), &params)?;
        gpu.launch(&kernels::TREE_KEYS.of(real.tag()), Launch::striding(clouds * rows), &params)?;
        params.order = self.sort.run(gpu, workspace, std::ptr::null_mut())?.1;
        for (level, starts) in (0..tree.levels).zip(tree.starts.windows(2)) {
            let launch = Launch::striding(clouds * (starts[1] - starts[0]) as usize * FAN * 32);
            gpu.launch(&kernels::TREE_FIT.of(real.tag()), launch, &BuildParams { level, ..params })?;
        }
        Ok(tree)
    }
}
