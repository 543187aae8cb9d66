//! An index's clouds on the CPU.

mod cloud;
mod query;

use tenon_core::cpu::Floats;
use tenon_core::memory::room_for;
use tenon_core::{DType, Exec, Result, Tensor};
use tenon_runtime::Array;

use super::Removal;
use crate::check::Rows;
use crate::cpu::keys::Place;
use cloud::Cloud;

pub enum Clouds {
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

impl Clouds {
    pub fn new(dtype: DType, count: usize) -> Result<Self> {
        if dtype == DType::F32 { empty(count).map(Self::F32) } else { empty(count).map(Self::F64) }
    }

    pub fn size(&self) -> usize {
        with_clouds!(self, |clouds| clouds.iter().map(Cloud::len).sum())
    }

    pub fn add(&mut self, exec: &Exec, points: &Rows) -> Result<()> {
        with_clouds!(self, |clouds| add(exec, clouds, points))
    }

    pub fn remove(&mut self, Removal { clouds: chosen, corners, inside }: Removal, dimensions: usize) -> usize {
        with_clouds!(self, |clouds| clouds[chosen].iter_mut().fold(0, |removed, cloud| {
            let before = cloud.len();
            cloud.remove(|point| holds(corners, &point[..dimensions]) == inside);
            removed + before - cloud.len()
        }))
    }

    pub fn knn(&self, exec: &Exec, queries: &Rows, k: usize, radius: f64) -> Result<[Array; 2]> {
        with_clouds!(self, |clouds| query::knn(exec, clouds, queries, k, radius))
    }

    pub fn within(&self, exec: &Exec, queries: &Rows, radius: f64) -> Result<[Array; 3]> {
        with_clouds!(self, |clouds| query::within(exec, clouds, queries, radius))
    }

    pub fn points(&self, exec: &Exec, indices: &Tensor, dtype: DType, shape: &[usize]) -> Result<Array> {
        with_clouds!(self, |clouds| query::points(exec, clouds, indices, dtype, shape))
    }
}
