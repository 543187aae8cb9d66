// Features at points. Each point's corners are located once. For the gradient they are sorted by site, so that each
// site gathers its own in a fixed order.
#include "common/epilogue.cuh"
#include "hash.cuh"
#include "runs.cuh"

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

// One chunk of a row, times a corner's weight.
template <class T>
TENON_DEVICE auto weighted_chunk(const InterpolateParams& p, const AnyFloats& source, uint32_t row, uint32_t chunk,
                                 uint32_t corner) {
  const uint32_t column = chunk * kChunkElements<T>;
  const T* const first = static_cast<const T*>(source.data) + offset_in(source, row, column);
  auto values = widen_chunk<T>(gather_chunk(first, source.strides[1], p.channels - column));
#pragma unroll
  for (int i = 0; i < kChunkElements<T>; ++i) values.at[i] *= Sum<T>(p.weights[corner]);
  return values;
}

// What each sorted corner passes back to its site. A column is a chunk.
template <class T>
struct CornerGradients {
  using Value = Vector<Sum<T>, kChunkElements<T>>;
  const InterpolateParams& p;

  TENON_DEVICE Value at(uint32_t position, uint32_t chunk) const {
    const uint32_t corner = p.sorted_corners[position];
    return weighted_chunk<T>(p, p.output, corner >> p.shift, chunk, corner);
  }
  static TENON_DEVICE Value combine(Value earlier, const Value& later) {
#pragma unroll
    for (int i = 0; i < kChunkElements<T>; ++i) earlier.at[i] += later.at[i];
    return earlier;
  }
};

// An item is one chunk of one of `rows` rows of `target`, whose sums `total(row, chunk)` gives.
template <class T, class Total>
TENON_DEVICE void store_chunks(const InterpolateParams& p, const AnyFloats& target, uint32_t rows, Total total) {
  constexpr int N = kChunkElements<T>;
  const uint32_t chunks = (p.channels + N - 1) / N;
  for_each_item(int64_t{rows} * chunks, [&](int64_t row) {
    const uint32_t chunk = take(row, chunks);
    store_run(target, row, chunk * N, p.channels - chunk * N, narrow_all<T, N>(total(row, chunk).at, 1));
  });
}

template <class T>
TENON_DEVICE void blend_corners(const InterpolateParams& p) {
  store_chunks<T>(p, p.output, p.point_rows, [&](uint32_t point, uint32_t chunk) {
    typename CornerGradients<T>::Value sums{};
    for (uint32_t corner = point << p.shift; corner < (point + 1) << p.shift; ++corner) {
      if (p.rows[corner] != p.sites.capacity)
        sums = CornerGradients<T>::combine(sums, weighted_chunk<T>(p, p.features, p.rows[corner], chunk, corner));
    }
    return sums;
  });
}

template <class T>
TENON_DEVICE void gather_gradients(const InterpolateParams& p) {
  store_chunks<T>(p, p.features, p.sites.capacity, [&](uint32_t site, uint32_t chunk) {
    const uint32_t start = lower_bound(p.runs.keys, p.runs.count, site);
    const bool has_any = start < p.runs.count && p.runs.keys[start] == site;
    const uint32_t length = has_any ? end_of_run(p.runs.keys, start, p.runs.count) - start : 0;
    return total_of_run(p.runs, CornerGradients<T>{p}, start, length, chunk);
  });
}

}  // namespace tenon

TENON_KERNEL(sparse_interpolate_locate, InterpolateParams) {
  tenon::for_each_item(p.point_rows, [&](int64_t point) { tenon::locate(p, point); });
}

#define TENON_BLEND(T)                                                                            \
  TENON_KERNEL(sparse_interpolate_forward_##T, InterpolateParams) { tenon::blend_corners<T>(p); } \
  TENON_KERNEL(sparse_interpolate_pieces_##T, InterpolateParams) {                                \
    tenon::total_pieces(p.runs, tenon::CornerGradients<T>{p}, p.sites.capacity);                  \
  }                                                                                               \
  TENON_KERNEL(sparse_interpolate_backward_##T, InterpolateParams) { tenon::gather_gradients<T>(p); }
TENON_FOR_EACH_FLOAT(TENON_BLEND)
