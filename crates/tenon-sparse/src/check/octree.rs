//! Octrees and their levels.

use tenon_core::Problem;
use tenon_core::ffi::read_struct;
use tenon_core::memory::Operands;
use tenon_core::{DType, Device, Result, Tensor, require, supported};

use super::Sites;
use super::sites::{MAX_ROWS, grid};
use crate::ffi::*;
use crate::params::Grid;
use crate::report::Report;

fn grid_at(depth: i64, batch_size: i64) -> Result<Grid> {
    require!(depth >= 0, "depth is {depth}; it cannot be negative");
    supported!(
        depth <= TENON_SPARSE_OCTREE_MAX_DEPTH.into(),
        "depth is {depth}; the limit is {TENON_SPARSE_OCTREE_MAX_DEPTH}"
    );
    supported!(
        batch_size <= TENON_SPARSE_OCTREE_MAX_BATCH,
        "batch_size is {batch_size}; the limit is {TENON_SPARSE_OCTREE_MAX_BATCH}"
    );
    grid("args", 3, batch_size, [1 << depth, 1 << depth, 1 << depth, 0])
}

pub struct OctreeBuild {
    pub points: Tensor,
    pub batch_indices: Option<Tensor>,
    pub point_count: Option<Tensor>,
    pub occupied: Tensor,
    pub counts: Tensor,
    pub leaves: Option<Tensor>,
    pub point_leaves: Option<Tensor>,
    pub depth: usize,
    /// Of the leaves.
    pub grid: Grid,
    pub(crate) report: Report,
}

impl OctreeBuild {
    pub fn point_rows(&self) -> usize {
        self.points.shape()[0]
    }

    pub fn capacity(&self) -> usize {
        self.occupied.shape()[1]
    }
}

impl Problem for OctreeBuild {
    type Args = tenon_sparse_octree_args;
    const NAME: &str = "sparse_octree_build";

    unsafe fn check(args: *const Self::Args) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (args, read, optional) = unsafe {
            (
                read_struct("args", args)?,
                |name, raw| Tensor::read(name, raw),
                |name, raw| Tensor::read_optional(name, raw),
            )
        };
        let (grid, points) = (grid_at(args.depth, args.batch_size)?, read("points", args.points)?);
        let build = Self {
            points,
            batch_indices: optional("batch_indices", args.batch_indices)?,
            point_count: optional("point_count", args.point_count)?,
            occupied: read("occupied", args.occupied)?,
            counts: read("counts", args.counts)?,
            leaves: optional("leaves", args.leaves)?,
            point_leaves: optional("point_leaves", args.point_leaves)?,
            depth: args.depth as usize,
            grid,
            report: Report::new(optional("report", args.report)?, &points)?,
        };
        let ([rows, columns], [_, capacity]) =
            (points.sizes("[N, F]")?, build.occupied.sizes("[depth + 1, capacity]")?);
        require!(columns >= 3, "points has {columns} columns; the position needs 3");
        supported!(
            rows.max(columns).max(capacity) <= MAX_ROWS,
            "points has shape {:?} and the capacity is {capacity}; the limit is 2^31 - 1",
            points.shape()
        );
        points.expect_float()?;
        build.occupied.expect_beside(&[build.depth + 1, capacity], DType::I64, &points)?;
        build.counts.expect_beside(&[build.depth + 1], DType::I32, &points)?;
        build.point_count.iter().try_for_each(|count| count.expect_count_beside(&points))?;
        build
            .batch_indices
            .iter()
            .chain(&build.point_leaves)
            .try_for_each(|tensor| tensor.expect_beside(&[rows], DType::I32, &points))?;
        if let Some(leaves) = &build.leaves {
            leaves.expect_float()?;
            leaves.expect_beside(&[capacity, columns], leaves.dtype, &points)?;
        }
        Ok(build)
    }

    fn device(&self) -> Device {
        self.points.device
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .reading([&self.points].into_iter().chain(&self.batch_indices).chain(&self.point_count))
            .writing([&self.occupied, &self.counts])
            .writing([&self.leaves, &self.point_leaves, &self.report.0].into_iter().flatten())
    }
}

