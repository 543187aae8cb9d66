// A square tile of distances, always from differences, so that nothing cancels.
//
// A warp owns sixteen rows, and a lane four adjacent columns of each. The packed sides are [column][row], so a slice
// of the reduction is copied to shared memory as it is, while the one before is used.
#pragma once

#include <type_traits>

#include "batch.cuh"

namespace tenon {

// How a pair's terms add up. The long ones and `product` are compensated sums; the careful ones go pair by pair.
enum class Term { absolute, square, largest, bits, long_absolute, long_square, product, careful_f32, careful_f64 };

template <Term kTerm>
using RealOf = std::conditional_t<kTerm == Term::careful_f64, double, float>;

constexpr int kWarpRows = 16, kSlice = 16;

struct TilePosition {
  int64_t entries[2];
  uint32_t first[2];
  // Within the tile, of this warp.
  uint32_t warp_row;
  bool has_rows;

  template <class Real>
  TENON_DEVICE const Real* start(const PairParams& p, int side) const {
    return static_cast<const Real*>(p.sides[side].packed) +
           entries[side] * p.sides[side].padded_rows * p.sides[side].width + first[side];
  }

  TENON_DEVICE bool has_extremes(const PairParams& p) const {
    const auto flags = [&](int side) {
      return p.sides[side].extreme + (entries[side] * p.sides[side].padded_rows + first[side]) / PACK_ROWS;
    };
    static_assert(PAIR_TILE / PACK_ROWS == sizeof(uint32_t));
    return *reinterpret_cast<const uint32_t*>(flags(0)) | *reinterpret_cast<const uint32_t*>(flags(1));
  }
};

// Any metric and any values. Scaling by the largest difference keeps every power in range, and sums are float64.
template <class Real>
__device__ __noinline__ Four<Real> carefully(const PairParams& p, const Real* own, const Real* others) {
  const auto for_each_term = [&](auto visit) {
    for (size_t k = 0; k < p.sides[0].width; ++k) {
      const Real x = own[k * p.sides[0].padded_rows];
      const auto y = *reinterpret_cast<const Four<Real>*>(others + k * p.sides[1].padded_rows);
#pragma unroll
      for (int c = 0; c < 4; ++c) visit(c, p.metric == METRIC_COSINE ? x * y.at[c] : fabs(x - y.at[c]));
    }
  };
  const bool squares = p.metric == METRIC_EUCLIDEAN || p.metric == METRIC_SQUARED,
             scaled = squares || (p.metric == METRIC_POWER && p.p > 1);
  Four<Real> largest = {}, result;
  double sums[4] = {};
  if (scaled || p.metric == METRIC_CHEBYSHEV)
    for_each_term([&](int c, Real t) { largest.at[c] = larger(largest.at[c], t); });
  if (p.metric != METRIC_CHEBYSHEV)
    for_each_term([&](int c, Real t) {
      if (scaled) t /= largest.at[c];
      sums[c] += squares                                ? t * t
                 : p.metric == METRIC_POWER             ? pow(t, Real(p.p))
                 : p.metric == METRIC_NON_ZERO && t > 0 ? 1
                                                        : t;
    });
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    double d = squares ? sqrt(sums[c]) : p.metric == METRIC_POWER ? pow(sums[c], 1 / p.p) : sums[c];
    if (p.metric == METRIC_CHEBYSHEV) d = largest.at[c];
    if (scaled) d = largest.at[c] > 0 && isfinite(largest.at[c]) ? d * largest.at[c] : largest.at[c];
    if (p.metric == METRIC_COSINE) d = cosine_distance(d);
    result.at[c] = canonical<Real>(p.metric == METRIC_SQUARED ? d * d : d);
  }
  return result;
}

template <Term kTerm>
TENON_DEVICE float add_term(float sum, float x, float y) {
  if constexpr (kTerm == Term::absolute || kTerm == Term::long_absolute) return sum + fabsf(x - y);
  else if constexpr (kTerm == Term::square || kTerm == Term::long_square) return fmaf(x - y, x - y, sum);
  else if constexpr (kTerm == Term::largest) return larger(sum, fabsf(x - y));
  else if constexpr (kTerm == Term::product) return fmaf(x, y, sum);
  else return __uint_as_float(__float_as_uint(sum) + __popc(__float_as_uint(x) ^ __float_as_uint(y)));
}

