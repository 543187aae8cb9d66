// Euclidean distances on tensor cores, a tile a block. A warp computes its few doubtful pairs again by itself. A tile
// with many is marked for matrix.cu, which runs next.
#include "expanded.cuh"

namespace tenon {

constexpr uint32_t kMostDoubtsOfWarp = 32;

TENON_DEVICE void expanded_matrix(const PairParams& p) {
  const Side &a = p.sides[0], &b = p.sides[1];
  int64_t entry = blockIdx.x;
  const uint32_t first_column = take(entry, b.padded_rows / PAIR_TILE) * PAIR_TILE,
                 row = take(entry, a.padded_rows / PAIR_TILE) * PAIR_TILE + first_tile_row();
  const Offsets offsets(p.axes, entry);
  const size_t own = offsets.at[0] * a.padded_rows + row, others = offsets.at[1] * b.padded_rows + first_column;
  auto pipe = pipe_of<f32>(b.weights, others / PAIR_TILE * (b.pitch / kStageWords), b.pitch / kStageWords);
  PairProduct<f32> product;
  multiply_tile<f32>(product, pipe, a, own);

  // The error is under 8e-6 of the squared lengths, and a root halves it.
  const float trusted_share = p.metric == METRIC_SQUARED ? 0.4f : 0.21f;
  auto& sums = product.totals();
  uint32_t doubts[2] = {};
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float square = a.squares[own + r];
    const int64_t start = offsets.at[2] + offset_in(p.output, row + r, first_column);
    float* const target = static_cast<float*>(p.output.data) + start;
    const bool aligned = p.output.bytes == 4 && p.output.strides[1] == 1 && aligned_for<Four<float>>(target);
#pragma unroll
    for (int first = 0; first < kLaneColumns; first += 4) {
      const uint32_t column = lane_channel(first);
      Four<float> d = load_four(b.squares + others + column);
      const int columns = row + r < a.rows ? int(b.rows - first_column - column) : 0;
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const float both = square + d.at[c];
        d.at[c] = fmaf(-2, sums[sum_index(r, first + c)], both);
        doubts[r] |= uint32_t(c < columns && !(d.at[c] >= trusted_share * both)) << (first + c);
        if (p.metric == METRIC_EUCLIDEAN) asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(d.at[c]));
      }
      if (aligned && columns >= 4) *reinterpret_cast<Four<float>*>(target + column) = d;
      else if (columns > 0)
        store_each(p.output, start + column * p.output.strides[1], columns, d.at[0], d.at[1], d.at[2], d.at[3]);
    }
  }

  uint64_t pending = doubts[0] | uint64_t{doubts[1]} << kLaneColumns;
  const bool redo = __syncthreads_or(warp_sum(__popcll(pending)) > kMostDoubtsOfWarp);
  if (threadIdx.x == 0) p.redo[blockIdx.x] = redo;
  while (const uint32_t lanes = redo ? 0 : __ballot_sync(kAllLanes, pending != 0)) {
    const uint32_t owner = __ffs(lanes) - 1, bit = __ffsll(pending) - 1, r = bit / kLaneColumns,
                   column = lane_channel(bit % kLaneColumns);
    const float d =
        distance_by_warp(p, __shfl_sync(kAllLanes, own + r, owner), others + __shfl_sync(kAllLanes, column, owner));
    if (threadIdx.x % 32 != owner) continue;
    store_any(p.output, offsets.at[2] + offset_in(p.output, row + r, first_column + column), d);
    pending &= pending - 1;
  }
}

}  // namespace tenon

TENON_RESIDENT_KERNEL(distance_expanded_matrix, PairParams, 1) { tenon::expanded_matrix(p); }
