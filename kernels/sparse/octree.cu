// Octrees. A stable sort by leaf makes the points of every node one run, at every depth. Row d of the grid then
// numbers the runs of depth d, so the number of launches does not grow with the depth.
#include "compact.cuh"
#include "runs.cuh"

namespace tenon {

constexpr uint64_t kCellBits = (uint64_t{1} << OCTREE_BATCH_SHIFT) - 1;

// The key of the index-th cell of a depth, counted across the batch.
TENON_DEVICE uint64_t octree_key(uint64_t index, uint32_t depth) {
  return index >> 3 * depth << OCTREE_BATCH_SHIFT | (index & ((uint64_t{1} << 3 * depth) - 1));
}

// Past every leaf.
TENON_DEVICE uint64_t dropped(const OctreeParams& p) { return uint64_t(p.list.grid.batch_size) << 3 * p.depth; }

// In float32 unless the points are float64, and just short of the far side.
TENON_DEVICE double in_cells(const OctreeParams& p, double position) {
  const float cells = 1 << p.depth;
  if (p.points.bytes == 8) return min((position + 1) * (cells / 2), cells * (1 - 0x1p-53));
  return min(__fmul_rn(__fadd_rn(position, 1), cells / 2), cells * (1 - 0x1p-24f));
}

TENON_DEVICE uint64_t leaf_index(const OctreeParams& p, int64_t point) {
  const int32_t sample = sample_of(p.batch_indices, point);
  if (sample < 0 || sample >= p.list.grid.batch_size) return report(p.list, FAULT_SAMPLE, point, sample), dropped(p);
  uint64_t index = uint64_t(sample) << 3 * p.depth;
  for (int column = 0; column < 3; ++column) {
    const double position = load_any(p.points, offset_in(p.points, point, column));
    if (!(fabs(position) <= 1))
      return report(p.list, FAULT_POINT, point, column, {0, {__double_as_longlong(position)}}), dropped(p);
    const uint32_t cell = in_cells(p, position);
#pragma unroll
    for (int j = 0; j < 16; ++j) index |= uint64_t{cell >> j & 1} << (3 * j + 2 - column);
  }
  return index;
}

TENON_DEVICE Compaction of_this_depth(const OctreeParams& p) {
  Compaction c = p.compaction;
  c.marks += blockIdx.y * ((c.items + BLOCK_THREADS - 1) / BLOCK_THREADS * kWarps), c.totals += blockIdx.y * gridDim.x;
  return c;
}

TENON_DEVICE uint64_t node_at(const OctreeParams& p, int64_t position) {
  return p.sorted_keys[position] >> 3 * (p.depth - blockIdx.y);
}

TENON_DEVICE void number_nodes(const OctreeParams& p) {
  const uint32_t depth = blockIdx.y, capacity = p.list.capacity;
  const auto key = [&](int64_t node) {
    return element<uint64_t>(p.occupied, depth * p.occupied.strides[0] + node * p.occupied.strides[1]);
  };
  const int64_t found = for_each_marked(of_this_depth(p), [&](int64_t position, bool starts, int64_t before) {
    const int64_t node = before - !starts;
    const bool kept = p.sorted_keys[position] != dropped(p) && node < capacity;
    if (kept && starts) *key(node) = octree_key(node_at(p, position), depth);
    if (depth < p.depth) return;
    if (kept && starts) p.start_of_leaf[node] = position;
    if (p.point_leaves.data)
      *element<int32_t>(p.point_leaves, p.sorted_points[position] * p.point_leaves.strides[0]) = kept ? node : -1;
  });
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    *element<int32_t>(p.counts, depth * p.counts.strides[0]) = min(found, int64_t{capacity});
    if (depth == p.depth && found > capacity) report(p.list, FAULT_CAPACITY, found, capacity);
  }
  for_each_item(capacity - found, [&](int64_t extra) { *key(found + extra) = 0; });
}

// The sorted points, with their positions in cells.
struct LeafValues {
  using Value = double;
  const OctreeParams& p;

