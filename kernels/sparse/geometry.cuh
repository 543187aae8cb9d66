// Sites, keys, windows and fault reports. `crates/tenon-sparse/src/geometry.rs` is the same arithmetic for the CPU.
#pragma once

#include "common/elements.cuh"
#include "sparse_params.h"

namespace tenon {

constexpr int kAxes = 4;
constexpr uint64_t kNoKey = ~uint64_t{0};

struct Site {
  int64_t batch;
  int64_t at[kAxes];
};

TENON_DEVICE bool is_inside(const Grid& grid, const Site& site) {
  bool inside = uint64_t(site.batch) < uint64_t(grid.batch_size);
#pragma unroll
  for (int axis = 0; axis < kAxes; ++axis)
    inside &= uint64_t(site.at[axis] - grid.lower[axis]) < uint64_t(grid.extent[axis]);
  return inside;
}

// kNoKey outside the grid.
TENON_DEVICE uint64_t key_of(const Grid& grid, const Site& site) {
  uint64_t key = site.batch;
#pragma unroll
  for (int axis = 0; axis < kAxes; ++axis)
    key = key * uint32_t(grid.extent[axis]) + uint32_t(site.at[axis] - grid.lower[axis]);
  return is_inside(grid, site) ? key : kNoKey;
}

TENON_DEVICE Site site_of(const Grid& grid, uint64_t key) {
  Site site;
#pragma unroll
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    site.at[axis] = key % grid.extent[axis] + grid.lower[axis];
    key /= grid.extent[axis];
  }
  site.batch = key;
  return site;
}

TENON_DEVICE uint32_t count_of(const SiteList& list) { return clamped_count(list.count, list.capacity); }

// Column 0 is the batch index, and the last column is the last axis.
TENON_DEVICE int32_t& coordinate(const SiteList& list, int64_t row, int column) {
  return *element<int32_t>(list.coordinates, row * list.coordinates.strides[0] + column * list.coordinates.strides[1]);
}

TENON_DEVICE Site load_site(const SiteList& list, int64_t row) {
  if (list.rows_are_chunks) {
    const int4 columns = static_cast<const int4*>(list.coordinates.data)[row];
    return {columns.x, {0, columns.y, columns.z, columns.w}};
  }
  Site site{coordinate(list, row, 0), {}};
#pragma unroll
  for (int axis = 0; axis < kAxes; ++axis) {
    const int column = axis + 1 + int(list.grid.dimensions) - kAxes;
    if (column > 0) site.at[axis] = coordinate(list, row, column);
  }
  return site;
}

TENON_DEVICE void store_site(const SiteList& list, int64_t row, const Site& site) {
  if (list.rows_are_chunks) {
    static_cast<int4*>(list.coordinates.data)[row] = make_int4(site.batch, site.at[1], site.at[2], site.at[3]);
    return;
  }
  coordinate(list, row, 0) = site.batch;
#pragma unroll
  for (int axis = 0; axis < kAxes; ++axis) {
    const int column = axis + 1 + int(list.grid.dimensions) - kAxes;
    if (column > 0) coordinate(list, row, column) = site.at[axis];
  }
}

TENON_DEVICE int32_t sample_of(const Strided& batch_indices, int64_t point) {
  return batch_indices.data ? *element<int32_t>(batch_indices, point * batch_indices.strides[0]) : 0;
}

// The first fault wins.
TENON_DEVICE void report(const SiteList& list, int64_t kind, int64_t row, int64_t other, const Site& site = {}) {
  if (atomicCAS(reinterpret_cast<unsigned long long*>(&list.report->kind), 0, kind) != 0) return;
  const Grid& g = list.grid;
  *list.report = {kind,
                  list.source,
                  row,
                  other,
                  {site.batch, site.at[0], site.at[1], site.at[2], site.at[3]},
                  g.dimensions,
                  g.batch_size,
                  g.lower[kAxes - 1],
                  {g.extent[0], g.extent[1], g.extent[2], g.extent[3]}};
}

// The site's key, after reporting it if it is outside the grid.
TENON_DEVICE uint64_t checked_key(const SiteList& list, int64_t row, const Site& site) {
  const uint64_t key = key_of(list.grid, site);
  if (key == kNoKey) report(list, FAULT_OUTSIDE, row, 0, site);
  return key;
}

// The coordinate that `x`, which is inside its grid, is joined to through tap k: on the finer side of the stride
// or on the coarser. False if the stride leaves none.
TENON_DEVICE bool across(const Window& w, int axis, int32_t x, int32_t k, bool to_finer, int64_t& joined) {
  const int32_t shift = k * w.dilation[axis] - w.padding[axis], stride = w.stride[axis];
  if (to_finer) {
    joined = int64_t{x} * stride + shift;
    return true;
  }
  const int32_t quotient = stride == 1 ? x - shift : stride == 2 ? (x - shift) >> 1 : (x - shift) / stride;
  joined = quotient;
  return quotient * stride == x - shift;
}

}  // namespace tenon
