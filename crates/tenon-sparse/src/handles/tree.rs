//! An octree: each depth's occupied keys, and the site sets that are made from them at first use.

use std::sync::{Arc, Mutex};

use tenon_core::abi::tenon_tensor;
use tenon_core::ffi::Growable;
use tenon_core::{DType, Device, Error, Exec, Problem, Result, Tensor, require, supported};
use tenon_runtime::plan::run;
use tenon_runtime::{Array, Place, Queue};

use super::watch::Watch;
use super::{Frame, KernelMap, List, SiteSet, lock};
use crate::check::{MAX_ROWS, OctreeBuild, OctreeLevel};
use crate::ffi::*;

#[derive(Clone, Copy)]
pub struct TreeShape {
    pub depth: usize,
    pub full_depth: usize,
    pub batch_size: usize,
}

impl TreeShape {
    pub fn new(depth: i64, full_depth: i64, batch_size: i64) -> Result<Self> {
        let (deepest, largest) = (TENON_SPARSE_OCTREE_MAX_DEPTH as i64, TENON_SPARSE_OCTREE_MAX_BATCH);
        require!((0..=deepest).contains(&depth), "depth is {depth}; it must be from 0 to {deepest}");
        // The usual 2 serves shallower trees too.
        require!(
            (0..=depth.max(2)).contains(&full_depth),
            "full_depth is {full_depth}; it must be from 0 to the depth"
        );
        require!((1..=largest).contains(&batch_size), "batch_size is {batch_size}; it must be from 1 to {largest}");
        Ok(Self { depth: depth as usize, full_depth: full_depth as usize, batch_size: batch_size as usize })
    }

    fn cells(&self, depth: usize) -> usize {
        self.batch_size << (3 * depth)
    }
}

/// Keys, and how many of them count if not all do.
type Occupied = (Array, Option<Array>);

/// The rows of one depth.
#[derive(Clone)]
pub struct Level {
    pub sites: Arc<SiteSet>,
    pub keys: Array,
    pub children: Array,
}

/// What building a tree also gives.
pub struct Nodes {
    pub leaves: Array,
    pub point_leaves: Array,
}

/// Which two levels a map joins, and how.
#[derive(Clone, Copy)]
pub enum Link {
    /// From a depth to itself, or at stride 2 to its non-empty parents; `transposed` reverses that.
    Window { kernel: [i64; 3], stride: i64, nempty: bool, transposed: bool },
    /// Between the non-empty rows and the stored ones.
    SameCells { from_nempty: bool },
}

/// A depth, and whether its rows are the non-empty ones.
type LevelName = (usize, bool);

pub struct Tree {
    frame: Arc<Frame>,
    pub shape: TreeShape,
    pub device: Device,
    /// Whether the keys are known to be ascending and inside the cube.
    sound: bool,
    /// By depth. None where the tree has not been built.
    occupied: Vec<Option<Occupied>>,
    levels: Mutex<Vec<(LevelName, Place, Level)>>,
}

