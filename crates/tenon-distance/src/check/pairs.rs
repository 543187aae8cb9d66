//! Two sets of rows, their metric and their broadcast.

use tenon_core::cpu::Cells;
use tenon_core::{DType, Device, Error, Result, Tensor, require, supported};

use crate::ffi::*;

/// Keeps row indices, rounded up to a tile, inside int32.
pub const MAX_ROWS: usize = (1 << 31) - 256;
/// Float32 counts exactly up to 2^24.
const MAX_BINARY_BYTES: usize = 1 << 21;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Metric {
    Manhattan,
    Euclidean,
    Squared,
    Chebyshev,
    Cosine,
    Hamming,
    NonZero,
    Power(f64),
}

impl Metric {
    fn from_abi(metric: i32, p: f64) -> Result<Self> {
        Ok(match (metric, p) {
            (TENON_DISTANCE_MINKOWSKI, 0.0) => Self::NonZero,
            (TENON_DISTANCE_MINKOWSKI, 1.0) => Self::Manhattan,
            (TENON_DISTANCE_MINKOWSKI, 2.0) => Self::Euclidean,
            (TENON_DISTANCE_MINKOWSKI, f64::INFINITY) => Self::Chebyshev,
            (TENON_DISTANCE_MINKOWSKI, 0.0..) => Self::Power(p),
            (TENON_DISTANCE_MINKOWSKI, _) => {
                return Err(Error::Invalid(format!("p is {p}; it must be from 0 to infinity")));
            }
            (TENON_DISTANCE_SQUARED_EUCLIDEAN, _) => Self::Squared,
            (TENON_DISTANCE_COSINE, _) => Self::Cosine,
            (TENON_DISTANCE_HAMMING, _) => Self::Hamming,
            _ => {
                return Err(Error::Unsupported(format!(
                    "metric is {metric}; it must be a TENON_DISTANCE_* metric, 1 to 4"
                )));
            }
        })
    }

    pub fn power(self) -> f64 {
        match self {
            Self::Power(p) => p,
            Self::Manhattan => 1.0,
            _ => 2.0,
        }
    }
}

/// Some batch axes, each with its size and its stride in a few arrays.
#[derive(Clone, Debug, Default)]
pub struct Axes(pub Vec<(usize, [isize; 3])>);

impl Axes {
    pub fn count(&self) -> usize {
        self.0.iter().map(|axis| axis.0).product()
    }

    /// Where the `index`-th batch entry, in row-major order, is in each array.
    #[inline]
    pub fn offsets(&self, mut index: usize) -> [isize; 3] {
        if let [(_, strides)] = self.0[..] {
            return strides.map(|stride| index as isize * stride);
        }
        self.0.iter().rev().fold([0; 3], |offsets, &(size, strides)| {
            let along = (index % size) as isize;
            index /= size;
            std::array::from_fn(|array| offsets[array] + along * strides[array])
        })
    }
}

/// A tensor [..., rows, columns].
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    pub tensor: Tensor,
    /// How many rows count: one number, or one for each batch entry.
    pub count: Option<Tensor>,
}

impl Rows {
    pub fn all(tensor: Tensor) -> Self {
        Self { tensor, count: None }
    }

    pub fn batch_shape(&self) -> &[usize] {
        &self.tensor.shape()[..self.tensor.shape().len() - 2]
    }

    pub fn batch(&self) -> usize {
        self.batch_shape().iter().product()
    }

    pub fn rows(&self) -> usize {
        self.tensor.shape()[self.batch_shape().len()]
    }

    /// The rows that count in one batch entry, on the CPU.
    pub fn count_of(&self, entry: usize) -> usize {
        let Some(count) = &self.count else { return self.rows() };
        let axes = count.shape().iter().zip(count.strides()).rev();
        let (_, at) =
            axes.fold((entry, 0), |(rest, at), (size, stride)| (rest / size, at + (rest % size) as isize * stride));
        (Cells::<i32>::new(count).get(at).max(0) as usize).min(self.rows())
    }

    /// From one batch entry's count to the next, on a GPU.
    pub fn count_stride(&self) -> isize {
        self.count.and_then(|count| count.strides().iter().copied().rfind(|&stride| stride != 0)).unwrap_or(0)
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { tensor, count } = self;
        require!(
            tensor.shape().len() >= 2,
            "{} has shape {:?}; it must be [..., rows, width]",
            tensor.name,
            tensor.shape()
        );
        let Some(count) = count else { return Ok(()) };
        if count.count() != 1 {
            count.expect_shape(self.batch_shape(), "a count for each batch entry, or one number")?;
            supported!(
                tensor.device == Device::Cpu || count.shape().len() == 1 || count.is_row_major(),
                "{} has strides {:?}; on a GPU, counts of several axes must be contiguous",
                count.name,
                count.strides()
            );
        }
        count.expect_dtype(DType::I32)?;
        count.expect_on_device_of(tensor)
    }

