//! A spatial index that lasts: a batch of clouds, whose points come and go.

mod cloud;
mod query;

use std::sync::{PoisonError, RwLock};

use tenon_core::cpu::Floats;
use tenon_core::memory::{Operands, room_for};
use tenon_core::tensor::MAX_RANK;
use tenon_core::{DType, Device, Exec, Result, Tensor, require, supported};
use tenon_runtime::Array;

use crate::check::Rows;
use crate::cpu::keys::Place;
use cloud::Cloud;

/// Every cloud takes a few small allocations, whose failure cannot be reported.
const MAX_CLOUDS: usize = 1 << 20;

enum Clouds {
    F32(Vec<Cloud<f32>>),
    F64(Vec<Cloud<f64>>),
}

/// Runs `$body` on the clouds, whichever their type.
macro_rules! with_clouds {
    ($from:expr, |$clouds:ident| $body:expr) => {
        match $from {
            Clouds::F32($clouds) => $body,
            Clouds::F64($clouds) => $body,
        }
    };
}

pub struct Index {
    dtype: DType,
    dimensions: usize,
    /// Empty, or the number of clouds.
    batch_shape: Vec<usize>,
    clouds: RwLock<Clouds>,
}

/// Reads one batch entry's rows as points.
#[derive(Clone, Copy)]
struct Reader {
    values: Floats,
    start: isize,
    strides: [isize; 2],
    dimensions: usize,
}

impl Reader {
    fn new(rows: &Rows, entry: usize) -> Self {
        let start = entry as isize * rows.tensor.strides()[0];
        Self { values: Floats::new(&rows.tensor), start, strides: rows.strides(), dimensions: rows.columns() }
    }

    #[inline(always)]
    fn point<R: Place>(&self, row: usize) -> [R; 3] {
        let place = |axis: isize| self.values.get(self.start + row as isize * self.strides[0] + axis * self.strides[1]);
        [place(0), place(1), if self.dimensions == 3 { place(2) } else { R::ZERO }]
    }
}

fn empty<R: Place>(count: usize) -> Result<Vec<Cloud<R>>> {
    let mut clouds = room_for(count)?;
    clouds.resize_with(count, Cloud::new);
    Ok(clouds)
}

/// To every cloud, or to none.
fn add<R: Place>(exec: &Exec, clouds: &mut [Cloud<R>], points: &Rows) -> Result<()> {
    let mut additions = room_for(clouds.len())?;
    for (entry, cloud) in clouds.iter().enumerate() {
        let reader = Reader::new(points, entry);
        additions.push(cloud.prepare(exec.threads, (0..points.count_of(entry)).map(|row| reader.point(row)))?);
    }
    clouds.iter_mut().zip(additions).for_each(|(cloud, addition)| cloud.commit(addition));
    Ok(())
}

fn holds<R: Place>([lower, upper]: [[f64; 3]; 2], point: &[R]) -> bool {
    let between = |axis: usize| rounded::<R>(lower[axis])..=rounded::<R>(upper[axis]);
    point.iter().enumerate().all(|(axis, place)| between(axis).contains(&place.to_f64()))
}

/// So that 0.1 in float32 is within a limit of 0.1.
fn rounded<R: Place>(limit: f64) -> f64 {
    R::from_f64(limit).to_f64()
}

impl Index {
    pub fn new(exec: &Exec, points: &Rows) -> Result<Self> {
        let (tensor, shape) = (&points.tensor, points.tensor.shape());
        require!(
            matches!(shape, [_, 2 | 3] | [_, _, 2 | 3]),
            "points has shape {shape:?}; it must be [N, 2 or 3], or a batch of those"
        );
        supported!(tensor.device == Device::Cpu, "points is on {}; an index lives only on the CPU", tensor.device);
        supported!(points.batch() <= MAX_CLOUDS, "points has {} clouds; the limit is 2^20", points.batch());
        require!(
            [DType::F32, DType::F64].contains(&tensor.dtype),
            "points is {}; it must be float32 or float64",
            tensor.dtype
        );
        let clouds = if tensor.dtype == DType::F32 {
            Clouds::F32(empty(points.batch())?)
        } else {
            Clouds::F64(empty(points.batch())?)
        };
        let (dimensions, batch_shape) = (points.columns(), points.batch_shape().into());
        let index = Self { dtype: tensor.dtype, dimensions, batch_shape, clouds: clouds.into() };
        index.add(exec, points).map(|()| index)
    }

