// Output sites and kernel maps.
//
// Every input claims the sites that it reaches, and the first claim wins. Numbering the winning claims in order
// then gives the order that a serial loop would, however the threads ran.
#include "compact.cuh"
#include "hash.cuh"

namespace tenon {

// One of the outputs that an input row may reach. Claims are numbered by row and then by tap.
struct Claim {
  uint32_t row;
  Site site;
  uint64_t key = kNoKey;

  TENON_DEVICE Claim(const MapParams& p, uint32_t item, bool reporting) {
    const Window& w = p.window;
    row = item / p.row_claims;
    uint32_t rest = item - row * p.row_claims;
    if (row >= count_of(p.input)) return;
    const Site input = load_site(p.input, row);
    if ((reporting ? checked_key(p.input, row, input) : key_of(p.input.grid, input)) == kNoKey) return;
    site.batch = input.batch;
#pragma unroll
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      if (axis == 0 && p.input.grid.dimensions < kAxes) {
        site.at[axis] = 0;
        break;
      }
      // Exactly one tap in each period can line up with the stride.
      int32_t k = rest % w.reach[axis] * w.period[axis];
      const int32_t end = min(k + w.period[axis], int32_t(w.kernel[axis].value));
      while (k < end && !across(w, axis, input.at[axis], k, w.transposed, site.at[axis])) ++k;
      if (k >= end) return;
      rest = rest / w.reach[axis];
    }
    key = key_of(p.output.grid, site);
    if (reporting && key == kNoKey && p.output.grid.lower[kAxes - 1] != 0)
      report(p.output, FAULT_RESULT_OUTSIDE, row, 0, site);
  }
};

// The input's index along `axis` that tap k joins to an output's coordinate x, or one that is outside.
template <bool kTransposed>
TENON_DEVICE uint64_t input_index(const MapParams& p, int axis, int32_t x, uint32_t k) {
  int64_t joined;
  return across(p.window, axis, x, k, !kTransposed, joined) ? joined - p.input.grid.lower[axis] : -1;
}

// Extends a key by one axis.
TENON_DEVICE uint64_t appended(const Grid& grid, int axis, uint64_t key, uint64_t index) {
  return key != kNoKey && index < uint64_t(grid.extent[axis]) ? key * uint32_t(grid.extent[axis]) + index : kNoKey;
}

// An item is one output row's taps along the last axis.
template <bool kTransposed>
TENON_DEVICE void fill_table(const MapParams& p) {
  constexpr int kLast = kAxes - 1, kAtOnce = 3;
  const Window& w = p.window;
  const Grid& grid = p.input.grid;
  const uint32_t count = count_of(p.output), line_taps = w.kernel[kLast].value;
  if (blockIdx.x == 0 && threadIdx.x == 0) *p.map.count = count;
  const uint32_t lines = w.kernel[0].value * w.kernel[1].value * w.kernel[2].value;
  for_each_item(int64_t{count} * lines, [&](int64_t item) {
    int64_t row = item;
    const uint32_t line = take(row, lines), plane = line / w.kernel[2];
    const Site output = load_site(p.output, row);
    const auto extended = [&](uint64_t key, int axis, uint32_t k) {
      return appended(grid, axis, key, input_index<kTransposed>(p, axis, output.at[axis], k));
    };
    uint64_t line_key = is_inside(p.output.grid, output) && output.batch < grid.batch_size ? output.batch : kNoKey;
    if (grid.dimensions == kAxes) line_key = extended(line_key, 0, plane / w.kernel[1]);
    line_key = extended(extended(line_key, 1, plane % w.kernel[1]), 2, line % w.kernel[2]);
#pragma unroll 1
    for (uint32_t first = 0; first < line_taps; first += kAtOnce) {
      uint64_t keys[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) keys[i] = first + i < line_taps ? extended(line_key, kLast, first + i) : kNoKey;
      const auto rows = find_each(p.hash, keys);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i < line_taps) p.map.table[item * line_taps + first + i] = rows.at[i];
      }
    }
  });
}