    pub fn columns(&self) -> usize {
        self.tensor.shape()[self.batch_shape().len() + 1]
    }

    /// Along the rows and the columns.
    pub fn strides(&self) -> [isize; 2] {
        [0, 1].map(|axis| self.tensor.strides()[self.batch_shape().len() + axis])
    }

    /// With the tensor as the first array.
    pub fn axes(&self) -> Axes {
        Axes(
            self.batch_shape()
                .iter()
                .zip(self.tensor.strides())
                .map(|(&size, &stride)| (size, [stride, 0, 0]))
                .collect(),
        )
    }

    /// The size along an axis of a broadcast of `rank` axes, and the number of batch entries from one step to the next.
    pub(super) fn along(&self, axis: usize, rank: usize) -> (usize, isize) {
        match (axis + self.batch_shape().len()).checked_sub(rank).map(|own| &self.batch_shape()[own..]) {
            None | Some([1, ..]) => (1, 0),
            Some(rest) => (rest[0], rest[1..].iter().product::<usize>() as isize),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Pairs {
    pub sides: [Rows; 2],
    pub metric: Metric,
    pub batch_shape: Vec<usize>,
}

impl Pairs {
    pub(super) fn new(sides: [Rows; 2], metric: i32, p: f64, reserved: i32) -> Result<Self> {
        require!(reserved == 0, "args.reserved is {reserved}; it must be 0");
        let (metric, [a, b]) = (Metric::from_abi(metric, p)?, &sides);
        sides.iter().try_for_each(Rows::check)?;
        match (metric, a.tensor.dtype) {
            (Metric::Hamming, _) => a.tensor.expect_dtype(DType::U8)?,
            (_, DType::U8) => {}
            _ => a.tensor.expect_float()?,
        }
        b.tensor.expect_like(&a.tensor)?;
        let shapes = || {
            format!("{} has shape {:?} and {} {:?}", a.tensor.name, a.tensor.shape(), b.tensor.name, b.tensor.shape())
        };
        require!(a.columns() == b.columns(), "{}; their rows must be equally wide", shapes());
        let widest = if metric == Metric::Hamming { MAX_BINARY_BYTES } else { MAX_ROWS };
        supported!(
            a.rows().max(b.rows()) <= MAX_ROWS && a.columns() <= widest,
            "{}; the limits are {MAX_ROWS} rows, {widest} wide",
            shapes()
        );
        let rank = a.batch_shape().len().max(b.batch_shape().len());
        let size = |axis| match (a.along(axis, rank).0, b.along(axis, rank).0) {
            (size, 1) | (1, size) => Ok(size),
            (size, other) if size == other => Ok(size),
            _ => Err(Error::Invalid(format!("{}; their leading sizes must be equal or 1", shapes()))),
        };
        Ok(Self { batch_shape: (0..rank).map(size).collect::<Result<_>>()?, sides, metric })
    }

    pub fn batch(&self) -> usize {
        self.batch_shape.iter().product()
    }

    pub fn width(&self) -> usize {
        self.sides[0].columns()
    }

    /// The type in which distances are computed.
    pub fn real(&self) -> DType {
        if self.sides[0].tensor.dtype == DType::F64 { DType::F64 } else { DType::F32 }
    }

    pub fn swapped(&self) -> Self {
        Self { sides: [self.sides[1], self.sides[0]], ..self.clone() }
    }

    /// The arrays are the batch entries of each side, and `output` if there is one.
    pub fn axes(&self, output: Option<&Tensor>) -> Axes {
        let entry = |(axis, &size)| {
            let [a, b] = self.sides.each_ref().map(|side| side.along(axis, self.batch_shape.len()).1);
            (size, [a, b, output.map_or(0, |output| output.strides()[axis])])
        };
        Axes(self.batch_shape.iter().enumerate().map(entry).collect())
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.sides.iter().flat_map(|side| [&side.tensor].into_iter().chain(&side.count))
    }

    /// Requires one row of `columns` for each row of the first side.
    pub(super) fn expect_result(&self, result: &Tensor, columns: usize) -> Result<()> {
        result.expect_shape(
            &[&self.batch_shape[..], &[self.sides[0].rows(), columns]].concat(),
            "as the rows and their broadcast give",
        )?;
        result.expect_on_device_of(&self.sides[0].tensor)
    }

    pub(super) fn expect_distances(&self, distances: &Tensor, columns: usize) -> Result<()> {
        self.expect_result(distances, columns)?;
        if self.sides[0].tensor.dtype == DType::U8 {
            distances.expect_dtype(DType::F32)
        } else {
            distances.expect_like_or_float32(&self.sides[0].tensor)
        }
    }
}
