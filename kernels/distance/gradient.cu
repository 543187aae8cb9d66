// One side's gradient: for each of its elements, a sum over the other side's rows of a term of their difference.
//
// A block owns a tile of the gradient and one share of that sum, which it walks in rounds of GRADIENT_DEPTH rows.
// In a wide tile a warp has eight rows and a lane four columns. In a narrow one a thread has one whole row and a
// quarter of each round. A second kernel adds up the parts in order, so there are no atomics.
#include "slopes.cuh"

namespace tenon {

// Sums move to memory after this many rounds, which keeps long ones accurate.
constexpr uint32_t kFlushRounds = 128;

template <Slope kSlope, bool kNarrow, class Real>
TENON_DEVICE void gradient(const GradientParams& p) {
  using Four = Vector<Real, 4>;
  constexpr int kRows = kNarrow ? 1 : 8, kFours = kNarrow ? 1 : GRADIENT_COLUMNS / 4,
                kEach = GRADIENT_ROWS * GRADIENT_DEPTH / BLOCK_THREADS;
  constexpr int kDepth = GRADIENT_DEPTH, kPitch = GRADIENT_ROWS + (kNarrow ? 1 : 4);
  // Float64 has no room to stage the other side.
  constexpr bool kStaged = sizeof(Real) == 4 && !kNarrow, kKeepsDistances = kSlope >= Slope::largest;
  __shared__ __align__(16) Real weights[kDepth][kPitch], distances[kKeepsDistances ? kDepth : 1][kPitch];
  __shared__ Four others[kStaged ? kDepth : 1][kFours];
  const Side &own = p.sides[0], &other = p.sides[1];
  const uint32_t down = (own.rows + GRADIENT_ROWS - 1) / GRADIENT_ROWS,
                 across = (own.width + GRADIENT_COLUMNS - 1) / GRADIENT_COLUMNS;
  const uint32_t entry_rounds = (other.rows + kDepth - 1) / kDepth, fours = own.width / 4;
  // A narrow Euclidean distance is cheaper to compute again than to load.
  const bool recomputes = kNarrow && kSlope == Slope::linear && p.metric == METRIC_EUCLIDEAN && sizeof(Real) == 4;
  const bool loads_distances = kKeepsDistances || (p.metric == METRIC_EUCLIDEAN && !recomputes);
  // Lanes run along whichever axis of the incoming gradient is adjacent in memory.
  const bool along_rows = llabs(p.incoming.strides[0]) < llabs(p.incoming.strides[1]);
  const uint32_t load_row = along_rows ? threadIdx.x % GRADIENT_ROWS : threadIdx.x / kDepth,
                 load_j = along_rows ? threadIdx.x / GRADIENT_ROWS : threadIdx.x % kDepth;
  const uint32_t row_step = along_rows ? 0 : BLOCK_THREADS / kDepth,
                 j_step = along_rows ? BLOCK_THREADS / GRADIENT_ROWS : 0;

  for (int64_t index = blockIdx.x; index < p.kept.count * down * across * p.shares; index += gridDim.x) {
    int64_t entry = index;
    const uint32_t first_four = take(entry, across) * kFours, first_row = take(entry, down) * GRADIENT_ROWS,
                   share = take(entry, p.shares);
    const uint32_t tile_row = kNarrow ? threadIdx.x % GRADIENT_ROWS : threadIdx.x / 32 * kRows,
                   quarter = kNarrow ? threadIdx.x / GRADIENT_ROWS : 0;
    const uint32_t four = first_four + threadIdx.x % kFours, safe_four = min(four, fours - 1),
                   row = first_row + tile_row;
    Four x[kRows], sums[kRows] = {};
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      x[r] = static_cast<const Four*>(own.packed)[(entry * own.padded_rows + row + r) * fours + safe_four];
    Four* const partial = static_cast<Four*>(p.partial) +
                          (((share * (p.parts / p.shares) + quarter) * p.kept.count + entry) * own.rows + row) * fours +
                          four;
    bool flushed = false;
    const auto flush = [&] {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (row + r < own.rows && four < fours) {
          const Four before = flushed ? partial[size_t{fours} * r] : Four{};
#pragma unroll
          for (int c = 0; c < 4; ++c) sums[r].at[c] += before.at[c];
          partial[size_t{fours} * r] = sums[r];
        }
        sums[r] = {};
      }
      flushed = true;
    };

    const Offsets base(p.kept, entry);
    const int64_t rounds = p.summed.count * entry_rounds, begin = rounds * share / p.shares,
                  end = rounds * (share + 1) / p.shares;
    const int64_t incoming_step = offset_in(p.incoming, row_step, j_step),
                  distance_step = offset_in(p.distances, row_step, j_step);
    const Four* ys = nullptr;
    const Real *incoming = nullptr, *distance = nullptr;
    uint32_t first_j = other.rows;
    for (int64_t round = begin; round < end; ++round) {
      if ((first_j += kDepth) < other.rows) {
        ys += size_t{kDepth} * fours, incoming += kDepth * p.incoming.strides[1],
            distance += kDepth * p.distances.strides[1];
      } else {
        int64_t summed_entry = round;
        first_j = take(summed_entry, entry_rounds) * kDepth;
        const Offsets offsets(p.summed, summed_entry);
        const auto start = [&](const AnyFloats& t, int array) {
          return static_cast<const Real*>(t.data) + base.at[array] + offsets.at[array] +
                 offset_in(t, first_row + load_row, first_j + load_j);
        };
        ys = static_cast<const Four*>(other.packed) +
             ((base.at[0] + offsets.at[0]) * other.padded_rows + first_j) * fours + safe_four;
        incoming = start(p.incoming, 2), distance = start(p.distances, 1);
      }
      const uint32_t depth = min(kDepth, other.rows - first_j);
      const bool whole = depth == kDepth && first_row + GRADIENT_ROWS <= own.rows;
      Real g[kEach], d[kEach];
      const auto load = [&](auto is_present) {
#pragma unroll
        for (uint32_t i = 0; i < kEach; ++i) g[i] = is_present(i) ? incoming[i * incoming_step] : 0;
#pragma unroll
        for (uint32_t i = 0; i < kEach; ++i) d[i] = loads_distances && is_present(i) ? distance[i * distance_step] : 1;
      };
      if (whole) load([](uint32_t) { return true; });
      else
        load([&](uint32_t i) { return first_row + load_row + i * row_step < own.rows && load_j + i * j_step < depth; });
      // Between them, each eight lanes ask for the next round's lines.
      if (whole && first_j + 2 * kDepth <= other.rows) {
        prefetch_to_l2(incoming + kDepth * p.incoming.strides[1] + threadIdx.x % kEach * incoming_step);
        if (loads_distances)
          prefetch_to_l2(distance + kDepth * p.distances.strides[1] + threadIdx.x % kEach * distance_step);
      }
      __syncthreads();
      if constexpr (kStaged) {
#pragma unroll
        for (uint32_t j = threadIdx.x / 32; j < kDepth; j += BLOCK_THREADS / 32) {
          copy_chunk(reinterpret_cast<Chunk*>(&others[j][threadIdx.x % 32]),
                     reinterpret_cast<const Chunk*>(ys + size_t{j} * fours));
        }
        commit_copies();
      }
#pragma unroll
      for (uint32_t i = 0; i < kEach; ++i) {
        weights[load_j + i * j_step][load_row + i * row_step] = recomputes ? g[i] : weight_of<kSlope>(p, g[i], d[i]);
        if constexpr (kKeepsDistances) distances[load_j + i * j_step][load_row + i * row_step] = d[i];
      }
      wait_for_copies<0>();
      __syncthreads();

      const uint32_t first = quarter * kEach, last = kNarrow ? min(depth, first + kEach) : depth;
#pragma unroll(kSlope == Slope::power ? 1 : 8)
      for (uint32_t j = first; j < last; ++j) {
        const Four y = kStaged ? others[j][threadIdx.x % kFours] : ys[size_t{j} * fours];
        auto w = *reinterpret_cast<const Vector<Real, kRows>*>(&weights[j][tile_row]), at = w;
        if constexpr (kKeepsDistances) at = *reinterpret_cast<const Vector<Real, kRows>*>(&distances[j][tile_row]);
        if (recomputes) {
          float squares = 0;
#pragma unroll
          for (int c = 0; c < 4; ++c) squares += (x[0].at[c] - y.at[c]) * (x[0].at[c] - y.at[c]);
          if (is_safe(squares)) w.at[0] *= rsqrtf(squares);
          else if (row < own.rows)
            w.at[0] = weight_of<kSlope>(p, w.at[0],
                                        distance[offset_in(p.distances, int(tile_row - load_row), int(j - load_j))]);
        }
#pragma unroll
        for (int i = 0; i < 4 * kRows; ++i)
          add_slope<kSlope>(p, sums[i / 4].at[i % 4], w.at[i / 4], at.at[i / 4], x[i / 4].at[i % 4] - y.at[i % 4]);
      }
      if ((round - begin) % kFlushRounds == kFlushRounds - 1) flush();
    }
    flush();
  }
}

