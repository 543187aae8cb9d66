//! The values between layers.

use std::ops::Range;

use tenon_core::{DType, Result, supported};
use tenon_cuda::params::{Divisor, Strided};
use tenon_runtime::{Array, Queue};

use crate::params::RowsParams;

/// An image with its channels last, or segments of rows whose counts may live on the device. Clones share the memory.
#[derive(Clone)]
pub struct Rows {
    array: Array,
    /// The height and the width, or the segments and the rows of each.
    pub sizes: [usize; 2],
    pub channels: usize,
    first_channel: usize,
    pitch: usize,
    /// The address of an int32 for each segment, and how many rows one of its units is.
    counts: Option<(usize, usize)>,
}

impl Rows {
    /// The channels are a multiple of this, which fills a chunk in either type.
    pub const CHANNEL_STEP: usize = 8;
    /// The rows of a counted segment are a multiple of this, so that no tile has two segments.
    pub const ROW_STEP: usize = 128;

    pub fn new(queue: &Queue, dtype: DType, sizes: [usize; 2], channels: usize) -> Result<Self> {
        assert!(channels.is_multiple_of(Self::CHANNEL_STEP));
        let array = queue.empty(dtype, &[sizes[0], sizes[1], channels])?;
        Self { array, sizes, channels, first_channel: 0, pitch: channels, counts: None }.within_limits()
    }

    fn within_limits(self) -> Result<Self> {
        supported!(self.count() <= 1 << 30, "a layer would have {} rows; the limit is 2^30", self.count());
        Ok(self)
    }

    /// With only so many rows of each segment in use.
    pub fn counted(&self, counts: usize) -> Self {
        assert!(self.sizes[1].is_multiple_of(Self::ROW_STEP));
        Self { counts: Some((counts, 1)), ..self.clone() }
    }

    /// New memory for as many rows, counted alike.
    pub fn beside(&self, queue: &Queue, dtype: DType, channels: usize) -> Result<Self> {
        Ok(Self { counts: self.counts, ..Self::new(queue, dtype, self.sizes, channels)? })
    }

    pub fn part(&self, channels: Range<usize>) -> Self {
        assert!(channels.end <= self.channels);
        Self { first_channel: self.first_channel + channels.start, channels: channels.len(), ..self.clone() }
    }

    /// The same values in rows of another width, of which one is a multiple of the other.
    pub fn recut(&self, channels: usize) -> Result<Self> {
        assert_eq!(self.pitch, self.channels);
        let scaled = |rows: usize| rows * self.channels / channels;
        let (sizes, counts) =
            ([self.sizes[0], scaled(self.sizes[1])], self.counts.map(|(counts, each)| (counts, scaled(each))));
        Self { sizes, channels, pitch: channels, counts, ..self.clone() }.within_limits()
    }

    pub fn count(&self) -> usize {
        self.sizes[0] * self.sizes[1]
    }

    pub fn dtype(&self) -> DType {
        self.array.tensor().dtype
    }

    /// The first `channels` as a tensor [1, channels, height, width], for an operator.
    pub fn as_image(&self, channels: usize) -> Array {
        let (shape, strides) =
            ([1, channels, self.sizes[0], self.sizes[1]], [0, 1, self.sizes[1] * self.pitch, self.pitch]);
        self.array.view(self.dtype(), self.first_channel * self.dtype().size(), &shape, &strides.map(|it| it as isize))
    }

    /// All its memory, as [rows, pitch].
    pub fn memory(&self) -> Array {
        self.array.reshaped(&[self.count(), self.pitch])
    }

    pub fn strided(&self) -> Strided {
        let data = (self.array.address() + self.first_channel * self.dtype().size()) as _;
        Strided { float32: self.dtype() == DType::F32, ..Strided::rows(data, self.pitch) }
    }

    pub(super) fn params(&self) -> RowsParams {
        let (counts, each) = self.counts.unwrap_or_default();
        RowsParams {
            data: self.strided().data,
            pitch: self.pitch as i64,
            count: self.count() as u32,
            span: Divisor::new(self.sizes[1]),
            counts: counts as _,
            each: each as u32,
        }
    }
}
