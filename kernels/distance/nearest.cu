// Nearest neighbours and matching.
//
// A block takes one tile of queries through one share of the points, and keeps a sorted list for each query.
// Candidates arrive in the order of their indices, so an equal one stays behind. A second kernel merges the shares'
// lists. More neighbours than a list holds take several rounds, each of which starts behind the last one found.
#include "keys.cuh"
#include "tile.cuh"

namespace tenon {

template <class K>
TENON_DEVICE uint32_t place_of(const Four<K>& keys, K key) {
  return keys.at[0] == key ? 0 : keys.at[1] == key ? 1 : keys.at[2] == key ? 2 : 3;
}

template <class K>
TENON_DEVICE K smallest(const Four<K>& keys) {
  return min(min(keys.at[0], keys.at[1]), min(keys.at[2], keys.at[3]));
}

template <class T>
TENON_DEVICE T pick(const Four<T>& values, uint32_t i) {
  return i == 0 ? values.at[0] : i == 1 ? values.at[1] : i == 2 ? values.at[2] : values.at[3];
}

// Up to 128 entries across a warp, four adjacent ones in each lane.
template <class K>
struct List {
  Four<K> keys;
  Four<uint32_t> indices;

  TENON_DEVICE List(const PairParams& p, int64_t first, uint32_t count) {
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) {
      const uint32_t at = threadIdx.x % 32 * 4 + i;
      keys.at[i] = at < count ? static_cast<const K*>(p.keys)[first + at] : kNone<K>;
      indices.at[i] = at < count ? p.indices[first + at] : ~0u;
    }
  }

  TENON_DEVICE void store(const PairParams& p, int64_t first) const {
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) {
      const uint32_t at = threadIdx.x % 32 * 4 + i;
      if (at < p.k) static_cast<K*>(p.keys)[first + at] = keys.at[i], p.indices[first + at] = indices.at[i];
    }
  }

  // Takes in, best first, the candidates that belong among the first k. Returns the k-th key.
  TENON_DEVICE K take_in(uint32_t k, Four<K> candidates, const Four<uint32_t>& candidate_indices) {
    for (;;) {
      const K bound = __shfl_sync(kAllLanes, pick(keys, (k - 1) % 4), (k - 1) / 4), own = smallest(candidates),
              best = warp_min(own);
      if (best >= bound) return bound;
      const uint32_t winner = __ffs(__ballot_sync(kAllLanes, own == best)) - 1;
      const uint32_t which = place_of(candidates, own);
      const uint32_t index = __shfl_sync(kAllLanes, pick(candidate_indices, which), winner);
      const K key_before = __shfl_up_sync(kAllLanes, keys.at[3], 1);
      const uint32_t index_before = __shfl_up_sync(kAllLanes, indices.at[3], 1);
#pragma unroll
      for (int i = 3; i >= 0; --i) {
        if (threadIdx.x % 32 == winner && which == i) candidates.at[i] = kNone<K>;
        const K previous = i > 0 ? keys.at[max(i - 1, 0)] : threadIdx.x % 32 > 0 ? key_before : 0;
        if (keys.at[i] <= best) continue;
        indices.at[i] = previous <= best ? index : i > 0 ? indices.at[max(i - 1, 0)] : index_before;
        keys.at[i] = max(previous, best);
      }
    }
  }
};

TENON_DEVICE bool in_window(const PairParams& p, uint32_t query, uint32_t point) {
  const auto near = [&](int axis) {
    const auto at = [&](int side, uint32_t row) {
      return float(load_any(p.sides[side].positions, offset_in(p.sides[side].positions, row, axis)));
    };
    return fabsf(at(0, query) - at(1, point)) <= p.radius;
  };
  return near(0) && near(1);
}