// A warp for each row. For cosine, only the part of the sum that is across the row turns it.
template <class Real>
TENON_DEVICE void finish_gradient(const GradientParams& p) {
  const Side& own = p.sides[0];
  const int64_t all_rows = p.kept.count * own.rows;
  for_each_item(32 * all_rows, [&](int64_t item) {
    int64_t entry = item / 32;
    const Real* parts = static_cast<const Real*>(p.partial) + entry * own.width;
    const uint32_t row = take(entry, own.rows), lane = threadIdx.x % 32;
    const auto total = [&](uint32_t column) {
      double sum = 0;
#pragma unroll 8
      for (uint32_t part = 0; part < p.parts; ++part) sum += parts[part * all_rows * own.width + column];
      return sum;
    };
    const Real* unit = static_cast<const Real*>(own.packed) + (entry * own.padded_rows + row) * own.width;
    const bool cosine = p.metric == METRIC_COSINE;
    double along = 0, length = cosine ? own.lengths[entry * own.padded_rows + row] : 1;
    for (uint32_t column = lane; cosine && column < p.result_width; column += 32) along += total(column) * unit[column];
    if (cosine) along = warp_sum(along);
    const int64_t start = Offsets(p.result.axes, entry).at[0];
    for (uint32_t column = lane; column < p.result_width; column += 32) {
      const double value = !cosine ? total(column) : length == 0 ? 0 : (total(column) - along * unit[column]) / length;
      store_any(p.result.values, start + offset_in(p.result.values, row, column), value);
    }
  });
}

}  // namespace tenon

#define TENON_GRADIENT(slope, Real)                                                                     \
  TENON_RESIDENT_KERNEL(distance_gradient_wide_##slope##_##Real, GradientParams, 8 / sizeof(Real)) {    \
    tenon::gradient<tenon::Slope::slope, false, Real>(p);                                               \
  }                                                                                                     \
  TENON_RESIDENT_KERNEL(distance_gradient_narrow_##slope##_##Real, GradientParams, 16 / sizeof(Real)) { \
    tenon::gradient<tenon::Slope::slope, true, Real>(p);                                                \
  }
#define TENON_ALL_GRADIENTS(Real) \
  TENON_GRADIENT(linear, Real)    \
  TENON_GRADIENT(sign, Real)      \
  TENON_GRADIENT(largest, Real)   \
  TENON_GRADIENT(power, Real)     \
  TENON_KERNEL(distance_gradient_finish_##Real, GradientParams) { tenon::finish_gradient<Real>(p); }
TENON_ALL_GRADIENTS(f32)
TENON_ALL_GRADIENTS(f64)
