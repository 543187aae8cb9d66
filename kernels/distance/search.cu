// Searches with a warp for each query: through a tree of the points, through a tree of a window's positions, or over
// all of a few points. Nothing is packed.
#include "tree.cuh"

namespace tenon {

// One query of the call.
struct Query {
  int64_t entry, cloud;
  uint32_t row;
  bool counts;
  Row values;

  static TENON_DEVICE Query at(const InPlaceParams& f, int64_t entry) {
    const uint32_t row = take(entry, f.pairs.sides[0].rows);
    const Offsets offsets(f.pairs.axes, entry);
    return {entry, offsets.at[1], row, row < rows_of(f.pairs.sides[0], offsets.at[0]),
            Row(f.sources[0], offsets.at[0]).after(row)};
  }
};

// Offers points to a keeper by their Euclidean or squared distance. A box's bound takes the same rounded steps as a
// point's sum, on differences that are no larger, so the results are those of comparing with every point.
template <class Real, class Keeper>
struct InSpace {
  using K = Key<Real>;
  const Point<Real>& query;
  bool takes_root;
  Keeper& keeper;

  static TENON_DEVICE Real squares(const Point<Real>& t) {
    return fma(t.at[2], t.at[2], fma(t.at[1], t.at[1], fma(t.at[0], t.at[0], Real{0})));
  }

  TENON_DEVICE K key_of(Real sum) const { return bit_cast<K>(takes_root ? sqrt(sum) : sum); }

  TENON_DEVICE K bound(const Point<Real>& gaps) const {
    const Real sum = squares(gaps);
    return sum > kLeastSafeSum<Real> ? key_of(min(sum, kLargestSum<Real> / 2)) : 0;
  }

  TENON_DEVICE Found<K> worst() const { return keeper.worst; }

  TENON_DEVICE void visit(const Point<Real>& point, uint32_t number) {
    const Point<Real> t{{query.at[0] - point.at[0], query.at[1] - point.at[1], query.at[2] - point.at[2]}};
    const Real sum = squares(t);
    K key = key_of(sum);
    if (is_doubtful(sum) && number != kAbsent && (t.at[0] != 0 || t.at[1] != 0 || t.at[2] != 0)) {
      const auto along = [&](int axis) { return double(query.at[axis]) - point.at[axis]; };
      const double length = length_of({}, 3, [&](uint32_t axis) {
        return axis == 0 ? along(0) : axis == 1 ? along(1) : along(2);
      });
      key = bit_cast<K>(Real(takes_root ? length : length * length));
    }
    keeper.offer(number == kAbsent ? Found<K>{} : Found<K>{key, number});
  }
};

// Returns whether the query is finite. If not, it has met no point.
template <class Real, class Keeper>
TENON_DEVICE bool search_space(const SearchParams& p, const Query& query, Keeper& keeper) {
  const auto point = Point<Real>::of(query.values, p.rows.pairs.sides[0].width);
  if (!point.is_finite()) return false;
  InSpace<Real, Keeper> visitor{point, p.rows.pairs.metric == METRIC_EUCLIDEAN, keeper};
  Tree<Real>{p.tree, query.cloud}.descend(point, visitor);
  return true;
}

// Offers the points whose positions are in the query's window, by the distance of their rows.
template <class Real, class Keeper>
struct InWindow {
  const InPlaceParams& f;
  const Query& query;
  Point<float> centre;
  Keeper& keeper;

  TENON_DEVICE uint32_t bound(const Point<float>& gaps) const {
    return !(max(fabsf(gaps.at[0]), fabsf(gaps.at[1])) <= f.pairs.radius);
  }

  TENON_DEVICE Found<uint32_t> worst() const { return {1, 0}; }