// Offers one row of a tile to the list at `first`, of which `held` entries have been written.
template <class K>
__device__ __noinline__ K offer(const PairParams& p, int64_t first, uint32_t held, Four<K> keys, uint32_t query,
                                uint32_t column) {
  List<K> list(p, first, held);
  if (p.found > 0) {
    const uint64_t* last = p.last_found + 2 * (first / p.k / p.shares);
#pragma unroll
    for (uint32_t c = 0; c < 4; ++c) {
      if (keys.at[c] < last[0] || (keys.at[c] == last[0] && column + c <= last[1])) keys.at[c] = kNone<K>;
    }
  }
#pragma unroll
  for (uint32_t c = 0; c < 4; ++c) {
    if (p.sides[0].positions.data && keys.at[c] != kNone<K> && !in_window(p, query, column + c)) keys.at[c] = kNone<K>;
  }
  const K bound = list.take_in(p.k, keys, {{column, column + 1, column + 2, column + 3}});
  list.store(p, first);
  return bound;
}

// The best two of each of a warp's rows, which lane r holds for row r. Matching needs no more, and this is far cheaper
// than a list.
template <class K>
struct BestTwo {
  K keys[2] = {kNone<K>, kNone<K>};
  uint32_t indices[2] = {~0u, ~0u};

  TENON_DEVICE void take_in(uint32_t row, Four<K> candidates, uint32_t column) {
#pragma unroll 1
    for (int turn = 0; turn < 2; ++turn) {
      const K own = smallest(candidates), best = warp_min(own);
      if (best >= __shfl_sync(kAllLanes, keys[1], row)) return;
      const uint32_t which = place_of(candidates, own);
      const uint32_t index = warp_min(own == best ? column + which : ~0u);
#pragma unroll
      for (uint32_t c = 0; c < 4; ++c) candidates.at[c] = index == column + c ? kNone<K> : candidates.at[c];
      if (threadIdx.x % 32 != row) continue;
      const bool leads = best < keys[0];
      keys[1] = leads ? keys[0] : best, indices[1] = leads ? indices[0] : index;
      if (leads) keys[0] = best, indices[0] = index;
    }
  }
};

template <Term kTerm>
TENON_DEVICE void nearest(const PairParams& p) {
  using K = Key<RealOf<kTerm>>;
  const uint32_t down = p.sides[0].padded_rows / PAIR_TILE, lane = threadIdx.x % 32;
  for (int64_t index = blockIdx.x; index < p.axes.count * down * p.shares; index += gridDim.x) {
    int64_t entry = index;
    const uint32_t first_row = take(entry, down) * PAIR_TILE, share = take(entry, p.shares);
    if (p.redo && !p.redo[entry * down + first_row / PAIR_TILE]) continue;
    const Offsets offsets(p.axes, entry);
    const uint32_t queries = rows_of(p.sides[0], offsets.at[0]), points = rows_of(p.sides[1], offsets.at[1]),
                   across = (points + PAIR_TILE - 1) / PAIR_TILE;
    // With few queries only one warp works, and rotating it spreads those of different blocks over the schedulers.
    const uint32_t warp_row = (threadIdx.x / 32 + blockIdx.x % 7) % (BLOCK_THREADS / 32) * kWarpRows,
                   row = first_row + warp_row;
    const auto list_of = [&](uint32_t r) { return ((entry * p.sides[0].rows + row + r) * p.shares + share) * p.k; };
    const uint32_t begin = uint64_t{across} * share / p.shares,
                   end = first_row < queries ? uint64_t{across} * (share + 1) / p.shares : begin;
    for (uint32_t r = 0; r < kWarpRows && row + r < p.sides[0].rows; ++r) {
      if (begin == end || row + r >= queries) List<K>(p, 0, 0).store(p, list_of(r));
    }

    const bool needs_lists = p.k > 2 || p.sides[0].positions.data || p.found > 0;
    BestTwo<K> best;  // with lists, its second key is the bound of each
    for (uint32_t step = begin; step < end; ++step) {
      const TilePosition tile{{offsets.at[0], offsets.at[1]}, {first_row, step * PAIR_TILE}, warp_row, row < queries};
      compute_tile<kTerm>(p, tile, [&](int r, const Four<RealOf<kTerm>>& distances) {
        Four<K> keys = bit_cast<Four<K>>(distances);
        const uint32_t column = step * PAIR_TILE + 4 * lane;
        if (step + 1 == across) {
#pragma unroll
          for (uint32_t c = 0; c < 4; ++c) keys.at[c] = column + c < points ? keys.at[c] : kNone<K>;
        }
        if (!needs_lists) return best.take_in(r, keys, column);
        if (row + r >= queries) return;
        if (step > begin && !__any_sync(kAllLanes, smallest(keys) < __shfl_sync(kAllLanes, best.keys[1], r))) return;
        const K bound = offer(p, list_of(r), step == begin ? 0 : p.k, keys, row + r, column);
        if (lane == r) best.keys[1] = bound;
      });
    }
#pragma unroll
    for (uint32_t i = 0; i < 2; ++i) {
      if (needs_lists || begin == end || lane >= kWarpRows || row + lane >= queries || i >= p.k) continue;
      static_cast<K*>(p.keys)[list_of(lane) + i] = best.keys[i], p.indices[list_of(lane) + i] = best.indices[i];
    }
  }
}

