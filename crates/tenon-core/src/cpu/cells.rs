//! Bounds-checked access to the elements of CPU tensors. All raw loads and stores of the CPU back ends are here.

use bytemuck::Pod;
use half::bf16;

use super::turn::{SIDE, columns_to_rows, rows_to_columns};
use super::{Real, Threads, halves, prefetch};
use crate::{DType, Device, Result, Tensor};

/// A tensor's elements, addressed by their offset from the first one.
///
/// Several threads may use one `Cells`, provided that no element is written while another thread uses it.
/// Operators meet this by giving each output element to one task.
#[derive(Clone, Copy)]
pub struct Cells<T> {
    origin: *mut T,
    lowest: isize,
    length: usize,
}

// SAFETY: see the type's documentation.
unsafe impl<T: Pod> Send for Cells<T> {}
// SAFETY: see the type's documentation.
unsafe impl<T: Pod> Sync for Cells<T> {}

impl<T: Pod> Cells<T> {
    /// `tensor` has passed [`crate::memory::Operands::admit`].
    pub fn new(tensor: &Tensor) -> Self {
        assert!(tensor.device == Device::Cpu && tensor.dtype.size() == size_of::<T>());
        assert!(tensor.is_empty() || (tensor.address() != 0 && tensor.address().is_multiple_of(size_of::<T>())));
        let reach = tensor.reach();
        Self { origin: tensor.address() as *mut T, lowest: reach.start, length: reach.len() }
    }

    /// The first of `count` elements that lie `stride` apart, all inside the tensor.
    #[inline(always)]
    fn run(&self, at: isize, stride: isize, count: usize) -> *mut T {
        let inside = |offset: isize| (offset.wrapping_sub(self.lowest) as usize) < self.length;
        assert!(count == 0 || (inside(at) && inside(at + stride * (count as isize - 1))), "access outside a tensor");
        self.origin.wrapping_offset(at)
    }

    #[inline(always)]
    pub fn get(&self, at: isize) -> T {
        // SAFETY: `run` checked the bounds.
        unsafe { self.run(at, 0, 1).read() }
    }

    #[inline(always)]
    pub fn set(&self, at: isize, value: T) {
        // SAFETY: `run` checked the bounds.
        unsafe { self.run(at, 0, 1).write(value) }
    }

    pub fn fill(&self, at: isize, count: usize, value: T) {
        // SAFETY: `visit` checked the bounds.
        self.visit(at, 1, 0..count, |cell, _| unsafe { cell.write(value) });
    }

    /// `count` adjacent elements of an input.
    #[inline(always)]
    pub fn slice(&self, at: isize, count: usize) -> &[T] {
        if count == 0 {
            return &[];
        }
        // SAFETY: `run` checked the bounds, and nothing writes to an input during a call.
        unsafe { std::slice::from_raw_parts(self.run(at, 1, count), count) }
    }

    #[inline(always)]
    fn visit<U>(&self, at: isize, stride: isize, values: impl ExactSizeIterator<Item = U>, each: impl Fn(*mut T, U)) {
        let first = self.run(at, stride, values.len());
        // The adjacent case stands apart so that it is vectorised.
        if stride == 1 {
            values.enumerate().for_each(|(i, value)| each(first.wrapping_add(i), value));
        } else {
            values.enumerate().for_each(|(i, value)| each(first.wrapping_offset(i as isize * stride), value));
        }
    }

    #[inline(always)]
    pub fn read<U>(&self, at: isize, stride: isize, values: &mut [U], convert: impl Fn(T) -> U) {
        // SAFETY: `visit` checked the bounds.
        self.visit(at, stride, values.iter_mut(), |cell, value| *value = convert(unsafe { cell.read() }));
    }

    #[inline(always)]
    pub fn write<U: Copy>(&self, at: isize, stride: isize, values: &[U], convert: impl Fn(U) -> T) {
        // SAFETY: `visit` checked the bounds.
        self.visit(at, stride, values.iter(), |cell, &value| unsafe { cell.write(convert(value)) });
    }

