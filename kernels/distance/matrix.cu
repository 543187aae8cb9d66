// The whole matrix of distances. Blocks stride over its tiles.
#include "tile.cuh"

namespace tenon {

template <Term kTerm>
TENON_DEVICE void matrix(const PairParams& p) {
  using Real = RealOf<kTerm>;
  const uint32_t down = p.sides[0].padded_rows / PAIR_TILE, across = p.sides[1].padded_rows / PAIR_TILE;
  for (int64_t index = blockIdx.x; index < p.axes.count * down * across; index += gridDim.x) {
    if (p.redo && !p.redo[index]) continue;
    int64_t entry = index;
    const uint32_t first_column = take(entry, across) * PAIR_TILE, first_row = take(entry, down) * PAIR_TILE;
    const uint32_t warp_row = threadIdx.x / 32 * kWarpRows, column = first_column + threadIdx.x % 32 * 4;
    const Offsets offsets(p.axes, entry);
    const int rows = p.sides[0].rows - first_row - warp_row, columns = p.sides[1].rows - column;
    const int64_t start = offsets.at[2] + offset_in(p.output, first_row + warp_row, column);
    Real* const target = static_cast<Real*>(p.output.data) + start;
    const bool adjacent = p.output.bytes == sizeof(Real) && p.output.strides[1] == 1 && columns >= 4;
    const bool aligned = adjacent && p.output.strides[0] % 4 == 0 && aligned_for<Four<Real>>(target);

    const TilePosition tile{{offsets.at[0], offsets.at[1]}, {first_row, first_column}, warp_row, rows > 0};
    compute_tile<kTerm>(p, tile, [&](int r, const Four<Real>& d) {
      if (r >= rows) return;
      Real* row = target + r * p.output.strides[0];
      if (aligned) *reinterpret_cast<Four<Real>*>(row) = d;
      else if (adjacent) row[0] = d.at[0], row[1] = d.at[1], row[2] = d.at[2], row[3] = d.at[3];
      else store_each(p.output, start + r * p.output.strides[0], columns, d.at[0], d.at[1], d.at[2], d.at[3]);
    });
  }
}

}  // namespace tenon

#define TENON_MATRIX(term, blocks) \
  TENON_RESIDENT_KERNEL(distance_matrix_##term, PairParams, blocks) { tenon::matrix<tenon::Term::term>(p); }
TENON_FOR_EACH_TERM(TENON_MATRIX)