  TENON_DEVICE double at(uint32_t position, uint32_t column) const {
    const double value = load_any(p.points, offset_in(p.points, p.sorted_points[position], column));
    return column < 3 ? in_cells(p, value) : value;
  }
  TENON_DEVICE double combine(double earlier, double later) const { return earlier + later; }
};

// An item is one column of a leaf.
TENON_DEVICE void average_leaves(const OctreeParams& p) {
  const uint32_t count = *element<int32_t>(p.counts, p.depth * p.counts.strides[0]);
  for_each_item(int64_t{p.list.capacity} * p.columns, [&](int64_t leaf) {
    const uint32_t column = take(leaf, p.columns), start = leaf < count ? p.start_of_leaf[leaf] : 0;
    const uint32_t end = leaf >= count      ? 0
                         : leaf + 1 < count ? p.start_of_leaf[leaf + 1]
                                            : end_of_run(p.sorted_keys, start, p.point_rows);
    const double total = total_of_run(p.runs, LeafValues{p}, start, end - start, column);
    store_any(p.leaves, offset_in(p.leaves, leaf, column), reduce_result(REDUCE_MEAN, total, end - start));
  });
}

TENON_DEVICE uint64_t key_in(const KeyList& list, int64_t index) {
  return *element<uint64_t>(list.keys, index * list.keys.strides[0]);
}

TENON_DEVICE void write_level(const LevelParams& p) {
  const uint64_t cells = min(uint64_t(p.sites.grid.batch_size) << 3 * p.depth, ~uint64_t{0} >> 1);
  const int64_t needed = p.every_cell ? cells : int64_t{clamped_count(p.source.count, p.source.capacity)} << p.shift;
  const uint32_t occupied = clamped_count(p.occupied.count, p.occupied.capacity);
  for_each_item(p.sites.capacity, [&](int64_t row) {
    uint64_t key = 0;
    if (row < needed) {
      key = p.every_cell ? octree_key(row, p.depth) : key_in(p.source, row >> p.shift);
      if (p.shift) key = (key & ~kCellBits) | ((key << 3 | row % 8) & kCellBits);
      Site site{int64_t(key >> OCTREE_BATCH_SHIFT), {}};
#pragma unroll
      for (int bit = 0; bit < OCTREE_BATCH_SHIFT; ++bit) site.at[kAxes - 1 - bit % 3] |= (key >> bit & 1) << bit / 3;
      store_site(p.sites, row, site);
    }
    if (p.keys.data) *element<uint64_t>(p.keys, row * p.keys.strides[0]) = key;
    if (!p.children.data) return;
    const uint32_t rank =
        p.all_non_empty ? row
                        : lower_bound(element<uint64_t>(p.occupied.keys, 0), occupied, key, p.occupied.keys.strides[0]);
    const bool non_empty = row < needed && (p.all_non_empty || (rank < occupied && key_in(p.occupied, rank) == key));
    *element<uint32_t>(p.children, row * p.children.strides[0]) = non_empty ? rank : ~0u;
  });
  close_list(p.sites, needed);
}

}  // namespace tenon

using namespace tenon;

TENON_KERNEL(sparse_octree_keys, OctreeParams) {
  const uint32_t count = clamped_count(p.point_count, p.point_rows);
  for_each_item(p.point_rows,
                [&](int64_t point) { p.keys[point] = point < count ? leaf_index(p, point) : dropped(p); });
}

TENON_KERNEL(sparse_octree_mark, OctreeParams) {
  mark(of_this_depth(p), [&](int64_t position) {
    return p.sorted_keys[position] != dropped(p) && (position == 0 || node_at(p, position) != node_at(p, position - 1));
  });
}

TENON_KERNEL(sparse_octree_number, OctreeParams) { number_nodes(p); }

TENON_KERNEL(sparse_octree_pieces, OctreeParams) { total_pieces(p.runs, LeafValues{p}, dropped(p)); }
TENON_KERNEL(sparse_octree_leaves, OctreeParams) { average_leaves(p); }

TENON_KERNEL(sparse_octree_level, LevelParams) { write_level(p); }
