// Points to voxels. A stable sort by key makes each voxel a run of points in their own order, so every result is
// the CPU's. A run's "start" is its position among the sorted points.
//
// Dynamic voxels are numbered by their starts. Hard ones are numbered by their first points, after a first
// numbering has shown which of them are within their sample's limit.
#include "compact.cuh"
#include "runs.cuh"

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

// False for a point that is not read, is not finite or is past the range's end. Without bounds, one that is too far
// for any cell is reported.
TENON_DEVICE bool locate(const VoxelParams& p, int64_t point, Site& site) {
  const Grid& grid = p.output.grid;
  site = {sample_of(p, point), {}};
  if (site.batch < 0 || site.batch >= grid.batch_size) return false;
  int far_column = -1;
#pragma unroll
  for (int column = kAxes - 1; column >= 0; --column) {
    if (column >= grid.dimensions) continue;
    const double position = load_any(p.points, offset_in(p.points, point, column));
    const bool wide = p.points.bytes == 8;
    double cell = floor(wide ? (position - p.origin[column]) / p.size[column]
                             : __fdiv_rn(__fsub_rn(position, p.origin[column]), p.size[column]));
    if (!isfinite(position) || (p.has_end && position >= (wide ? p.end[column] : float(p.end[column])))) return false;
    // Rounding can take a point just before the end past the last cell.
    if (p.has_end && cell >= grid.extent[kAxes - 1 - column]) cell = grid.extent[kAxes - 1 - column] - 1;
    if (fabs(cell) <= FARTHEST_CELL) site.at[kAxes - 1 - column] = cell;
    else far_column = column;
  }
  if (far_column >= 0 && p.corners) {
    const double position = load_any(p.points, offset_in(p.points, point, far_column));
    report(p.output, FAULT_FAR_POINT, point, far_column, {0, {__double_as_longlong(position)}});
  }
  return far_column < 0;
}

TENON_DEVICE void find_corners(const VoxelParams& p) {
  uint32_t own[2 * kAxes];
#pragma unroll
  for (uint32_t& corner : own) corner = ~0u;
  for_each_item(p.point_rows, [&](int64_t point) {
    Site site;
    if (!locate(p, point, site)) return;
#pragma unroll
    for (int i = 0; i < 2 * kAxes; ++i)
      own[i] = min(own[i], uint32_t(FARTHEST_CELL + (i < kAxes ? 1 : -1) * site.at[i % kAxes]));
  });
#pragma unroll
  for (int i = 0; i < 2 * kAxes; ++i) {
    const uint32_t least = across_warp(own[i], [](uint32_t a, uint32_t b) { return min(a, b); });
    if (threadIdx.x % 32 == 0) atomicMin(p.corners + i, least);
  }
}

// The grid that the keys count in: without bounds, the one just around the points.
TENON_DEVICE Grid grid_of_keys(const VoxelParams& p) {
  Grid grid = p.output.grid;
  if (!p.corners || p.corners[0] == ~0u) return grid;
#pragma unroll
  for (int axis = 0; axis < kAxes; ++axis) {
    grid.lower[axis] = int64_t{p.corners[axis]} - FARTHEST_CELL;
    grid.extent[axis] = FARTHEST_CELL - int64_t{p.corners[kAxes + axis]} - grid.lower[axis] + 1;
  }
  return grid;
}

TENON_DEVICE bool has_room_for_keys(const Grid& grid) {
  uint64_t volume = grid.batch_size, overflow = 0;
#pragma unroll
  for (const uint64_t extent : grid.extent) overflow |= __umul64hi(volume, extent), volume *= extent;
  return !overflow && volume != kNoKey;
}

TENON_DEVICE void make_keys(const VoxelParams& p) {
  const Grid grid = grid_of_keys(p);
  const bool has_room = has_room_for_keys(grid);
  for_each_item(grid.batch_size + 1, [&](int64_t entry) {
    const int64_t start = sample_start(p, entry);
    if (entry == 0 ? start != 0 : start < sample_start(p, entry - 1) || start > p.point_rows)
      report(p.output, FAULT_OFFSETS, entry, start);
    if (entry == 0 && !has_room)
      report(p.output, FAULT_WIDE_CLOUD, 0, 0, {0, {grid.extent[0], grid.extent[1], grid.extent[2], grid.extent[3]}});
  });
  for_each_item(p.point_rows, [&](int64_t point) {
    Site site;
    p.keys[point] = has_room && locate(p, point, site) ? min(key_of(grid, site), p.dropped_key) : p.dropped_key;
    p.voxel_of_start[point] = -1;
  });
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
  const Grid grid = grid_of_keys(p);
  close_list(p.output, for_each_marked(p.compaction, [&](int64_t item, bool kept, int64_t voxel) {
               if (!kept || voxel >= p.output.capacity) return;
               const uint32_t start = p.hard ? p.start_of_point[item] : item;
               p.start_of_voxel[voxel] = start, p.voxel_of_start[start] = voxel;
               store_site(p.output, voxel, site_of(grid, p.sorted_keys[start]));
             }));
}

struct PointValues {
  using Value = double;
  const VoxelParams& p;

  TENON_DEVICE double at(uint32_t position, uint32_t column) const {
    return load_any(p.points, offset_in(p.points, p.sorted_points[position], column));
  }
  TENON_DEVICE double combine(double earlier, double later) const {
    return reduce_step(p.reduction, earlier, later, 1);
  }
};

// An item is one column of one voxel.
TENON_DEVICE void gather_points(const VoxelParams& p) {
  const uint32_t count = count_of(p.output);
  const PointValues values{p};
  for_each_item(int64_t{p.output.capacity} * p.columns, [&](int64_t item) {
    const int64_t column = take(item, p.columns), voxel = item;
    const uint32_t start = voxel < count ? p.start_of_voxel[voxel] : 0, most = min(p.max_points, p.point_rows - start);
    const uint32_t kept = voxel < count ? end_of_run(p.sorted_keys, start, start + most) - start : 0;
    for (uint32_t slot = 0; p.voxels.data && slot < p.max_points; ++slot)
      store_any(p.voxels, offset_in(p.voxels, voxel, slot, column), slot < kept ? values.at(start + slot, column) : 0);
    if (p.features.data)
      store_any(p.features, offset_in(p.features, voxel, column),
                reduce_result(p.reduction, total_of_run(p.runs, values, start, kept, column), kept));
    if (p.point_counts.data && column == 0) *element<int32_t>(p.point_counts, voxel * p.point_counts.strides[0]) = kept;
  });
  for_each_item(p.point_voxels.data ? p.point_rows : 0, [&](int64_t position) {
    const uint32_t start = lower_bound(p.sorted_keys, position, p.sorted_keys[position]);
    *element<int32_t>(p.point_voxels, p.sorted_points[position] * p.point_voxels.strides[0]) = p.voxel_of_start[start];
  });
}

}  // namespace tenon

using namespace tenon;

TENON_KERNEL(sparse_voxel_corners, VoxelParams) { find_corners(p); }
TENON_KERNEL(sparse_voxel_keys, VoxelParams) { make_keys(p); }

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
TENON_KERNEL(sparse_voxel_pieces, VoxelParams) { total_pieces(p.runs, PointValues{p}, p.dropped_key); }
TENON_KERNEL(sparse_voxel_gather, VoxelParams) { gather_points(p); }
