//! A list of sites and its grid.

use tenon_core::ffi::read_struct;
use tenon_core::{DType, Result, Tensor, require, supported};

use crate::ffi::tenon_sparse_sites;
use crate::geometry::AXES;
use crate::params::Grid;

/// Rows are int32.
pub const MAX_ROWS: usize = i32::MAX as usize;

/// Leaves room to add a window to any coordinate in 32 bits.
pub const MAX_EXTENT: i64 = 1 << 30;

#[derive(Clone, Copy, Debug)]
pub struct Sites {
    pub coordinates: Tensor,
    pub count: Option<Tensor>,
    pub grid: Grid,
    pub expected: usize,
}

/// What messages call the struct, its coordinates and its count.
type Names = [&'static str; 3];

impl Sites {
    pub const INPUT: Names = ["input", "input.coordinates", "input.count"];
    pub const OUTPUT: Names = ["output", "output.coordinates", "output.count"];
    pub const ONLY: Names = ["sites", "sites.coordinates", "sites.count"];

    /// # Safety
    /// `raw` is null or readable, and its tensors are as [`Tensor::read`] requires.
    pub unsafe fn read([name, coordinates, count]: Names, raw: *const tenon_sparse_sites) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (raw, coordinates, count) = unsafe {
            let raw = read_struct(name, raw)?;
            (raw, Tensor::read(coordinates, raw.coordinates)?, Tensor::read_optional(count, raw.count)?)
        };
        require!(raw.expected_count >= 0, "{name}.expected_count is {}; it cannot be negative", raw.expected_count);
        let grid = grid(name, Self::dimensions(&coordinates)?, raw.batch_size, raw.spatial_shape)?;
        Self::new(coordinates, count, grid, raw.expected_count as usize)
    }

    pub(super) fn dimensions(coordinates: &Tensor) -> Result<usize> {
        let ([rows, columns], name) = (coordinates.sizes("[capacity, 1 + D]")?, coordinates.name);
        require!(
            (2..=1 + AXES).contains(&columns),
            "{name} has {columns} columns; it needs a batch index and 1 to 4 coordinates"
        );
        supported!(rows <= MAX_ROWS, "{name} has {rows} rows; the limit is 2^31 - 1");
        coordinates.expect_dtype(DType::I32).map(|()| columns - 1)
    }

    pub(super) fn new(coordinates: Tensor, count: Option<Tensor>, grid: Grid, expected: usize) -> Result<Self> {
        count.iter().try_for_each(|count| count.expect_count_beside(&coordinates))?;
        let capacity = coordinates.shape()[0];
        Ok(Self { coordinates, count, grid, expected: if expected == 0 { capacity } else { expected.min(capacity) } })
    }

    pub fn capacity(&self) -> usize {
        self.coordinates.shape()[0]
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        [&self.coordinates].into_iter().chain(&self.count)
    }

    /// As `tenon_sparse_sites` has it.
    pub fn spatial_shape(&self) -> [i64; AXES] {
        let sizes = &self.grid.extent[self.grid.first_axis()..];
        std::array::from_fn(|axis| sizes.get(axis).copied().filter(|_| self.grid.is_bounded()).unwrap_or(0))
    }

    /// For sites that a call writes.
    pub(super) fn expect_count(&self, name: &str) -> Result<()> {
        require!(self.count.is_some(), "{name}.count is null; the call writes the number of sites there");
        Ok(())
    }

    /// For the two sides of one layer.
    pub(super) fn expect_beside(&self, input: &Self) -> Result<()> {
        let (ours, theirs) = (&self.grid, &input.grid);
        require!(
            ours.dimensions == theirs.dimensions,
            "output has {} dimensions but input has {}",
            ours.dimensions,
            theirs.dimensions
        );
        require!(
            ours.batch_size == theirs.batch_size,
            "output.batch_size is {} but input's is {}",
            ours.batch_size,
            theirs.batch_size
        );
        self.coordinates.expect_on_device_of(&input.coordinates)
    }

    /// Requires a float row for each row of coordinates, and returns the number of channels.
    pub(super) fn channels_of(&self, features: &Tensor) -> Result<usize> {
        let [_, channels] = features.sizes("[capacity, C]")?;
        expect_few_channels(features)?;
        features.expect_shape(&[self.capacity(), channels], "with one row for each row of coordinates")?;
        features.expect_float()?;
        features.expect_on_device_of(&self.coordinates).map(|()| channels)
    }
}

pub(super) fn expect_few_channels(tensor: &Tensor) -> Result<()> {
    supported!(
        tensor.shape()[1] <= MAX_ROWS,
        "{} has {} channels; the limit is 2^31 - 1",
        tensor.name,
        tensor.shape()[1]
    );
    Ok(())
}

/// An unbounded grid gets the largest power-of-two limit for which keys fit in 64 bits.
pub(super) fn grid(name: &str, dimensions: usize, batch_size: i64, shape: [i64; AXES]) -> Result<Grid> {
    require!(
        (1..=MAX_ROWS as i64).contains(&batch_size),
        "{name}.batch_size is {batch_size}; it must be from 1 to 2^31 - 1"
    );
    let with = |lower: i64, size: &dyn Fn(usize) -> i64| {
        let own = |axis: usize| axis.checked_sub(AXES - dimensions);
        let (lower, extent) = (
            std::array::from_fn(|axis| own(axis).map_or(0, |_| lower)),
            std::array::from_fn(|axis| own(axis).map_or(1, size)),
        );
        Grid { batch_size, lower, extent, dimensions: dimensions as i64 }
    };
    let fits = |grid: &Grid| grid.volume() < u128::from(u64::MAX);
    if shape == [0; AXES] {
        let limits = (1..=MAX_EXTENT.ilog2()).rev().map(|bits| with(-(1 << bits), &|_| (2 << bits) + 1));
        return Ok(limits.into_iter().find(fits).expect("the smallest limit fits any batch"));
    }
    let (sizes, rest) = shape.split_at(dimensions);
    require!(
        sizes.iter().all(|&size| size >= 1) && rest.iter().all(|&size| size == 0),
        "{name}.spatial_shape is {shape:?}; it must be {dimensions} positive sizes and then zeros, or all zeros for no bounds"
    );
    let grid = with(0, &|axis| sizes[axis]);
    supported!(
        sizes.iter().all(|&size| size <= MAX_EXTENT) && fits(&grid),
        "{name} has spatial_shape {sizes:?} and batch_size {batch_size}; the limits are 2^30 an axis and 2^64 - 2 cells in all"
    );
    Ok(grid)
}
