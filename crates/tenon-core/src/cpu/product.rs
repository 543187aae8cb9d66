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