/// Some keys, and how many of them count.
pub type Keys = (Tensor, Option<Tensor>);

#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "a call has one")]
pub enum LevelRows {
    EveryCell,
    Occupied,
    ChildrenOf(Keys),
}

pub struct OctreeLevel {
    pub rows: LevelRows,
    pub occupied: Keys,
    pub all_non_empty: bool,
    pub depth: usize,
    pub sites: Sites,
    pub keys: Option<Tensor>,
    pub children: Option<Tensor>,
    pub(crate) report: Report,
}

impl Problem for OctreeLevel {
    type Args = tenon_sparse_octree_level_args;
    const NAME: &str = "sparse_octree_level";

    unsafe fn check(args: *const Self::Args) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (args, sites, read, optional) = unsafe {
            let args = read_struct("args", args)?;
            (
                args,
                Sites::read(Sites::ONLY, args.sites)?,
                |name, raw| Tensor::read(name, raw),
                |name, raw| Tensor::read_optional(name, raw),
            )
        };
        let tenon_sparse_octree_level_args { depth, full_depth, flags, .. } = args;
        require!(
            sites.grid == grid_at(depth, sites.grid.batch_size)?,
            "sites.spatial_shape is {:?}; depth {depth} needs {} on three axes",
            sites.spatial_shape(),
            1 << depth
        );
        require!(full_depth >= 0, "full_depth is {full_depth}; it cannot be negative");
        supported!(flags & !TENON_SPARSE_OCTREE_NEMPTY == 0, "args.flags is {flags:#x}, which has unknown bits");
        sites.expect_count("sites")?;
        let keys = |(name, keys), (count_name, count)| -> Result<Keys> {
            let (keys, count): Keys = (read(name, keys)?, optional(count_name, count)?);
            let [rows] = keys.sizes("[keys]")?;
            supported!(rows <= MAX_ROWS, "{name} has {rows} keys; the limit is 2^31 - 1");
            keys.expect_beside(&[rows], DType::I64, &sites.coordinates)?;
            count.iter().try_for_each(|count| count.expect_count_beside(&keys)).map(|()| (keys, count))
        };
        let nempty = flags & TENON_SPARSE_OCTREE_NEMPTY != 0;
        let rows = match nempty {
            _ if depth < full_depth || (depth == full_depth && !nempty) => LevelRows::EveryCell,
            true => LevelRows::Occupied,
            false => LevelRows::ChildrenOf(keys(("parents", args.parents), ("parent_count", args.parent_count))?),
        };
        let level = Self {
            rows,
            occupied: keys(("occupied", args.occupied), ("occupied_count", args.occupied_count))?,
            all_non_empty: nempty || depth < full_depth,
            depth: depth as usize,
            keys: optional("keys", args.keys)?,
            children: optional("children", args.children)?,
            report: Report::new(optional("report", args.report)?, &sites.coordinates)?,
            sites,
        };
        for (tensor, dtype) in [(&level.keys, DType::I64), (&level.children, DType::I32)] {
            tensor
                .iter()
                .try_for_each(|tensor| tensor.expect_beside(&[sites.capacity()], dtype, &sites.coordinates))?;
        }
        Ok(level)
    }

    fn device(&self) -> Device {
        self.sites.coordinates.device
    }

    fn operands(&self) -> Operands<'_> {
        let parents = if let LevelRows::ChildrenOf(parents) = &self.rows { Some(parents) } else { None };
        Operands::default()
            .reading(
                [&self.occupied].into_iter().chain(parents).flat_map(|(keys, count)| [keys].into_iter().chain(count)),
            )
            .writing(self.sites.tensors())
            .writing([&self.keys, &self.children, &self.report.0].into_iter().flatten())
    }
}
