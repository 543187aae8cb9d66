// Points to voxels. A stable sort by key makes each voxel a run of points in their own order, so every result is
// that of a serial loop. A run's "start" is its position among the sorted points.
//
// Dynamic voxels are numbered by their starts. Hard ones are numbered by their first points, after a first
// numbering has shown which of them are within their sample's limit.
#include "compact.cuh"
#include "reduce.cuh"

namespace tenon {

TENON_DEVICE int64_t sample_start(const VoxelParams& p, int64_t sample) {
  return p.offsets.data ? *element<int32_t>(p.offsets, sample * p.offsets.strides[0]) : sample * p.point_rows;
}

// The last sample that starts at or before the point: -1 before the first, and the batch size after the last.
TENON_DEVICE int64_t sample_of(const VoxelParams& p, int64_t point) {
  int64_t low = 0, high = p.output.grid.batch_size + 1;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (sample_start(p, middle) <= point) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

TENON_DEVICE uint64_t key_of_point(const VoxelParams& p, int64_t point) {
  const Grid& grid = p.output.grid;
  Site site{sample_of(p, point), {}};
  if (site.batch < 0 || site.batch >= grid.batch_size) return p.dropped_key;
#pragma unroll
  for (int column = 0; column < kAxes; ++column) {
    if (column >= grid.dimensions) break;
    const double position = load_any(p.points, offset_in(p.points, point, column));
    const double cell = p.points.bytes == 8 ? (position - p.origin[column]) / p.size[column]
                                            : __fdiv_rn(__fsub_rn(position, p.origin[column]), p.size[column]);
    if (!(fabs(cell) < 0x1p40)) return p.dropped_key;
    site.at[kAxes - 1 - column] = floor(cell);
  }
  return min(key_of(grid, site), p.dropped_key);
}

TENON_DEVICE bool is_start(const VoxelParams& p, int64_t position) {
  const uint64_t key = p.sorted_keys[position];
  return key != p.dropped_key && (position == 0 || p.sorted_keys[position - 1] != key);
}

TENON_DEVICE bool within_limit(const VoxelParams& p, int64_t point) {
  if (!p.rank_of_point) return true;
  const int64_t first = max(sample_start(p, sample_of(p, point)), int64_t{0});
  return p.rank_of_point[point] - p.rank_of_point[first] < p.max_voxels;
}

TENON_DEVICE void number_voxels(const VoxelParams& p) {
  close_list(p.output, for_each_marked(p.compaction, [&](int64_t item, bool kept, int64_t voxel) {
               if (!kept || voxel >= p.output.capacity) return;
               const uint32_t start = p.hard ? p.start_of_point[item] : item;
               p.start_of_voxel[voxel] = start, p.voxel_of_start[start] = voxel;
               store_site(p.output, voxel, site_of(p.output.grid, p.sorted_keys[start]));
             }));
}

// An item is one column of one voxel.
TENON_DEVICE void gather_points(const VoxelParams& p) {
  const uint32_t count = count_of(p.output);
  for_each_item(int64_t{p.output.capacity} * p.columns, [&](int64_t item) {
    const int64_t column = take(item, p.columns), voxel = item;
    uint32_t kept = 0;
    double total = 0;
    if (voxel < count) {
      const uint32_t start = p.start_of_voxel[voxel];
      for (; kept < min(p.max_points, p.point_rows - start) && p.sorted_keys[start + kept] == p.sorted_keys[start];
           ++kept) {
        const double value = load_any(p.points, offset_in(p.points, p.sorted_points[start + kept], column));
        total = reduce_step(p.reduction, total, value, kept);
        if (p.voxels.data) store_any(p.voxels, offset_in(p.voxels, voxel, kept, column), value);
      }
    }
    for (uint32_t slot = kept; p.voxels.data && slot < p.max_points; ++slot)
      store_any(p.voxels, offset_in(p.voxels, voxel, slot, column), 0);
    if (p.features.data)
      store_any(p.features, offset_in(p.features, voxel, column), reduce_result(p.reduction, total, kept));
    if (p.point_counts.data && column == 0) *element<int32_t>(p.point_counts, voxel * p.point_counts.strides[0]) = kept;
  });
  for_each_item(p.point_voxels.data ? p.point_rows : 0, [&](int64_t position) {
    const uint32_t start = lower_bound(p.sorted_keys, position, p.sorted_keys[position]);
    *element<int32_t>(p.point_voxels, p.sorted_points[position] * p.point_voxels.strides[0]) = p.voxel_of_start[start];
  });
}

}  // namespace tenon

using namespace tenon;

TENON_KERNEL(sparse_voxel_keys, VoxelParams) {
  for_each_item(p.output.grid.batch_size + 1, [&](int64_t entry) {
    const int64_t start = sample_start(p, entry);
    if (start < (entry == 0 ? 0 : sample_start(p, entry - 1)) || start > p.point_rows)
      report(p.output, FAULT_OFFSETS, entry, start);
  });
  for_each_item(p.point_rows,
                [&](int64_t point) { p.keys[point] = key_of_point(p, point), p.voxel_of_start[point] = -1; });
}

TENON_KERNEL(sparse_voxel_starts, VoxelParams) {
  for_each_item(p.point_rows, [&](int64_t position) {
    p.start_of_point[p.sorted_points[position]] = is_start(p, position) ? position : -1;
  });
}

TENON_KERNEL(sparse_voxel_mark, VoxelParams) {
  mark(p.compaction,
       [&](int64_t item) { return p.hard ? p.start_of_point[item] >= 0 && within_limit(p, item) : is_start(p, item); });
}

TENON_KERNEL(sparse_voxel_rank, VoxelParams) {
  for_each_marked(p.compaction, [&](int64_t point, bool, int64_t rank) { p.rank_of_point[point] = rank; });
}

TENON_KERNEL(sparse_voxel_number, VoxelParams) { number_voxels(p); }
TENON_KERNEL(sparse_voxel_gather, VoxelParams) { gather_points(p); }
