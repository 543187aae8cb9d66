//! A call's checked input, and its copy in the buffers that a pass starts from.

use std::sync::Arc;

use tenon_core::cpu::Cells;
use tenon_core::ffi::Growable;
use tenon_core::memory::Operands;
use tenon_core::{DType, Device, Error, Result, Tensor, require, supported};
use tenon_runtime::plan::run;
use tenon_runtime::{Array, Queue};
use tenon_sparse::ffi::*;
use tenon_sparse::handles::{Frame, List, SiteSet, VoxelOutputs, voxelize};

use super::Network;
use crate::graph::Graph;
use crate::pointwise::Pointwise;

const MAX_BATCH: usize = 1 << 16;
pub const MAX_ROWS: usize = i32::MAX as usize;

/// What a frame's buffers and graph depend on, beside their capacities.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Form {
    /// The points' type, or None for features and indices.
    pub points: Option<DType>,
    pub batch_size: usize,
}

pub struct Input {
    pub form: Form,
    /// Points or features.
    values: Tensor,
    indices: Option<Tensor>,
    /// The points' batch offsets, or the number of rows.
    counts: Vec<i32>,
}

impl Input {
    /// `offsets` is on the host. `batch_size` is 0, or must agree with them.
    pub fn points(
        network: &Network,
        queue: &Queue,
        points: Tensor,
        offsets: Option<Tensor>,
        batch_size: usize,
    ) -> Result<Self> {
        require!(
            network.graph.voxelizer.is_some(),
            "the file stores no voxeliser; give features and indices, or export it with `voxels`"
        );
        let (rows, mut counts) = (expect_rows(network, queue, &points)?, vec![0]);
        if let Some(offsets) = &offsets {
            let [length] = offsets.sizes("[batch_size + 1]")?;
            offsets.expect_dtype(DType::I32)?;
            require!(offsets.device == Device::Cpu, "batch_offsets is on {}; it must be on the CPU", offsets.device);
            supported!(
                (2..=MAX_BATCH + 1).contains(&length),
                "batch_offsets has {length} entries; it must have 2 to 2^16 + 1"
            );
            Operands::default().reading([offsets]).admit(&queue.exec, 0)?;
            counts = (0..length).map(|at| Cells::<i32>::new(offsets).get(offsets.offset([at]))).collect();
            let ascend = counts[0] == 0 && counts.is_sorted() && counts[length - 1] as usize <= rows;
            require!(ascend, "batch_offsets must ascend from 0 to at most the {rows} points");
        } else {
            counts.push(rows as i32);
        }
        let samples = counts.len() - 1;
        require!([0, samples].contains(&batch_size), "batch_size is {batch_size}, but batch_offsets gives {samples}");
        // A cell is found in float32 unless the points are float64.
        Ok(Self {
            form: Form { points: Some(points.dtype.sum_type()), batch_size: samples },
            values: points,
            indices: None,
            counts,
        })
    }

    /// A `batch_size` of 0 is found from the indices, which waits.
    pub fn sparse(
        network: &Network,
        queue: &Queue,
        features: Tensor,
        indices: Tensor,
        batch_size: usize,
    ) -> Result<Self> {
        let (rows, columns) = (expect_rows(network, queue, &features)?, 1 + network.graph.dimensions);
        indices.expect_beside(&[rows, columns], DType::I32, &features)?;
        supported!(indices.is_row_major(), "indices has strides {:?}; it must be contiguous", indices.strides());
        Operands::default().reading([&indices]).admit(&queue.exec, 0)?;
        let batch_size = if batch_size > 0 { batch_size } else { samples_in(queue, &indices)? };
        supported!(batch_size <= MAX_BATCH, "the batch has {batch_size} samples; the limit is 2^16");
        Ok(Self {
            form: Form { points: None, batch_size },
            values: features,
            indices: Some(indices),
            counts: vec![rows as i32],
        })
    }

    pub fn rows(&self) -> usize {
        self.values.shape()[0]
    }
}

fn expect_rows(network: &Network, queue: &Queue, values: &Tensor) -> Result<usize> {
    let ([rows, columns], channels) = (values.sizes("[rows, channels]")?, network.channels());
    values.expect_float()?;
    require!(columns == channels, "{} has {columns} columns; the network takes {channels}", values.name);
    require!(
        values.device == queue.device,
        "{} is on {}; the network is on {}",
        values.name,
        values.device,
        queue.device
    );
    supported!(rows <= MAX_ROWS, "{} has {rows} rows; the limit is 2^31 - 1", values.name);
    Operands::default().reading([values]).admit(&queue.exec, 0).map(|_| rows)
}