  TENON_DEVICE void visit(const Point<float>& position, uint32_t number) {
    Found<Key<Real>> found;
    if (number != kAbsent && bound({{centre.at[0] - position.at[0], centre.at[1] - position.at[1], 0}}) == 0)
      found = {bit_cast<Key<Real>>(between<Real>(f.pairs, query.values, Row(f.sources[1], 0).after(number))), number};
    keeper.offer(found);
  }
};

template <class Real, class Keeper>
TENON_DEVICE void search_window(const SearchParams& p, const Query& query, Keeper& keeper) {
  const AnyFloats& positions = p.rows.pairs.sides[0].positions;
  const auto at = [&](int axis) { return load_real<float>(positions, offset_in(positions, query.row, axis)); };
  InWindow<Real, Keeper> visitor{p.rows, query, {{at(0), at(1), 0}}, keeper};
  if (visitor.centre.is_finite()) Tree<float>{p.tree, 0}.descend(visitor.centre, visitor);
}

// Compares with the points in their order, until all that are kept are as near as `nearest_possible`.
template <class Real, class Keeper>
TENON_DEVICE void search_all(const InPlaceParams& f, const Query& query, Keeper& keeper, Real nearest_possible) {
  const uint32_t count = rows_of(f.pairs.sides[1], query.cloud);
  const Row points(f.sources[1], query.cloud);
  for (uint32_t first = 0; first < count && keeper.worst.key > bit_cast<Key<Real>>(nearest_possible); first += 32) {
    Found<Key<Real>> found;
    if (const uint32_t number = first + threadIdx.x % 32; number < count)
      found = {bit_cast<Key<Real>>(between<Real>(f.pairs, query.values, points.after(number))), number};
    keeper.offer(found);
  }
}

// What a point must come before to be within an index's radius.
template <class Real>
TENON_DEVICE Found<Key<Real>> limit_of(const SearchParams& p) {
  return {p.is_index ? bit_cast<Key<Real>>(Real(p.radius)) : kNone<Key<Real>>, kAbsent};
}

TENON_DEVICE int64_t index_of(const SearchParams& p, const Query& query, uint32_t number) {
  return number == kAbsent ? -1 : p.is_index ? p.labels[query.cloud * p.rows.pairs.sides[1].rows + number] : number;
}

enum class Among { all, space, window };

template <Among kAmong, template <class> class List, class Real>
TENON_DEVICE void search(const SearchParams& p) {
  using K = Key<Real>;
  const PairParams& pairs = p.rows.pairs;
  for_each_item(32 * pairs.axes.count * pairs.sides[0].rows, [&](int64_t item) {
    const Query query = Query::at(p.rows, item / 32);
    List<K> list(p, limit_of<Real>(p));
    if (query.counts) {
      if constexpr (kAmong == Among::all) search_all<Real>(p.rows, query, list, 0);
      if constexpr (kAmong == Among::window) search_window<Real>(p, query, list);
      if constexpr (kAmong == Among::space) {
        const bool is_finite = search_space<Real>(p, query, list);
        list.settle();
        // What is not finite is in no tree. An index leaves it out, but `knn` has it last.
        if (!p.is_index && list.worst.key >= bit_cast<K>(Real(INFINITY))) {
          const auto point = Point<Real>::of(query.values, pairs.sides[0].width);
          const bool is_nan = isnan(point.at[0]) || isnan(point.at[1]) || isnan(point.at[2]);
          list = List<K>(p, {});
          search_all<Real>(p.rows, query, list, is_finite ? 0 : is_nan ? canonical<Real>(NAN) : INFINITY);
          list.settle();
        }
      }
    }
    if constexpr (kAmong != Among::space) list.settle();

    for (int64_t place = item % 32; place < p.k; place += 32) {
      const Found<K> found = list.at(place);
      const auto in = [&](const Matrices& result) {
        return Offsets(result.axes, query.entry).at[0] + offset_in(result.values, query.row, place);
      };
      const Real distance = found.number == kAbsent ? INFINITY : bit_cast<Real>(found.key);
      if (p.distances.values.data) store_real(p.distances.values, in(p.distances), distance);
      if (p.indices.values.data) store_index(p.indices.values, in(p.indices), index_of(p, query, found.number));
      if (pairs.keys)
        static_cast<K*>(pairs.keys)[item / 32 * p.k + place] = found.key,
                                                      pairs.indices[item / 32 * p.k + place] = found.number;
    }
  });
}

// Everything within the radius, written straight to the results. Without results it only counts.
template <class K>
struct Everything {
  const SearchParams& p;
  const Query& query;
  Found<K> worst;
  Heap<K, int64_t> heap;
  uint64_t room = 0;

  TENON_DEVICE void offer(Found<K> found) {
    // Should the caller change the queries between the count and this pass, the surplus has no place.
    if (heap.keys && heap.count + __popc(__ballot_sync(kAllLanes, found < worst)) > room) return;
    heap.append(found < worst, found.key, heap.keys ? index_of(p, query, found.number) : 0);
  }
};

template <class Real>
TENON_DEVICE void within(const SearchParams& p) {
  using K = Key<Real>;
  for_each_item(32 * p.rows.pairs.axes.count * p.rows.pairs.sides[0].rows, [&](int64_t item) {
    const Query query = Query::at(p.rows, item / 32);
    uint64_t* const offset = p.offsets + item / 32;
    Everything<K> all{p, query, limit_of<Real>(p), {}};
    if (p.distances.values.data) {
      all.heap = {static_cast<K*>(p.distances.values.data) + *offset,
                  static_cast<int64_t*>(p.indices.values.data) + *offset};
      all.room = offset[1] - offset[0];
    }
    if (query.counts) search_space<Real>(p, query, all);
    if (all.heap.keys) all.heap.sort();
    else if (item % 32 == 0) *offset = all.heap.count;
  });
}

}  // namespace tenon

// A descent waits on each step, so it needs many warps. Only the rare comparison with every point then spills.
#define TENON_SEARCH(among, length, List, Real)                                                          \
  TENON_RESIDENT_KERNEL(                                                                                 \
      distance_search_##among##_##length##_##Real, SearchParams,                                         \
      tenon::Among::among == tenon::Among::space && sizeof(Real) == 4 && __CUDA_ARCH__ >= 800 ? 5 : 2) { \
    tenon::search<tenon::Among::among, tenon::List, Real>(p);                                            \
  }
#define TENON_SEARCHES(Real)                   \
  TENON_SEARCH(all, short, ShortList, Real)    \
  TENON_SEARCH(all, long, LongList, Real)      \
  TENON_SEARCH(space, short, ShortList, Real)  \
  TENON_SEARCH(space, long, LongList, Real)    \
  TENON_SEARCH(window, short, ShortList, Real) \
  TENON_KERNEL(distance_within_##Real, SearchParams) { tenon::within<Real>(p); }
TENON_SEARCHES(f32)
TENON_SEARCHES(f64)
