//! Float16 conversions, a run at a time: the processor's instruction is chosen at run time, once for each call.

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use super::{Cells, Real};

const RUN: usize = 64;

pub fn read<R: Real>(cells: &Cells<u16>, at: isize, stride: isize, values: &mut [R]) {
    if let [value] = values {
        return *value = R::from_f32(f16::from_bits(cells.get(at)).to_f32());
    }
    let (mut halves, mut floats) = ([0u16; RUN], [0.0; RUN]);
    for (index, values) in values.chunks_mut(RUN).enumerate() {
        let (halves, floats) = (&mut halves[..values.len()], &mut floats[..values.len()]);
        cells.read(at + (index * RUN) as isize * stride, stride, halves, |bits| bits);
        halves.reinterpret_cast::<f16>().convert_to_f32_slice(floats);
        values.iter_mut().zip(floats).for_each(|(value, float)| *value = R::from_f32(*float));
    }
}

pub fn write<R: Real>(cells: &Cells<u16>, at: isize, stride: isize, values: &[R]) {
    if let [value] = values {
        return cells.set(at, f16::from_f32(value.to_f32()).to_bits());
    }
    let (mut halves, mut floats) = ([f16::ZERO; RUN], [0.0; RUN]);
    for (index, values) in values.chunks(RUN).enumerate() {
        let (halves, floats) = (&mut halves[..values.len()], &mut floats[..values.len()]);
        floats.iter_mut().zip(values).for_each(|(float, value)| *float = value.to_f32());
        halves.convert_from_f32_slice(floats);
        cells.write(at + (index * RUN) as isize * stride, stride, halves, f16::to_bits);
    }
}

/// As [`super::Floats::write_turned`].
pub fn write_turned<R: Real>(
    cells: &Cells<u16>,
    at: isize,
    stride: isize,
    [height, width]: [usize; 2],
    rows: &[R],
    pitch: usize,
) {
    let mut column = [R::ZERO; RUN];
    for first in (0..height).step_by(RUN) {
        let column = &mut column[..RUN.min(height - first)];
        for index in 0..width {
            column
                .iter_mut()
                .zip(rows[first * pitch + index..].iter().step_by(pitch))
                .for_each(|(to, from)| *to = *from);
            write(cells, at + first as isize + index as isize * stride, 1, column);
        }
    }
}