fn samples_in(queue: &Queue, indices: &Tensor) -> Result<usize> {
    let mut copy = Vec::<i32>::new();
    copy.try_reserve_exact(indices.count()).map_err(|_| Error::no_host_memory(4 * indices.count()))?;
    copy.resize(indices.count(), 0);
    queue.download(indices, &mut copy)?;
    Ok(copy.iter().step_by(indices.shape()[1]).fold(0, |last, &sample| sample.max(last)) as usize + 1)
}

pub struct Buffers {
    form: Form,
    values: Array,
    indices: Option<Array>,
    counts: Array,
    /// About how many rows they will hold.
    expected: usize,
}

impl Buffers {
    /// They start as an input without rows.
    pub fn new(network: &Network, queue: &Queue, form: Form, expected: usize, capacity: usize) -> Result<Self> {
        let counts = if form.points.is_some() { form.batch_size + 1 } else { 1 };
        let indices = || queue.empty(DType::I32, &[capacity, 1 + network.graph.dimensions]);
        Ok(Self {
            form,
            values: queue.empty(form.points.unwrap_or(network.dtype), &[capacity, network.channels()])?,
            indices: form.points.is_none().then(indices).transpose()?,
            counts: queue.upload(DType::I32, &[counts], &vec![0; 4 * counts])?,
            expected,
        })
    }

    /// Layers carry the rows past a count along, which should not be whatever the memory held.
    pub fn clear(&self, queue: &Queue) -> Result<()> {
        // Indices are cleared as the floats with the same bits.
        let indices = self.indices.iter().map(|it| it.view(DType::F32, 0, it.tensor().shape(), it.tensor().strides()));
        let zeros = queue.upload(DType::F64, &[1], &[0; 8])?;
        indices.chain([self.values.clone()]).try_for_each(|target| {
            let (dtype, shape) = (target.tensor().dtype, target.tensor().shape());
            run(Pointwise::copy(zeros.view(dtype, 0, shape, &[0, 0]).tensor(), target.tensor()), &queue.exec)
        })
    }

    pub fn capacity(&self) -> usize {
        self.values.tensor().shape()[0]
    }

    /// # Safety
    /// The input lives until the queue has been waited for.
    pub unsafe fn fill(&self, queue: &Queue, input: &Input) -> Result<()> {
        run(Pointwise::copy(&input.values, self.values.rows(0..input.rows()).tensor()), &queue.exec)?;
        // SAFETY: the caller's promise.
        unsafe {
            let counts = Tensor::words("counts", input.counts.as_ptr() as usize, input.counts.len(), Device::Cpu)?;
            self.indices.iter().zip(&input.indices).try_for_each(|(target, source)| queue.overwrite(target, source))?;
            queue.overwrite(&self.counts, &counts)
        }
    }

    /// The first layer's features and sites.
    pub fn start(&self, network: &Network, queue: &Queue, frame: Arc<Frame>) -> Result<(Array, Arc<SiteSet>)> {
        let Graph { voxelizer, levels, dimensions, .. } = &network.graph;
        let spatial_shape = levels[0].spatial_shape;
        if let Some(indices) = &self.indices {
            let (coordinates, count, batch_size) =
                (indices.clone(), Some(self.counts.clone()), self.form.batch_size as i64);
            let list = List { coordinates, count, batch_size, spatial_shape, expected: self.expected };
            return Ok((self.values.clone(), SiteSet::new(frame, list, false)));
        }
        let voxelizer = voxelizer.expect("points are taken only with one");
        let settings = tenon_sparse_voxelize_args {
            points: self.values.raw(),
            batch_offsets: self.counts.raw(),
            voxel_size: voxelizer.voxel_size,
            range_min: voxelizer.range[0],
            range_max: voxelizer.range[1],
            grid_size: voxelizer.grid_size,
            max_points: voxelizer.max_points,
            max_voxels: voxelizer.max_voxels,
            mode: if voxelizer.max_points == 0 { TENON_SPARSE_VOXELIZE_DYNAMIC } else { TENON_SPARSE_VOXELIZE_HARD },
            reduction: voxelizer.reduction,
            ..Growable::new()
        };
        let wanted =
            VoxelOutputs { features: Some(network.dtype), voxels: false, point_counts: false, point_voxels: false };
        // SAFETY: the arrays are alive.
        let voxels = unsafe { voxelize(frame, &queue.exec, &settings, *dimensions, spatial_shape, wanted) }?;
        Ok((voxels.features.expect("they were asked for"), voxels.sites))
    }
}