    /// See [`Floats::write_turned`].
    fn write_turned<R: Real>(
        &self,
        at: isize,
        stride: isize,
        [height, width]: [usize; 2],
        rows: &[R],
        pitch: usize,
        convert: impl Fn(R) -> T + Copy,
    ) {
        let offset = |row: usize, column: usize| at + row as isize + column as isize * stride;
        let whole = [height / SIDE * SIDE, width / SIDE * SIDE];
        for first in (0..whole[1]).step_by(SIDE) {
            let starts: [_; SIDE] = std::array::from_fn(|c| self.run(offset(0, first + c), 1, height));
            // The next call usually continues these columns.
            starts.iter().for_each(|start| prefetch(start.wrapping_add(height), height));
            for row in (0..whole[0]).step_by(SIDE) {
                for (start, values) in starts.iter().zip(rows_to_columns(&rows[row * pitch + first..], pitch)) {
                    // SAFETY: `run` checked the whole column.
                    unsafe { start.add(row).cast::<[T; SIDE]>().write(values.map(convert)) };
                }
            }
        }
        for row in if whole[1] == width { whole[0] } else { 0 }..height {
            let first = if row < whole[0] { whole[1] } else { 0 };
            self.write(offset(row, first), stride, &rows[row * pitch..][first..width], convert);
        }
    }
}

#[inline(always)]
fn to_bf16<R: Real>(value: R) -> u16 {
    bf16::from_f32(value.to_f32()).to_bits()
}

/// A count that the caller passed as a tensor, within `capacity`. None means all of it.
pub fn clamped_count(count: &Option<Tensor>, capacity: usize) -> usize {
    count.as_ref().map_or(capacity, |count| (Cells::<i32>::new(count).get(0).max(0) as usize).min(capacity))
}

/// A tensor of any float type, converted to and from the type of the computation as it is accessed.
#[derive(Clone, Copy)]
pub enum Floats {
    F16(Cells<u16>),
    BF16(Cells<u16>),
    F32(Cells<f32>),
    F64(Cells<f64>),
}

impl Floats {
    pub fn new(tensor: &Tensor) -> Self {
        match tensor.dtype {
            DType::F16 => Self::F16(Cells::new(tensor)),
            DType::BF16 => Self::BF16(Cells::new(tensor)),
            DType::F32 => Self::F32(Cells::new(tensor)),
            DType::F64 => Self::F64(Cells::new(tensor)),
            other => unreachable!("{other} is not a float type"),
        }
    }

    #[inline(always)]
    pub fn get<R: Real>(&self, at: isize) -> R {
        let mut value = [R::ZERO];
        self.read(at, 0, &mut value);
        value[0]
    }

    #[inline(always)]
    pub fn set<R: Real>(&self, at: isize, value: R) {
        self.write(at, 0, &[value]);
    }

    #[inline(always)]
    pub fn read<R: Real>(&self, at: isize, stride: isize, values: &mut [R]) {
        match self {
            Self::F16(cells) => halves::read(cells, at, stride, values),
            Self::BF16(cells) => cells.read(at, stride, values, |bits| R::from_f32(bf16::from_bits(bits).to_f32())),
            Self::F32(cells) => cells.read(at, stride, values, R::from_f32),
            Self::F64(cells) => cells.read(at, stride, values, R::from_f64),
        }
    }

    #[inline(always)]
    pub fn write<R: Real>(&self, at: isize, stride: isize, values: &[R]) {
        match self {
            Self::F16(cells) => halves::write(cells, at, stride, values),
            Self::BF16(cells) => cells.write(at, stride, values, to_bf16),
            Self::F32(cells) => cells.write(at, stride, values, R::to_f32),
            Self::F64(cells) => cells.write(at, stride, values, R::to_f64),
        }
    }

    /// Of `count` adjacent elements.
    #[inline(always)]
    pub fn prefetch(&self, at: isize, count: usize) {
        match self {
            Self::F16(cells) | Self::BF16(cells) => prefetch(cells.origin.wrapping_offset(at), count),
            Self::F32(cells) => prefetch(cells.origin.wrapping_offset(at), count),
            Self::F64(cells) => prefetch(cells.origin.wrapping_offset(at), count),
        }
    }

