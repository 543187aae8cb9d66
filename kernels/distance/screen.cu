// A search that computes few distances. One TF32 product gives every pair a lower bound; a warp then takes a query's
// pairs in the order of their bounds, from differences, until no bound is left below its k-th distance.
//
// A group is the columns that one lane meets in one share of the points. Only its three lowest bounds are kept: two
// name their points, and the third speaks for all the rest. A query that needs too many whole groups marks its tile
// for nearest.cu, which runs next.
#include "expanded.cuh"

namespace tenon {

// TF32 rounding moves 2ab by up to 2^-10 of the squared lengths; the rest covers the sums and the distance's rounding.
constexpr float kSurelyLeft = 1 - 1.1e-3f;
// A bound's low bits give way to the place of its point in the group.
constexpr uint32_t kPlaces = SCREEN_SHARE_TILES * kLaneColumns, kNoBound = 0x7f800000;

TENON_DEVICE uint2 share_tiles(const PairParams& p, uint32_t share) {
  const uint64_t tiles = (clamped_count(p.sides[1].count, p.sides[1].rows) + PAIR_TILE - 1) / PAIR_TILE;
  return {uint32_t(tiles * share / p.screen_shares), uint32_t(tiles * (share + 1) / p.screen_shares)};
}

TENON_DEVICE void screen(const PairParams& p) {
  const Side &a = p.sides[0], &b = p.sides[1];
  int64_t entry = blockIdx.x;
  const uint32_t down = a.padded_rows / PAIR_TILE, tile = take(entry, down), share = take(entry, p.screen_shares);
  const uint32_t row = tile * PAIR_TILE + first_tile_row(), stages = b.pitch / kStageWords;
  if (share == 0 && threadIdx.x == 0) p.redo[entry * down + tile] = false;
  if (tile * PAIR_TILE >= clamped_count(a.count, a.rows)) return;
  const uint2 range = share_tiles(p, share);
  const Offsets offsets(p.axes, entry);
  const size_t own = offsets.at[0] * a.padded_rows + row, others = offsets.at[1] * b.padded_rows + range.x * PAIR_TILE;
  auto pipe = pipe_of<tf32>(b.weights, others / PAIR_TILE * stages, (range.y - range.x) * stages);

  const float squares[2] = {kSurelyLeft * a.squares[own], kSurelyLeft * a.squares[own + 1]};
  uint32_t lowest[2][3] = {{kNoBound, kNoBound, kNoBound}, {kNoBound, kNoBound, kNoBound}};
#pragma unroll 1
  for (uint32_t step = 0; step < range.y - range.x; ++step) {
    PairProduct<tf32> product;
    multiply_tile<tf32>(product, pipe, a, own);
    auto& sums = product.totals();
#pragma unroll
    for (int first = 0; first < kLaneColumns; first += 4) {
      const Four<float> of_points = load_four(b.squares + others + step * PAIR_TILE + lane_channel(first));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int r = i % 2, c = i / 2;
        // NaN becomes 0, which holds for any pair.
        const float bound =
            fmaxf(fmaf(-2, sums[sum_index(r, first + c)], fmaf(kSurelyLeft, of_points.at[c], squares[r])), 0);
        const uint32_t key = __float_as_uint(bound) / kPlaces * kPlaces | (step * kLaneColumns + first + c);
        lowest[r][2] = min(lowest[r][2], max(lowest[r][1], key));
        lowest[r][1] = min(lowest[r][1], max(lowest[r][0], key));
        lowest[r][0] = min(lowest[r][0], key);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 6; ++i) {
    if (row + i / 3 < a.rows)
      p.bounds[(((entry * a.rows + row + i / 3) * p.screen_shares + share) * 4 + quad_lane()) * 3 + i % 3] =
          lowest[i / 3][i % 3];
  }
}

// A distance's bits and then its point, in order across the lanes of a warp.
struct Ranking {
  static constexpr uint64_t kNone = ~uint64_t{0};
  uint64_t held = kNone;

  TENON_DEVICE uint64_t at(uint32_t place) const { return __shfl_sync(kAllLanes, held, place); }

  // Each lane may offer one. A point may be offered twice.
  TENON_DEVICE void take_in(uint32_t k, uint64_t offered) {
    for (;;) {
      const uint64_t best = across_warp(offered, [](uint64_t x, uint64_t y) { return min(x, y); });
      if (best >= at(k - 1)) return;
      if (offered == best) offered = kNone;
      const uint64_t before = __shfl_up_sync(kAllLanes, held, 1);
      if (!__any_sync(kAllLanes, held == best) && held > best) held = threadIdx.x % 32 > 0 ? max(before, best) : best;
    }
  }
};

TENON_DEVICE void confirm(const PairParams& p, int64_t query) {
  const Side &a = p.sides[0], &b = p.sides[1];
  int64_t entry = query;
  const uint32_t row = take(entry, a.rows), lane = threadIdx.x % 32, points = clamped_count(b.count, b.rows);
  const uint32_t count = row < clamped_count(a.count, a.rows) ? SCREEN_BOUNDS * p.screen_shares : 0;
  const Offsets offsets(p.axes, entry);
  const size_t own = offsets.at[0] * a.padded_rows + row, others = offsets.at[1] * b.padded_rows;
  const auto ranked = [](float distance, uint32_t point) { return uint64_t{__float_as_uint(distance)} << 32 | point; };

  Ranking ranking;
  uint32_t whole_groups = 0;
  for (uint64_t from = 0;;) {
    uint64_t next = Ranking::kNone;
    for (uint32_t i = lane; i < count; i += 32) {
      const uint64_t candidate = uint64_t{p.bounds[query * count + i]} << 32 | i;
      if (candidate >= from) next = min(next, candidate);
    }
    next = across_warp(next, [](uint64_t x, uint64_t y) { return min(x, y); });
    from = next + 1;
    const uint32_t key = next >> 32, group = uint32_t(next) / 3;
    const float kth = __uint_as_float(ranking.at(p.k - 1) >> 32), bound = __uint_as_float(key / kPlaces * kPlaces);
    if (key >= kNoBound || bound > (p.metric == METRIC_EUCLIDEAN ? kth * kth
                                    : p.metric == METRIC_COSINE  ? 2 * kth
                                                                 : kth))
      break;

    const uint2 range = share_tiles(p, group / 4);
    const auto point_at = [&](uint32_t place) { return range.x * PAIR_TILE + lane_channel(place, group % 4); };
    if (uint32_t(next) % 3 < 2) {
      const uint32_t point = point_at(key % kPlaces);
      if (point < points) ranking.take_in(p.k, ranked(distance_by_warp(p, own, others + point), point));
    } else if (++whole_groups <= 1 + p.k / 2) {
      for (uint32_t place = lane; place < (range.y - range.x) * kLaneColumns; place += 32) {
        const uint32_t point = point_at(place);
        ranking.take_in(p.k, point < points
                                 ? ranked(distance_of_sum(p, sum_directly(p, own, others + point, 0, 1)), point)
                                 : Ranking::kNone);
      }
    } else {
      p.redo[(entry * a.padded_rows + row) / PAIR_TILE] = true;
      break;
    }
  }
  if (lane < p.k) {
    static_cast<uint32_t*>(p.keys)[query * p.shares * p.k + lane] = ranking.held >> 32;
    p.indices[query * p.shares * p.k + lane] = ranking.held;
  }
}

}  // namespace tenon

TENON_RESIDENT_KERNEL(distance_screen, PairParams, 2) { tenon::screen(p); }

TENON_KERNEL(distance_confirm, PairParams) {
  tenon::for_each_item(32 * p.axes.count * p.sides[0].rows, [&](int64_t item) { tenon::confirm(p, item / 32); });
}
