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

/// Adds `rows[r] · panel` to the values of `sums` from `targets[r]` on.
#[inline(always)]
pub fn accumulate<S: Simd, R: Real>(
    simd: S,
    rows: [&[R]; TILE_ROWS],
    panel: &[R],
    sums: &mut [R],
    targets: [usize; TILE_ROWS],
) {
    let lanes = R::lanes::<S>();
    let depth = panel.len() / (TILE_VECTORS * lanes);
    assert!(rows.iter().all(|row| row.len() >= depth));
    let mut tile = [[R::splat(simd, R::ZERO); TILE_VECTORS]; TILE_ROWS];
    for (k, weights) in panel.chunks_exact(TILE_VECTORS * lanes).enumerate() {
        let weights = [R::load::<S>(weights), R::load::<S>(&weights[lanes..])];
        for r in 0..TILE_ROWS {
            // SAFETY: `k < depth`, checked against every row above. The compiler keeps six checks a step otherwise.
            let value = R::splat(simd, unsafe { *rows[r].get_unchecked(k) });
            for v in 0..TILE_VECTORS {
                tile[r][v] = R::mul_add(simd, value, weights[v], tile[r][v]);
            }
        }
    }
    for r in 0..TILE_ROWS {
        let sums = &mut sums[targets[r]..][..TILE_VECTORS * lanes];
        for v in 0..TILE_VECTORS {
            let total = R::add_vectors(simd, R::load::<S>(&sums[v * lanes..]), tile[r][v]);
            R::store::<S>(&mut sums[v * lanes..], total);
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
