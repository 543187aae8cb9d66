// LightGlue's assignment without its matrix, as in `lightglue/cpu/assign.rs`: one pass over the similarities for each
// point's log sum of exponentials, and another for its best partner.
//
// A block takes one tile of a side's points through one share of the other side. Each of its two columns of warps
// leaves a part for each point, and the next kernel joins the parts.
#include "common/fast_math.cuh"
#include "common/scan.cuh"
#include "common/small_tile.cuh"
#include "features_params.h"

namespace tenon {

constexpr uint32_t kPartsOfShare = SmallTile<float>::kWarpsAcross;

// The sum of exponentials is total * exp(top).
struct alignas(8) Exponentials {
  float top = -0x1p127f, total = 0;

  static TENON_DEVICE Exponentials of(const AssignParams&, float similarity, uint32_t, uint32_t) {
    return {similarity, 1};
  }

  TENON_DEVICE void join(const Exponentials& other) {
    const float factor = power_of_two(-kLog2E * fabsf(top - other.top));
    total = other.top > top ? total * factor + other.total : total + factor * other.total;
    top = fmaxf(top, other.top);
  }
};

// Its log probability, less the point's own term. Ties go to the first.
struct alignas(8) Partner {
  float value = -INFINITY;
  uint32_t point = 0;

  static TENON_DEVICE Partner of(const AssignParams& p, float similarity, uint32_t start, uint32_t point) {
    return {2 * similarity + p.own[start + point], point};
  }

  TENON_DEVICE void join(const Partner& other) {
    // Without a branch, the loads of all parts overlap.
    const bool is_better = (other.value > value) | ((other.value == value) & (other.point < point));
    value = is_better ? other.value : value, point = is_better ? other.point : point;
  }
};

template <class Part>
TENON_DEVICE Part& part_of(const AssignParams& p, uint32_t row, uint32_t index) {
  return static_cast<Part*>(p.parts)[size_t{index} * 2 * p.capacity + row];
}

template <class Part>
TENON_DEVICE Part joined(const AssignParams& p, uint32_t row) {
  Part all;
#pragma unroll 8
  for (uint32_t i = 0; i < p.shares * kPartsOfShare; ++i) all.join(part_of<Part>(p, row, i));
  return all;
}

template <class T, class Part>
TENON_DEVICE void scan(const AssignParams& p) {
  using Similarities = SmallTile<T>;
  const uint32_t side = blockIdx.z, count = p.progress->finished[side], others = p.progress->finished[1 - side];
  const uint32_t first = blockIdx.x * SMALL_TILE, start = side * p.capacity, other_start = (1 - side) * p.capacity;
  if (first >= count) return;
  const auto source = [&](uint32_t row, bool present, uint32_t chunk) {
    return Source{reinterpret_cast<const Chunk*>(static_cast<const T*>(p.projected) + size_t{row} * p.width) + chunk,
                  present};
  };
  Part parts[4];
  for (uint32_t column = blockIdx.y * SMALL_TILE; column < others; column += p.shares * SMALL_TILE) {
    const Similarities tile(
        p.width / kChunkElements<T>,
        [&](int i, uint32_t chunk) {
          return source(start + first + Similarities::copied_row(i), first + Similarities::copied_row(i) < count,
                        chunk);
        },
        [&](uint32_t c, uint32_t chunk) { return source(other_start + column + c, column + c < others, chunk); });
#pragma unroll
    for (int i = 0; i < 4 * Similarities::kRun; ++i) {
      const uint32_t point = column + Similarities::first_column() + i / 4;
      if (point < others) parts[i % 4].join(Part::of(p, tile.sum(i % 4, i / 4), other_start, point));
    }
  }
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    const uint64_t bits = across_quad(bit_cast<uint64_t>(parts[r]), [](uint64_t own, uint64_t other) {
      Part part = bit_cast<Part>(own);
      return part.join(bit_cast<Part>(other)), bit_cast<uint64_t>(part);
    });
    const uint32_t place = blockIdx.y * Similarities::kWarpsAcross + threadIdx.x / 32 % Similarities::kWarpsAcross;
    if (quad_lane() == 0) part_of<Part>(p, start + first + Similarities::row(r), place) = bit_cast<Part>(bits);
  }
}

}  // namespace tenon

#define TENON_SCANS(T)                                                            \
  TENON_BOUNDED_KERNEL(features_exponentials_##T, AssignParams, STAGED_THREADS) { \
    tenon::scan<T, tenon::Exponentials>(p);                                       \
  }                                                                               \
  TENON_BOUNDED_KERNEL(features_partners_##T, AssignParams, STAGED_THREADS) { tenon::scan<T, tenon::Partner>(p); }
TENON_SCANS(f16)
TENON_SCANS(f32)

// Turns each point's logit of matchability into its own term of the log probability.
TENON_KERNEL(features_own_terms, AssignParams) {
  using namespace tenon;
  for_each_item(p.progress->finished[blockIdx.y], [&](int64_t point) {
    const uint32_t row = blockIdx.y * p.capacity + point;
    const auto sum = joined<Exponentials>(p, row);
    const float logit = p.own[row], log_sum = sum.top + logf(sum.total);
    if (!isfinite(logit) || !isfinite(log_sum)) p.progress->has_overflowed = 1;
    p.own[row] = fminf(logit, 0) - log1pf(expf(-fabsf(logit))) - log_sum;
  });
}

// Gives each point of the first side its match, if they are each other's best and likely enough.
TENON_KERNEL(features_choose, AssignParams) {
  using namespace tenon;
  for_each_item(p.progress->finished[0], [&](int64_t point) {
    const auto partner = joined<Partner>(p, point);
    const float score = expf(partner.value + p.own[point]);
    const bool passes = score > p.progress->threshold && joined<Partner>(p, p.capacity + partner.point).point == point;
    // Rounding can carry a certain match past 1.
    p.choices[point] = {passes ? p.origins[p.capacity + partner.point] : -1, fminf(score, 1)};
  });
}

// One block lists them in order.
TENON_KERNEL(features_collect, AssignParams) {
  using namespace tenon;
  const uint32_t count = p.progress->finished[0];
  uint32_t matches = 0;
  for (uint32_t first = 0; first < count; first += BLOCK_THREADS) {
    const uint32_t point = min(first + threadIdx.x, count - 1);
    const Choice choice = p.choices[point];
    const int32_t origin = p.origins[point];
    const bool passes = first + threadIdx.x < count && choice.partner >= 0;
    const Scanned places = block_scan(passes);
    if (const uint32_t place = matches + places.before; passes)
      p.pairs[2 * place] = origin, p.pairs[2 * place + 1] = choice.partner, p.scores[place] = choice.score;
    matches += places.total;
    __syncthreads();
  }
  if (threadIdx.x == 0) p.progress->matches = matches;
}