    /// Reads a matrix of these sizes and strides into rows that start `pitch` apart.
    pub fn read_matrix<R: Real>(
        &self,
        at: isize,
        strides: [isize; 2],
        sizes: [usize; 2],
        rows: &mut [R],
        pitch: usize,
    ) {
        let offset = |row: usize, column: usize| at + row as isize * strides[0] + column as isize * strides[1];
        if strides[1] == 1 || strides[0] != 1 {
            return (0..sizes[0])
                .for_each(|row| self.read(offset(row, 0), strides[1], &mut rows[row * pitch..][..sizes[1]]));
        }
        // The columns are adjacent, so a few are read along them and turned.
        const RUN: usize = 64;
        let (mut converted, whole) = ([[R::ZERO; RUN]; SIDE], sizes[1] / SIDE * SIDE);
        for row in (0..sizes[0]).step_by(RUN) {
            let (height, rows) = (RUN.min(sizes[0] - row), &mut rows[row * pitch..]);
            for first in (0..whole).step_by(SIDE) {
                let mut columns: [&[R]; SIDE] = [&[]; _];
                for ((column, values), converted) in (first..).zip(&mut columns).zip(&mut converted) {
                    self.prefetch(offset(row + RUN, column), height);
                    *values = self.borrow_or_read(offset(row, column), &mut converted[..height]);
                }
                columns_to_rows(columns, &mut rows[first..], pitch);
            }
            for column in whole..sizes[1] {
                let values = self.borrow_or_read(offset(row, column), &mut converted[0][..height]);
                rows[column..].iter_mut().step_by(pitch).zip(values).for_each(|(to, &value)| *to = value);
            }
        }
    }

    /// As many adjacent elements of an input as `converted` has room for.
    #[inline(always)]
    fn borrow_or_read<'a, R: Real>(&'a self, at: isize, converted: &'a mut [R]) -> &'a [R] {
        if let Some(values) = self.slice(at, converted.len()) {
            return values;
        }
        self.read(at, 1, converted);
        converted
    }

    /// Writes rows that start `pitch` apart as a matrix of these sizes, whose columns are adjacent elements and
    /// start `stride` apart.
    #[inline(always)]
    pub fn write_turned<R: Real>(&self, at: isize, stride: isize, sizes: [usize; 2], rows: &[R], pitch: usize) {
        match self {
            Self::F16(cells) => halves::write_turned(cells, at, stride, sizes, rows, pitch),
            Self::BF16(cells) => cells.write_turned(at, stride, sizes, rows, pitch, to_bf16),
            Self::F32(cells) => cells.write_turned(at, stride, sizes, rows, pitch, R::to_f32),
            Self::F64(cells) => cells.write_turned(at, stride, sizes, rows, pitch, R::to_f64),
        }
    }

    /// Fills the rows of a panel of weights `width` wide, with zeros past `columns`. `strides` are along its
    /// rows and its columns.
    pub fn read_panel<R: Real>(&self, at: isize, strides: [isize; 2], columns: usize, width: usize, panel: &mut [R]) {
        if columns < width {
            panel.fill(R::ZERO);
        }
        self.read_matrix(at, strides, [panel.len() / width, width.min(columns)], panel, width);
    }

    /// Zeroes every element of `tensor`, which is the one that `self` was made from.
    pub fn clear(&self, tensor: &Tensor, threads: &Threads) -> Result<()> {
        const RUN: usize = 1 << 12;
        let (count, gapless, lowest) = (tensor.count(), tensor.is_gapless(), tensor.reach().start);
        threads.for_work(count).for_each((0..count).step_by(RUN), |first| {
            if gapless {
                return self.write(lowest + first as isize, 1, &[0.0f32; RUN][..RUN.min(count - first)]);
            }
            for flat in first..count.min(first + RUN) {
                let axes = tensor.shape().iter().zip(tensor.strides()).rev();
                let (_, at) = axes
                    .fold((flat, 0), |(rest, at), (size, stride)| (rest / size, at + (rest % size) as isize * stride));
                self.set(at, 0.0f32);
            }
        })
    }

    /// `count` adjacent elements of an input, if they already have the type `R`.
    #[inline(always)]
    pub fn slice<R: Real>(&self, at: isize, count: usize) -> Option<&[R]> {
        match self {
            Self::F32(cells) if size_of::<R>() == 4 => Some(bytemuck::cast_slice(cells.slice(at, count))),
            Self::F64(cells) if size_of::<R>() == 8 => Some(bytemuck::cast_slice(cells.slice(at, count))),
            _ => None,
        }
    }
}