// A few Euclidean queries against many points, which are read once, where they lie. A thread sums for one point, and
// warp q keeps query q's list.
template <class T>
TENON_DEVICE void nearest_to_few(const InPlaceParams& f) {
  static_assert(FEW_QUERIES == BLOCK_THREADS / 32);
  constexpr int N = kChunkElements<T>;
  __shared__ Four<float> of_queries[FEW_WIDTH][FEW_QUERIES / 4];
  __shared__ __align__(16) uint32_t found[FEW_QUERIES][BLOCK_THREADS];
  const PairParams& p = f.pairs;
  const uint32_t warp = threadIdx.x / 32, lane = threadIdx.x % 32, width = p.sides[0].width;
  int64_t entry = blockIdx.x;
  const uint32_t share = take(entry, p.shares);
  const Offsets offsets(p.axes, entry);
  const uint32_t queries = rows_of(p.sides[0], offsets.at[0]), points = rows_of(p.sides[1], offsets.at[1]);
  const auto row_of = [&](int side, uint32_t row) {
    const Matrices& source = f.sources[side];
    return static_cast<const T*>(source.values.data) + Offsets(source.axes, offsets.at[side]).at[0] +
           row * source.values.strides[0];
  };
  for (uint32_t k = lane; k < FEW_WIDTH; k += 32)
    of_queries[k][warp / 4].at[warp % 4] =
        warp < queries && k < width ? widen(row_of(0, warp)[k * f.sources[0].values.strides[1]]) : 0;
  __syncthreads();

  List<uint32_t> list(p, 0, 0);
  const uint64_t rounds = (points + BLOCK_THREADS - 1) / BLOCK_THREADS;
  const int64_t stride = f.sources[1].values.strides[1];
  for (uint32_t round = rounds * share / p.shares; round < rounds * (share + 1) / p.shares; ++round) {
    const uint32_t point = round * BLOCK_THREADS + threadIdx.x;
    const T* row = row_of(1, min(point, points - 1));
    float sums[FEW_QUERIES] = {};
    for (uint32_t first = 0; first < width; first += 8 * N) {
      Chunk line[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) line[i] = gather_chunk(row + (first + i * N) * stride, stride, width - first - i * N);
#pragma unroll
      for (int q = 0; q < FEW_QUERIES; q += 4) {
        if (q >= queries) break;
#pragma unroll
        for (int k = 0; k < 8 * N; ++k) {
          const Four<float> x = of_queries[first + k][q / 4];
#pragma unroll
          for (int c = 0; c < 4; ++c)
            sums[q + c] = add_term<Term::square>(sums[q + c], x.at[c], widen_chunk<T>(line[k / N]).at[k % N]);
        }
      }
    }
    __syncthreads();
#pragma unroll
    for (int q = 0; q < FEW_QUERIES; ++q) found[q][threadIdx.x] = __float_as_uint(sums[q]);
#pragma unroll 1
    for (uint32_t q = 0; q < queries; ++q) {
      const float sum = __uint_as_float(found[q][threadIdx.x]);
      float distance = p.metric == METRIC_EUCLIDEAN ? sqrtf(sum) : sum;
      if (!is_safe(sum)) {
        double wide = 0;
        for (uint32_t k = 0; k < width; ++k) {
          const double t = double(of_queries[k][q / 4].at[q % 4]) - widen(row[k * stride]);
          wide += t * t;
        }
        distance = canonical<float>(p.metric == METRIC_EUCLIDEAN ? sqrt(wide) : wide);
      }
      found[q][threadIdx.x] = point < points ? __float_as_uint(distance) : kNone<uint32_t>;
    }
    __syncthreads();
    for (uint32_t at = 4 * lane; warp < queries && at < BLOCK_THREADS; at += 128) {
      const uint32_t first = round * BLOCK_THREADS + at;
      list.take_in(p.k, *reinterpret_cast<const Four<uint32_t>*>(&found[warp][at]),
                   {{first, first + 1, first + 2, first + 3}});
    }
  }
  if (warp < p.sides[0].rows) list.store(p, ((entry * p.sides[0].rows + warp) * p.shares + share) * p.k);
}

