// Features at points. Each point's corners are located once. For the gradient they are sorted by site, so that each
// site gathers its own in a fixed order.
#include "common/epilogue.cuh"
#include "hash.cuh"
#include "reduce.cuh"

namespace tenon {

TENON_DEVICE void locate(const InterpolateParams& p, int64_t point) {
  const Grid& grid = p.sites.grid;
  const uint32_t first = point << p.shift, corners = 1 << p.shift;
  double total = 0;
  for (uint32_t corner = 0; corner < corners; ++corner) {
    Site site{sample_of(p.batch_indices, point), {}};
    double weight = 1;
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      const int column = axis + int(grid.dimensions) - kAxes;
      if (column < 0) continue;
      const double value = load_any(p.points, offset_in(p.points, point, column));
      const double position = (p.points.bytes == 8 ? __dmul_rn(value - p.origin, p.scale)
                                                   : __fmul_rn(__fsub_rn(value, p.origin), p.scale)) -
                              (p.shift ? 0.5 : 0);
      const double fraction = p.shift ? position - floor(position) : 0;
      const bool far = corner >> column & 1;
      site.at[axis] = fabs(position) < 1e12 ? int64_t(floor(position)) + far : INT64_MAX;
      weight *= far ? fraction : 1 - fraction;
    }
    const uint32_t row = weight > 0 ? find(p.hash, key_of(grid, site)) : kNoRow;
    p.rows[first + corner] = min(row, p.sites.capacity), p.weights[first + corner] = weight;
    total += row != kNoRow ? weight : 0;
  }
  for (uint32_t corner = 0; corner < corners; ++corner) p.weights[first + corner] /= total;
}

// An item is one chunk of one point's result, or of one site's gradient.
template <class T, bool kBackward>
TENON_DEVICE void blend(const InterpolateParams& p) {
  constexpr int N = kChunkElements<T>;
  const uint32_t chunks = (p.channels + N - 1) / N, corners = p.point_rows << p.shift;
  const AnyFloats &source = kBackward ? p.output : p.features, &target = kBackward ? p.features : p.output;
  for_each_item(int64_t{kBackward ? p.sites.capacity : p.point_rows} * chunks, [&](int64_t row) {
    const uint32_t column = take(row, chunks) * N;
    const uint32_t end = kBackward ? lower_bound(p.sorted_rows, corners, row + 1) : (row + 1) << p.shift;
    Sum<T> sums[N] = {};
    for (uint32_t at = kBackward ? lower_bound(p.sorted_rows, end, row) : row << p.shift; at < end; ++at) {
      const uint32_t corner = kBackward ? p.sorted_corners[at] : at, from = kBackward ? corner >> p.shift : p.rows[at];
      if (!kBackward && from == p.sites.capacity) continue;
      const auto values =
          widen_chunk<T>(gather_chunk(static_cast<const T*>(source.data) + offset_in(source, from, column),
                                      source.strides[1], p.channels - column));
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += Sum<T>(p.weights[corner]) * values.at[i];
    }
    store_run(target, row, column, p.channels - column, narrow_all<T, N>(sums, 1));
  });
}

}  // namespace tenon

TENON_KERNEL(sparse_interpolate_locate, InterpolateParams) {
  tenon::for_each_item(p.point_rows, [&](int64_t point) { tenon::locate(p, point); });
}

#define TENON_BLEND(T)                                                                           \
  TENON_KERNEL(sparse_interpolate_forward_##T, InterpolateParams) { tenon::blend<T, false>(p); } \
  TENON_KERNEL(sparse_interpolate_backward_##T, InterpolateParams) { tenon::blend<T, true>(p); }
TENON_FOR_EACH_FLOAT(TENON_BLEND)