// Sorting by these keys puts rows with the same taps in one tile. In Gray-code order, adjacent patterns differ by
// one tap. Inverted, the fullest tiles come first, and rows past the count stay last.
TENON_DEVICE void make_sort_keys(const MapParams& p) {
  const uint32_t count = *p.map.count, lane = threadIdx.x % 32;
  const uint32_t limit = lane < p.sort_tap_count ? count : 0,
                 tap = limit ? p.sort_taps[p.sort_tap_count - 1 - lane] : 0;
  for_each_item((int64_t{p.map.rows} + 31) / 32 * 32, [&](int64_t own_row) {
    // The warp reads along each of its rows.
    const uint32_t first = own_row - lane;
    const int32_t* const column = p.map.table + size_t{first} * p.map.taps + tap;
    int32_t entries[32];
#pragma unroll
    for (uint32_t i = 0; i < 32; ++i) entries[i] = first + i < limit ? __ldg(column + i * p.map.taps) : -1;
    uint32_t rank = 0;
#pragma unroll
    for (uint32_t i = 0; i < 32; ++i) {
      const uint32_t pattern = __ballot_sync(kAllLanes, entries[i] >= 0);
      if (i == lane) rank = pattern;
    }
#pragma unroll
    for (uint32_t shift = 1; shift < 32; shift *= 2) rank ^= rank >> shift;
    if (own_row < p.map.rows) p.sort_keys[own_row] = ~rank;
  });
}

}  // namespace tenon

using namespace tenon;

// Enters each list in its table, and reports the sites that are outside or duplicated.
TENON_KERNEL(sparse_index, IndexParams) {
  const SiteList& list = p.lists[blockIdx.y];
  for_each_item(count_of(list), [&](int64_t row) {
    const Site site = load_site(list, row);
    const uint64_t key = checked_key(list, row, site);
    const uint32_t other = key == kNoKey ? kNoRow : insert(p.hashes[blockIdx.y], key, row);
    if (other != kNoRow) report(list, FAULT_DUPLICATE, row, other, site);
  });
}

// The table keeps the number of each site's first claim.
TENON_KERNEL(sparse_sites_claim, MapParams) {
  const Compaction& c = p.compaction;
  for_each_item((c.items + 31) / 32, [&](int64_t word) { c.marks[word] = 0; });

  for_each_item(c.items, [&](int64_t item) {
    const Claim claim(p, item, true);
    if (claim.key != kNoKey) insert(p.hash, claim.key, item);
  });
}

TENON_KERNEL(sparse_sites_mark, MapParams) {
  for_each_item(p.hash.slots, [&](int64_t slot) {
    const uint32_t item = __ldg(p.hash.rows + slot);
    if (item != kNoRow) atomicOr(p.compaction.marks + item / 32, 1u << item % 32);
  });
}

TENON_KERNEL(sparse_sites_count, MapParams) { count_marks(p.compaction); }

TENON_KERNEL(sparse_sites_list, MapParams) {
  close_list(p.output, for_each_passed(p.compaction, [&](int64_t item, int64_t rank) {
               if (rank < p.output.capacity) store_site(p.output, rank, Claim(p, item, false).site);
             }));
}

TENON_KERNEL(sparse_map_table, MapParams) { p.window.transposed ? fill_table<true>(p) : fill_table<false>(p); }
TENON_KERNEL(sparse_map_sort_keys, MapParams) { make_sort_keys(p); }

TENON_KERNEL(sparse_neighbors, NeighborParams) {
  const int64_t entries = int64_t{clamped_count(p.map.count, p.map.rows)} * p.map.taps;
  for_each_item(int64_t{p.map.rows} * p.map.taps, [&](int64_t item) {
    const uint32_t entry = item < entries ? p.map.table[item] : kNoRow, tap = take(item, p.map.taps);
    *element<uint32_t>(p.table, item * p.table.strides[0] + tap * p.table.strides[1]) =
        entry < p.map.input_rows ? entry : kNoRow;
  });
}