impl Tree {
    /// # Safety
    /// The tensors are as [`Tensor::read`] requires.
    pub unsafe fn build(
        frame: Arc<Frame>,
        exec: &Exec,
        shape: TreeShape,
        [points, batch_indices, point_count]: [*const tenon_tensor; 3],
    ) -> Result<(Self, Nodes)> {
        // SAFETY: the caller's promise.
        let tensor = unsafe { Tensor::read("points", points) }?;
        let ([rows, columns], queue) = (tensor.sizes("[N, F]")?, Queue::new(exec, tensor.device)?);
        let (room, watch) = (frame.next_room(rows)?, Watch::new(&frame, &queue, shape.depth + 1)?);
        let keys = queue.empty(DType::I64, &[shape.depth + 1, room.capacity])?;
        let leaves =
            queue.empty(if tensor.dtype == DType::F64 { DType::F64 } else { DType::F32 }, &[room.capacity, columns])?;
        let point_leaves = queue.empty(DType::I32, &[rows])?;
        let args = tenon_sparse_octree_args {
            points,
            batch_indices,
            point_count,
            occupied: keys.raw(),
            counts: watch.counts.raw(),
            leaves: leaves.raw(),
            point_leaves: point_leaves.raw(),
            report: watch.report.raw(),
            batch_size: shape.batch_size as i64,
            depth: shape.depth as i64,
            ..Growable::new()
        };
        // SAFETY: the caller's promise, and the arrays are alive.
        run(unsafe { OctreeBuild::check(&args) }?, &queue.exec)?;

        let counts = watch.finish(&queue)?;
        // No depth has more nodes than the leaves, so their capacity serves all.
        let rows_at = |depth| counts.as_ref().map_or(room.capacity.min(shape.cells(depth)), |counts| counts[depth]);
        frame.saw(&room, rows_at(shape.depth));
        let occupied = (0..=shape.depth).map(|depth| {
            let of_depth = keys.view(DType::I64, depth * room.capacity * size_of::<i64>(), &[rows_at(depth)], &[1]);
            Some((of_depth, counts.is_none().then(|| watch.counts.rows(depth..depth + 1))))
        });
        let nodes = Nodes {
            leaves: leaves.rows(0..counts.as_ref().map_or(room.capacity, |_| rows_at(shape.depth))),
            point_leaves,
        };
        Ok((
            Self {
                frame,
                shape,
                device: queue.device,
                sound: true,
                occupied: occupied.collect(),
                levels: Mutex::default(),
            },
            nodes,
        ))
    }

    /// From a copy of each depth's non-empty keys.
    pub fn from_keys(
        frame: Arc<Frame>,
        queue: &Queue,
        shape: TreeShape,
        keys: &[Option<Tensor>],
        sound: bool,
    ) -> Result<Self> {
        let copied = |keys: &Tensor| Self::copy_keys(queue, keys).map(|keys| (keys, None));
        let occupied = keys.iter().map(|keys| keys.as_ref().map(copied).transpose()).collect::<Result<_>>()?;
        Ok(Self { frame, shape, device: queue.device, sound, occupied, levels: Mutex::default() })
    }

    fn copy_keys(queue: &Queue, keys: &Tensor) -> Result<Array> {
        keys.sizes::<1>("[keys]")?;
        keys.expect_dtype(DType::I64)?;
        queue.snapshot(keys)
    }

    pub fn expect_depth(&self, depth: i64) -> Result<usize> {
        let deepest = self.shape.depth;
        require!((0..=deepest as i64).contains(&depth), "depth is {depth}; this octree has depths 0 to {deepest}");
        Ok(depth as usize)
    }

    pub fn occupied(&self, depth: usize) -> Result<&Occupied> {
        self.occupied[depth]
            .as_ref()
            .ok_or_else(|| Error::Invalid(format!("the octree has not been built at depth {depth}")))
    }

    /// Gives one level exactly these rows from now on. The maps of its earlier rows go with them.
    pub fn set_rows(&self, queue: &Queue, depth: usize, nempty: bool, keys: &Tensor) -> Result<()> {
        let keys = (Self::copy_keys(queue, keys)?, None);
        let level =
            self.make_level(queue, TreeShape { depth, full_depth: 0, ..self.shape }, true, [&keys; 2], false)?;
        let place = if self.frame.report().is_none() { Place::Done } else { queue.place()? };
        let mut levels = lock(&self.levels);
        levels.retain(|(which, ..)| *which != (depth, nempty));
        levels.push(((depth, nempty), place, level));
        Ok(())
    }

    pub fn level(&self, queue: &Queue, depth: usize, nempty: bool) -> Result<Level> {
        let (place, mut levels) = (queue.place()?, lock(&self.levels));
        if let Some((.., level)) =
            levels.iter().find(|(which, made, _)| *which == (depth, nempty) && made.precedes(place))
        {
            return Ok(level.clone());
        }
        let parents = if nempty || depth <= self.shape.full_depth { depth } else { depth - 1 };
        let keys = [self.occupied(depth)?, self.occupied(parents)?];
        let level = self.make_level(queue, TreeShape { depth, ..self.shape }, nempty, keys, self.sound)?;
        levels.push(((depth, nempty), place, level.clone()));
        Ok(level)
    }