    fn admit(&self, exec: &Exec, rows: &Rows) -> Result<()> {
        let tensor = &rows.tensor;
        rows.check()?;
        tensor.expect_shape(&[&self.batch_shape[..], &[rows.rows(), self.dimensions]].concat(), "like the index")?;
        require!(
            tensor.dtype == self.dtype,
            "{} is {}; it must be {}, like the index",
            tensor.name,
            tensor.dtype,
            self.dtype
        );
        require!(
            tensor.device == Device::Cpu,
            "{} is on {}; it must be on the CPU, like the index",
            tensor.name,
            tensor.device
        );
        Operands::default().reading([tensor]).reading(&rows.count).admit(exec, 0).map(drop)
    }

    fn read<T>(&self, work: impl FnOnce(&Clouds) -> T) -> T {
        work(&self.clouds.read().unwrap_or_else(PoisonError::into_inner))
    }

    fn write<T>(&self, work: impl FnOnce(&mut Clouds) -> T) -> T {
        work(&mut self.clouds.write().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn size(&self) -> usize {
        self.read(|clouds| with_clouds!(clouds, |clouds| clouds.iter().map(Cloud::len).sum()))
    }

    pub fn add(&self, exec: &Exec, points: &Rows) -> Result<()> {
        self.admit(exec, points)?;
        self.write(|clouds| with_clouds!(clouds, |clouds| add(exec, clouds, points)))
    }

    /// From one cloud or from all, the points inside or outside of a box. Returns how many went.
    pub fn remove(&self, cloud: Option<usize>, corners: [[f64; 3]; 2], inside: bool) -> Result<usize> {
        let (count, axes) = (self.batch_shape.iter().product(), self.dimensions);
        require!(cloud.is_none_or(|cloud| cloud < count), "cloud must be from 0 to under {count}");
        let [lower, upper] = corners.each_ref().map(|corner| &corner[..axes]);
        require!(
            lower.iter().zip(upper).all(|(low, high)| low <= high),
            "lower is {lower:?}; it cannot pass upper, {upper:?}"
        );
        let chosen = cloud.map_or(0..count, |cloud| cloud..cloud + 1);
        self.write(|clouds| {
            with_clouds!(clouds, |clouds| Ok(clouds[chosen].iter_mut().fold(0, |removed, cloud| {
                let before = cloud.len();
                cloud.remove(|point| holds(corners, &point[..axes]) == inside);
                removed + before - cloud.len()
            })))
        })
    }

    /// The distances and the indices.
    pub fn knn(&self, exec: &Exec, queries: &Rows, k: usize, radius: f64) -> Result<[Array; 2]> {
        self.admit(exec, queries)?;
        self.read(|clouds| with_clouds!(clouds, |clouds| query::knn(exec, clouds, queries, k, radius)))
    }

    /// The offsets, the distances and the indices.
    pub fn within(&self, exec: &Exec, queries: &Rows, radius: f64) -> Result<[Array; 3]> {
        self.admit(exec, queries)?;
        self.read(|clouds| with_clouds!(clouds, |clouds| query::within(exec, clouds, queries, radius)))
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
        require!(
            indices.device == Device::Cpu,
            "indices is on {}; it must be on the CPU, like the index",
            indices.device
        );
        supported!(
            indices.is_row_major() && shape.len() <= MAX_RANK,
            "indices must be contiguous, with under {MAX_RANK} axes"
        );
        Operands::default().reading([indices]).admit(exec, 0)?;
        self.read(|clouds| with_clouds!(clouds, |clouds| query::points(exec, clouds, indices, self.dtype, &shape)))
    }
}
