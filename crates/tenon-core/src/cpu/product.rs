//! The register tile behind every CPU product.
//!
//! The right operand is packed in panels: `depth` rows of [`panel_width`] values. The left operand's rows
//! are separate slices, so a gather costs no copy.

use pulp::Simd;

use super::{Isa, Real};

/// Rows in a register tile. Six rows of two vectors fill AVX2's sixteen registers.
pub const TILE_ROWS: usize = 6;
const TILE_VECTORS: usize = 2;

pub fn panel_width<R: Real>(isa: Isa) -> usize {
    TILE_VECTORS * isa.lanes::<R>()
}

/// [`accumulate`] for each of `tiles` tiles with every panel. `tile` gives one's rows and its targets for the first panel.
#[inline(always)]
pub fn multiply<'a, S: Simd, R: Real>(
    simd: S,
    mut panels: impl Iterator<Item = &'a [R]>,
    tiles: usize,
    tile: impl Fn(usize) -> ([&'a [R]; TILE_ROWS], [usize; TILE_ROWS]),
    sums: &mut [R],
) {
    // AVX-512 has the registers for two panels at once, which saves loads.
    let (paired, width, mut column) = (size_of::<S::f32s>() == 64, TILE_VECTORS * R::lanes::<S>(), 0);
    while let Some(first) = panels.next() {
        let (second, sums) = (if paired { panels.next() } else { None }, &mut sums[column..]);
        for index in 0..tiles {
            let (rows, targets) = tile(index);
            match second {
                Some(second) => accumulate(simd, rows, [first, second], sums, targets),
                None => accumulate(simd, rows, [first], sums, targets),
            }
        }
        column += width << usize::from(paired);
    }
}

/// Adds `rows[r] · panels`, side by side, to the values of `sums` from `targets[r]` on.
#[inline(always)]
pub fn accumulate<S: Simd, R: Real, const PANELS: usize>(
    simd: S,
    rows: [&[R]; TILE_ROWS],
    panels: [&[R]; PANELS],
    sums: &mut [R],
    targets: [usize; TILE_ROWS],
) {
    let (lanes, width) = (R::lanes::<S>(), TILE_VECTORS * R::lanes::<S>());
    let depth = panels[0].len() / width;
    assert!(rows.iter().all(|row| row.len() >= depth) && panels.iter().all(|panel| panel.len() >= depth * width));
    let zeros = [[R::splat(simd, R::ZERO); TILE_VECTORS]; PANELS];
    let mut tile = [zeros; TILE_ROWS];
    for k in 0..depth {
        let mut weights = zeros;
        for p in 0..PANELS {
            // SAFETY: `k < depth`, checked against every panel above. The compiler keeps a check a step otherwise.
            let values = unsafe { panels[p].get_unchecked(k * width..(k + 1) * width) };
            weights[p] = [R::load::<S>(values), R::load::<S>(&values[lanes..])];
        }
        for r in 0..TILE_ROWS {
            // SAFETY: likewise for every row.
            let value = R::splat(simd, unsafe { *rows[r].get_unchecked(k) });
            for p in 0..PANELS {
                for v in 0..TILE_VECTORS {
                    tile[r][p][v] = R::mul_add(simd, value, weights[p][v], tile[r][p][v]);
                }
            }
        }
    }
    for r in 0..TILE_ROWS {
        let sums = &mut sums[targets[r]..][..PANELS * width];
        for p in 0..PANELS {
            for v in 0..TILE_VECTORS {
                let sums = &mut sums[p * width + v * lanes..];
                R::store::<S>(sums, R::add_vectors(simd, R::load::<S>(sums), tile[r][p][v]));
            }
        }
    }
}

/// Rows that lie `pitch` apart.
#[derive(Clone, Copy)]
pub struct Pitched<'a, R> {
    pub values: &'a [R],
    pub pitch: usize,
}

/// Adds `left[k][i] * right[k][j]` over `count` rows k to `totals[i * columns + j]`, as a weight's gradient needs.
/// `columns` is whole panels. Up to `TILE_ROWS - 1` values past the last i are read and ignored.
#[inline(always)]
pub fn add_outer_products<S: Simd, R: Real>(
    simd: S,
    [left, right]: [Pitched<R>; 2],
    count: usize,
    columns: usize,
    totals: &mut [f64],
) {
    let (lanes, mut sums) = (R::lanes::<S>(), [R::ZERO; 32]);
    for column in (0..columns).step_by(TILE_VECTORS * lanes) {
        for (index, totals) in totals.chunks_mut(TILE_ROWS * columns).enumerate() {
            let mut tile = [[R::splat(simd, R::ZERO); TILE_VECTORS]; TILE_ROWS];
            for k in 0..count {
                let factors = &left.values[k * left.pitch + index * TILE_ROWS..][..TILE_ROWS];
                let values = &right.values[k * right.pitch + column..][..TILE_VECTORS * lanes];
                let values = [R::load::<S>(values), R::load::<S>(&values[lanes..])];
                for r in 0..TILE_ROWS {
                    for v in 0..TILE_VECTORS {
                        tile[r][v] = R::mul_add(simd, R::splat(simd, factors[r]), values[v], tile[r][v]);
                    }
                }
            }
            for (vectors, totals) in tile.into_iter().zip(totals.chunks_exact_mut(columns)) {
                R::store::<S>(&mut sums, vectors[0]);
                R::store::<S>(&mut sums[lanes..], vectors[1]);
                totals[column..][..TILE_VECTORS * lanes]
                    .iter_mut()
                    .zip(sums)
                    .for_each(|(total, sum)| *total += sum.to_f64());
            }
        }
    }
}