    /// `at.depth` is the level's.
    fn make_level(
        &self,
        queue: &Queue,
        at: TreeShape,
        nempty: bool,
        [own, parents]: [&Occupied; 2],
        sound: bool,
    ) -> Result<Level> {
        let rows = match nempty {
            _ if at.depth < at.full_depth || (at.depth == at.full_depth && !nempty) => at.cells(at.depth),
            true => own.0.tensor().count(),
            false => 8 * parents.0.tensor().count(),
        };
        supported!(
            rows <= MAX_ROWS,
            "depth {} has {rows} rows with a full_depth of {}; the limit is 2^31 - 1",
            at.depth,
            at.full_depth
        );
        let (watch, side) = (Watch::unless(sound, &self.frame, queue, 1)?, 1 << at.depth);
        let list = List {
            coordinates: queue.empty(DType::I32, &[rows, 4])?,
            count: Some(watch.counts.clone()),
            batch_size: at.batch_size as i64,
            spatial_shape: [side, side, side, 0],
            expected: 0,
        };
        let (sites, keys, children) =
            (list.raw(), queue.empty(DType::I64, &[rows])?, queue.empty(DType::I32, &[rows])?);
        let args = tenon_sparse_octree_level_args {
            occupied: own.0.raw(),
            occupied_count: Array::raw_or_null(&own.1),
            parents: parents.0.raw(),
            parent_count: Array::raw_or_null(&parents.1),
            sites: &sites,
            keys: keys.raw(),
            children: children.raw(),
            report: watch.report.raw(),
            depth: at.depth as i64,
            full_depth: at.full_depth as i64,
            flags: if nempty { TENON_SPARSE_OCTREE_NEMPTY } else { 0 },
            ..Growable::new()
        };
        // SAFETY: every pointer is to a local or to a live array.
        run(unsafe { OctreeLevel::check(&args) }?, &queue.exec)?;
        watch.finish(queue)?;
        let list = List { count: list.count.filter(|_| own.1.is_some()), ..list };
        Ok(Level { sites: SiteSet::new(self.frame.clone(), list, sound), keys, children })
    }

    pub fn map(&self, queue: &Queue, depth: usize, link: Link) -> Result<KernelMap> {
        let sites = |depth, nempty| self.level(queue, depth, nempty).map(|level| level.sites);
        match link {
            Link::SameCells { from_nempty } => {
                let window = window(TENON_SPARSE_REGULAR, [1; 3], 1);
                sites(depth, !from_nempty)?.map_from(&sites(depth, from_nempty)?, queue, &window, true)
            }
            Link::Window { kernel, stride, nempty, transposed } => {
                require!(
                    kernel.iter().all(|size| (1..=3).contains(size)),
                    "kernel is {kernel:?}; each extent must be from 1 to 3"
                );
                require!(stride == 1 || stride == 2, "stride is {stride}; it must be 1 or 2");
                let fine = sites(depth, nempty)?;
                let coarse =
                    if stride == 1 { fine.clone() } else { sites(self.expect_depth(depth as i64 - 1)?, true)? };
                if transposed {
                    return fine.map_from(&coarse, queue, &window(TENON_SPARSE_TRANSPOSED, kernel, stride), true);
                }
                let kind =
                    if stride == 1 && !kernel.contains(&2) { TENON_SPARSE_SUBMANIFOLD } else { TENON_SPARSE_REGULAR };
                coarse.map_from(&fine, queue, &window(kind, kernel, stride), true)
            }
        }
    }
}

/// An extent of 3 is the offsets -1 to 1, and one of 2 is 0 and 1.
fn window(kind: i32, [x, y, z]: [i64; 3], stride: i64) -> tenon_sparse_window {
    let kernel = [x, y, z, 0];
    let padding = kernel.map(|size| i64::from(size == 3));
    tenon_sparse_window { kernel, stride: [stride; 4], padding, dilation: [1; 4], kind, ..Growable::new() }
}
