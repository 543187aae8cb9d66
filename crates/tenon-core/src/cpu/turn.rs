//! Transposition, between planes of channels and rows of pixels.

use std::array::from_fn;

use super::Real;

/// The side of the blocks that are turned in registers.
pub const SIDE: usize = 4;

#[inline(always)]
fn turn<R: Real>(block: [[R; SIDE]; SIDE]) -> [[R; SIDE]; SIDE] {
    // The compiler moves these one by one otherwise.
    #[cfg(target_arch = "x86_64")]
    if size_of::<R>() == size_of::<f32>() {
        let [mut a, mut b, mut c, mut d] = block.map(bytemuck::cast);
        // SAFETY: every x86-64 processor has SSE.
        unsafe { std::arch::x86_64::_MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d) };
        return [a, b, c, d].map(bytemuck::cast);
    }
    from_fn(|row| from_fn(|column| block[column][row]))
}

/// Copies columns of one length to the start of rows that lie `pitch` apart.
#[inline(always)]
pub fn columns_to_rows<R: Real>(columns: [&[R]; SIDE], rows: &mut [R], pitch: usize) {
    let (count, [a, b, c, d]) = (columns[0].len(), columns);
    let blocks = a.as_chunks().0.iter().zip(b.as_chunks().0).zip(c.as_chunks().0).zip(d.as_chunks().0);
    for (index, (((a, b), c), d)) in blocks.enumerate() {
        let rows = &mut rows[index * SIDE * pitch..][..(SIDE - 1) * pitch + SIDE];
        for (row, values) in turn([*a, *b, *c, *d]).iter().enumerate() {
            rows[row * pitch..row * pitch + SIDE].copy_from_slice(values);
        }
    }
    for row in count / SIDE * SIDE..count {
        rows[row * pitch..][..SIDE].copy_from_slice(&[a[row], b[row], c[row], d[row]]);
    }
}

/// The starts of the first rows of those that lie `pitch` apart, as columns.
#[inline(always)]
pub fn rows_to_columns<R: Real>(rows: &[R], pitch: usize) -> [[R; SIDE]; SIDE] {
    let mut block = [[R::ZERO; SIDE]; SIDE];
    for (row, values) in block.iter_mut().enumerate() {
        values.copy_from_slice(&rows[row * pitch..row * pitch + SIDE]);
    }
    turn(block)
}