template <Term kTerm>
TENON_DEVICE void add_terms(const PairParams& p, const TilePosition& tile, float (&sums)[kWarpRows][4]) {
  constexpr bool kCompensated = kTerm >= Term::long_absolute;
  __shared__ Chunk staged[2][2][kSlice][PAIR_TILE / 4];
  const uint32_t width = p.sides[0].width, lane = threadIdx.x % 32;
  const auto stage = [&](uint32_t first) {
#pragma unroll
    for (int i = 0; i < 2 * kSlice / 8; ++i) {
      const uint32_t side = i % 2, k = i / 2 * 8 + threadIdx.x / 32;
      const float* source = tile.start<float>(p, side) + size_t{first + k} * p.sides[side].padded_rows;
      if (first + k < width)
        copy_chunk(&staged[first / kSlice % 2][side][k][lane], reinterpret_cast<const Chunk*>(source) + lane);
    }
    commit_copies();
  };
  float totals[kWarpRows][4] = {};
  const auto add = [&](const Chunk(&slice)[2][kSlice][PAIR_TILE / 4], uint32_t k) {
    const auto y = bit_cast<Four<float>>(slice[1][k][lane]);
#pragma unroll
    for (int quad = 0; quad < kWarpRows / 4; ++quad) {
      const auto x = bit_cast<Four<float>>(slice[0][k][tile.warp_row / 4 + quad]);
#pragma unroll
      for (int i = 0; i < 16; ++i)
        sums[4 * quad + i / 4][i % 4] = add_term<kTerm>(sums[4 * quad + i / 4][i % 4], x.at[i / 4], y.at[i % 4]);
    }
  };
  const auto each = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < 4 * kWarpRows; ++i) visit(sums[i / 4][i % 4], totals[i / 4][i % 4]);
  };

  __syncthreads();
  stage(0);
  for (uint32_t first = 0; first < width; first += kSlice) {
    wait_for_copies<0>();
    __syncthreads();
    stage(first + kSlice);
    const uint32_t count = tile.has_rows ? min(kSlice, width - first) : 0;
    uint32_t k = 0;
#pragma unroll 1
    for (; k + 8 <= count; k += 8) {
#pragma unroll
      for (int i = 0; i < 8; ++i) add(staged[first / kSlice % 2], k + i);
      // What the total's rounding loses starts the next eight terms.
      if constexpr (kCompensated)
        each([](float& sum, float& total) {
          const float next = total + sum;
          sum -= next - total, total = next;
        });
    }
#pragma unroll 1
    for (; k < count; ++k) add(staged[first / kSlice % 2], k);
  }
  if constexpr (kCompensated) each([](float& sum, float& total) { sum += total; });
}

// Calls emit(r, this lane's four distances) for each of the warp's rows, if it has any.
template <Term kTerm, class Emit>
TENON_DEVICE void compute_tile(const PairParams& p, const TilePosition& tile, Emit emit) {
  using Real = RealOf<kTerm>;
  const auto careful_row = [&](int r) {
    return carefully(p, tile.start<Real>(p, 0) + tile.warp_row + r, tile.start<Real>(p, 1) + threadIdx.x % 32 * 4);
  };
  if constexpr (kTerm >= Term::careful_f32) {
#pragma unroll 1
    for (int r = 0; r < kWarpRows && tile.has_rows; ++r) emit(r, careful_row(r));
  } else {
    constexpr bool kSquares = kTerm == Term::square || kTerm == Term::long_square;
    float sums[kWarpRows][4] = {};
    add_terms<kTerm>(p, tile, sums);
    if (!tile.has_rows) return;
    const bool extremes = (kSquares || kTerm == Term::long_absolute) && tile.has_extremes(p);

#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
      Four<float> values;
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        float d = sums[r][c];
        if constexpr (kTerm == Term::bits) d = __float_as_uint(d);
        if constexpr (kTerm == Term::product) d = cosine_distance(d);
        if (kSquares && p.metric == METRIC_EUCLIDEAN) asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(d));
        values.at[c] = d;
      }
      // Only the doubtful sums are replaced, so that a pair's distance never depends on its neighbours in the tile.
      if (extremes && !(is_safe(sums[r][0]) && is_safe(sums[r][1]) && is_safe(sums[r][2]) && is_safe(sums[r][3]))) {
        const Four<float> careful = careful_row(r);
#pragma unroll
        for (int c = 0; c < 4; ++c) values.at[c] = is_safe(sums[r][c]) ? values.at[c] : careful.at[c];
      }
      emit(r, values);
    }
  }
}

}  // namespace tenon

// A compensated sum needs twice the registers.
#define TENON_FOR_EACH_TERM(X) \
  X(absolute, 2)               \
  X(square, 2)                 \
  X(largest, 2) X(bits, 2) X(long_absolute, 1) X(long_square, 1) X(product, 1) X(careful_f32, 2) X(careful_f64, 2)
