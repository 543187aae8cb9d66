// The points of an index as they come and go. Each cloud has the same number of rows, in the order of their labels. A
// row without a point is NaN, and has a label that no earlier row passes.
#include "tree.cuh"

namespace tenon {

template <class Real>
TENON_DEVICE Real* row_in(const IndexParams& p, const Store& store, int64_t row) {
  return static_cast<Real*>(store.points) + row * p.dimensions;
}

// Makes a new store of the old rows, or of those that `order` lists, and then of the added ones.
template <class Real>
TENON_DEVICE void gather(const IndexParams& p) {
  const uint32_t carried = p.store.rows - p.added.rows;
  // One more item for each cloud writes its next label.
  for_each_item(p.clouds * (p.store.rows + 1), [&](int64_t cloud) {
    const uint32_t row = take(cloud, p.store.rows + 1), count = rows_of(p.added, cloud);
    const uint64_t next = p.old.next_labels ? p.old.next_labels[cloud] : 0;
    if (row == p.store.rows) return void(p.store.next_labels[cloud] = next + count);

    Point<Real> point{{NAN, NAN, NAN}};
    uint64_t label = row < carried ? next : next + min(row - carried, count);
    if (row < carried && (!p.order || row < p.tallies[2 * cloud])) {
      const int64_t source = p.order ? p.order[cloud * p.old.rows + row] : cloud * p.old.rows + row;
      label = p.old.labels[source];
#pragma unroll
      for (int axis = 0; axis < 3; ++axis)
        point.at[axis] = axis < p.dimensions ? row_in<Real>(p, p.old, source)[axis] : 0;
    } else if (row >= carried && row - carried < count) {
      point = Point<Real>::of(Row(p.source, cloud).after(row - carried), p.dimensions);
    }
    p.store.labels[cloud * p.store.rows + row] = label;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      if (axis < p.dimensions)
        row_in<Real>(p, p.store, cloud * p.store.rows + row)[axis] = point.is_finite() ? point.at[axis] : NAN;
    }
  });
}

// Tallies the points of each cloud that stay and that go, and gives the rows keys that sort the former to its front.
template <class Real>
TENON_DEVICE void mark(const IndexParams& p) {
  const uint32_t padded = (p.old.rows + 31) / 32 * 32;
  for_each_item(p.clouds * padded, [&](int64_t cloud) {
    const uint32_t row = take(cloud, padded);
    const Real* point = row_in<Real>(p, p.old, cloud * p.old.rows + row);
    const bool present = row < p.old.rows && !isnan(point[0]);
    bool inside = true;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      if (present && axis < p.dimensions)
        inside &= Real(p.corners[0][axis]) <= point[axis] && point[axis] <= Real(p.corners[1][axis]);
    }
    const bool goes = present && inside == p.removes_inside && p.chosen[0] <= cloud && cloud < p.chosen[1];
    const uint32_t staying = __popc(__ballot_sync(kAllLanes, present && !goes)),
                   going = __popc(__ballot_sync(kAllLanes, goes));
    if (row % 32 == 0) atomicAdd(p.tallies + 2 * cloud, staying), atomicAdd(p.tallies + 2 * cloud + 1, going);
    if (p.keys && row < p.old.rows) p.keys[cloud * p.old.rows + row] = 2 * cloud + (!present || goes);
  });
}

// A label's point is in the last row whose label does not pass it.
template <class Real>
TENON_DEVICE void look_up(const IndexParams& p) {
  for_each_item(p.clouds * p.wanted_each, [&](int64_t item) {
    const int64_t first = item / p.wanted_each * p.old.rows;
    uint32_t low = 0, high = p.old.rows;
    while (low < high) {
      const uint32_t middle = low + (high - low) / 2;
      if (p.old.labels[first + middle] <= p.wanted[item]) low = middle + 1;
      else high = middle;
    }
    const bool is_held = low > 0 && p.old.labels[first + low - 1] == p.wanted[item];
    for (uint32_t axis = 0; axis < p.dimensions; ++axis)
      row_in<Real>(p, p.store, item)[axis] = is_held ? row_in<Real>(p, p.old, first + low - 1)[axis] : NAN;
  });
}

}  // namespace tenon

#define TENON_INDEX(Real)                                                             \
  TENON_KERNEL(distance_index_gather_##Real, IndexParams) { tenon::gather<Real>(p); } \
  TENON_KERNEL(distance_index_mark_##Real, IndexParams) { tenon::mark<Real>(p); }     \
  TENON_KERNEL(distance_index_look_up_##Real, IndexParams) { tenon::look_up<Real>(p); }
TENON_INDEX(f32)
TENON_INDEX(f64)