// A warp for each query.
template <class Real>
TENON_DEVICE void merge(const MergeParams& m) {
  const PairParams& p = m.search;
  for_each_item(32 * p.axes.count * p.sides[0].rows, [&](int64_t item) {
    int64_t entry = item / 32;
    const int64_t first = entry * p.shares * p.k;
    List<Key<Real>> list(p, first, p.k);
    const uint32_t row = take(entry, p.sides[0].rows), lane = threadIdx.x % 32;
    const bool screened = p.redo && !p.redo[(entry * p.sides[0].padded_rows + row) / PAIR_TILE];
    for (uint32_t at = p.k; !screened && at < p.shares * p.k; at += 128) {
      const List<Key<Real>> more(p, first + at, p.shares * p.k - at);
      list.take_in(p.k, more.keys, more.indices);
    }
    list.store(p, first);
    const auto place = [&](const Matrices& result, uint32_t i) {
      return Offsets(result.axes, entry).at[0] + offset_in(result.values, row, p.found + 4 * lane + i);
    };
    for (uint32_t i = 0; i < 4 && 4 * lane + i < p.k; ++i) {
      if (m.distances.values.data)
        store_any(m.distances.values, place(m.distances, i), distance_of<Real>(pick(list.keys, i)));
      if (m.indices.values.data) store_index(m.indices.values, place(m.indices, i), int32_t(pick(list.indices, i)));
      if (p.last_found && 4 * lane + i + 1 == p.k)
        p.last_found[item / 32 * 2] = pick(list.keys, i), p.last_found[item / 32 * 2 + 1] = pick(list.indices, i);
    }
  });
}

template <class Real>
TENON_DEVICE void match(const MatchParams& p) {
  for_each_item(p.forward.sides[0].rows, [&](int64_t query) {
    const int64_t first = query * p.forward.shares * 2;
    const auto* keys = static_cast<const Key<Real>*>(p.forward.keys) + first;
    const double best = distance_of<Real>(keys[0]), second = distance_of<Real>(keys[1]);
    const int32_t point = p.forward.indices[first];
    const bool passes = point >= 0 && best <= p.max_distance &&
                        (p.ratio == 0 || second != second || best < p.ratio * second) &&
                        (p.reverse.k == 0 || p.reverse.indices[int64_t{point} * p.reverse.shares] == query);
    store_index(p.matches, query * p.matches.strides[0], passes ? point : -1);
  });
}

}  // namespace tenon

#define TENON_NEAREST(term, blocks) \
  TENON_RESIDENT_KERNEL(distance_nearest_##term, PairParams, blocks) { tenon::nearest<tenon::Term::term>(p); }
TENON_FOR_EACH_TERM(TENON_NEAREST)

#define TENON_FEW(T) \
  TENON_RESIDENT_KERNEL(distance_few_##T, InPlaceParams, 3) { tenon::nearest_to_few<T>(p); }
TENON_FEW(f16)
TENON_FEW(bf16)
TENON_FEW(f32)

#define TENON_FINISH(Real)                                                    \
  TENON_KERNEL(distance_merge_##Real, MergeParams) { tenon::merge<Real>(p); } \
  TENON_KERNEL(distance_match_##Real, MatchParams) { tenon::match<Real>(p); }
TENON_FINISH(f32)
TENON_FINISH(f64)
