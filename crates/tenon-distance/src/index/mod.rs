//! A spatial index that lasts: a batch of clouds, whose points come and go.

mod cpu;
mod cuda;

use std::ops::Range;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use tenon_core::memory::Operands;
use tenon_core::tensor::MAX_RANK;
use tenon_core::{DType, Device, Exec, Result, Tensor, require, supported};
use tenon_runtime::Array;

use crate::check::Rows;

/// On the CPU every cloud takes a few small allocations, whose failure cannot be reported.
const MAX_CLOUDS: usize = 1 << 20;

enum Clouds {
    Cpu(cpu::Clouds),
    Gpu(cuda::Clouds),
}

pub struct Index {
    device: Device,
    dtype: DType,
    dimensions: usize,
    /// Empty, or the number of clouds.
    batch_shape: Vec<usize>,
    clouds: RwLock<Clouds>,
}

/// The points of some clouds that are inside a box, or outside it.
#[derive(Default)]
struct Removal {
    clouds: Range<usize>,
    corners: [[f64; 3]; 2],
    inside: bool,
}

impl Index {
    pub fn new(exec: &Exec, points: &Rows) -> Result<Self> {
        let (&Tensor { device, dtype, .. }, shape) = (&points.tensor, points.tensor.shape());
        require!(
            matches!(shape, [_, 2 | 3] | [_, _, 2 | 3]),
            "points has shape {shape:?}; it must be [N, 2 or 3], or a batch of those"
        );
        supported!(points.batch() <= MAX_CLOUDS, "points has {} clouds; the limit is 2^20", points.batch());
        require!([DType::F32, DType::F64].contains(&dtype), "points is {dtype}; it must be float32 or float64");
        points.check()?;
        Operands::default().reading([&points.tensor]).reading(&points.count).admit(exec, 0)?;
        let clouds = if let Device::Cuda(ordinal) = device {
            Clouds::Gpu(cuda::Clouds::new(exec, ordinal, points)?)
        } else {
            let mut clouds = cpu::Clouds::new(dtype, points.batch())?;
            clouds.add(exec, points)?;
            Clouds::Cpu(clouds)
        };
        let (dimensions, batch_shape) = (points.columns(), points.batch_shape().into());
        Ok(Self { device, dtype, dimensions, batch_shape, clouds: clouds.into() })
    }

    fn expect_beside(&self, Tensor { name, device, .. }: &Tensor) -> Result<()> {
        require!(*device == self.device, "{name} is on {device}; it must be on {}, like the index", self.device);
        Ok(())
    }

    fn admit(&self, exec: &Exec, rows: &Rows) -> Result<()> {
        let tensor @ Tensor { name, dtype, .. } = &rows.tensor;
        rows.check()?;
        tensor.expect_shape(&[&self.batch_shape[..], &[rows.rows(), self.dimensions]].concat(), "like the index")?;
        require!(*dtype == self.dtype, "{name} is {dtype}; it must be {}, like the index", self.dtype);
        supported!(rows.rows() <= crate::check::MAX_ROWS, "{name} has {} rows; the limit is 2^31 - 256", rows.rows());
        self.expect_beside(tensor)?;
        Operands::default().reading([tensor]).reading(&rows.count).admit(exec, 0).map(drop)
    }

    fn read(&self) -> RwLockReadGuard<'_, Clouds> {
        self.clouds.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Clouds> {
        self.clouds.write().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn size(&self, exec: &Exec) -> Result<usize> {
        match &*self.read() {
            Clouds::Cpu(clouds) => Ok(clouds.size()),
            Clouds::Gpu(clouds) => clouds.size(exec),
        }
    }

    pub fn add(&self, exec: &Exec, points: &Rows) -> Result<()> {
        self.admit(exec, points)?;
        match &mut *self.write() {
            Clouds::Cpu(clouds) => clouds.add(exec, points),
            Clouds::Gpu(clouds) => clouds.add(exec, points),
        }
    }

    /// From one cloud or from all, the points inside or outside of a box. Returns how many went.
    pub fn remove(&self, exec: &Exec, cloud: Option<usize>, corners: [[f64; 3]; 2], inside: bool) -> Result<usize> {
        let count = self.batch_shape.iter().product();
        require!(cloud.is_none_or(|cloud| cloud < count), "cloud must be from 0 to under {count}");
        let [lower, upper] = corners.each_ref().map(|corner| &corner[..self.dimensions]);
        require!(
            lower.iter().zip(upper).all(|(low, high)| low <= high),
            "lower is {lower:?}; it cannot pass upper, {upper:?}"
        );
        let removal = Removal { clouds: cloud.map_or(0..count, |cloud| cloud..cloud + 1), corners, inside };
        match &mut *self.write() {
            Clouds::Cpu(clouds) => Ok(clouds.remove(removal, self.dimensions)),
            Clouds::Gpu(clouds) => clouds.remove(exec, removal),
        }
    }

    /// The distances and the indices.
    pub fn knn(&self, exec: &Exec, queries: &Rows, k: usize, radius: f64) -> Result<[Array; 2]> {
        self.admit(exec, queries)?;
        match &*self.read() {
            Clouds::Cpu(clouds) => clouds.knn(exec, queries, k, radius),
            Clouds::Gpu(clouds) => clouds.knn(exec, queries, k, radius),
        }
    }

    /// The offsets, the distances and the indices.
    pub fn within(&self, exec: &Exec, queries: &Rows, radius: f64) -> Result<[Array; 3]> {
        self.admit(exec, queries)?;
        match &*self.read() {
            Clouds::Cpu(clouds) => clouds.within(exec, queries, radius),
            Clouds::Gpu(clouds) => clouds.within(exec, queries, radius),
        }
    }

    pub fn points(&self, exec: &Exec, indices: &Tensor) -> Result<Array> {
        let shape = [indices.shape(), &[self.dimensions]].concat();
        indices.expect_dtype(DType::I64)?;
        require!(
            indices.shape().starts_with(&self.batch_shape),
            "indices has shape {:?}; it must start with {:?}, like the index",
            indices.shape(),
            self.batch_shape
        );
        self.expect_beside(indices)?;
        supported!(
            indices.is_row_major() && shape.len() <= MAX_RANK,
            "indices must be contiguous, with under {MAX_RANK} axes"
        );
        Operands::default().reading([indices]).admit(exec, 0)?;
        match &*self.read() {
            Clouds::Cpu(clouds) => clouds.points(exec, indices, self.dtype, &shape),
            Clouds::Gpu(clouds) => clouds.points(exec, indices, &shape),
        }
    }
}
