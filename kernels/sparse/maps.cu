// Output sites and kernel maps.
//
// Every input claims the sites that it reaches, and the lowest row wins. Numbering the winning claims in order
// then gives the order that a serial loop would, however the threads ran.
#include "compact.cuh"
#include "hash.cuh"

namespace tenon {

// One of the outputs that an input row may reach. Claims are numbered by row and then by tap.
struct Claim {
  uint32_t row;
  Site site;
  uint64_t key = kNoKey;

  static TENON_DEVICE uint32_t of_each_row(const Window& w) {
    return w.reach[0].value * w.reach[1].value * w.reach[2].value * w.reach[3].value;
  }

  TENON_DEVICE Claim(const MapParams& p, int64_t item, bool reporting) {
    const Window& w = p.window;
    uint32_t rest = take(item, of_each_row(w));
    row = item;
    if (row >= count_of(p.input)) return;
    const Site input = load_site(p.input, row);
    if ((reporting ? checked_key(p.input, row, input) : key_of(p.input.grid, input)) == kNoKey) return;
    site.batch = input.batch;
#pragma unroll
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      // Exactly one tap in each period can line up with the stride.
      int32_t k = rest % w.reach[axis] * w.period[axis];
      const int32_t end = min(k + w.period[axis], int32_t(w.kernel[axis].value));
      while (k < end && !across(w, axis, input.at[axis], k, false, site.at[axis])) ++k;
      if (k >= end) return;
      rest = rest / w.reach[axis];
    }
    key = key_of(p.output.grid, site);
    if (reporting && key == kNoKey && p.output.grid.lower[kAxes - 1] != 0)
      report(p.output, FAULT_RESULT_OUTSIDE, row, 0, site);
  }
};

// An item is one output row's taps along the last axis.
TENON_DEVICE void fill_table(const MapParams& p) {
  const Window& w = p.window;
  const uint32_t count = count_of(p.output), line_taps = w.kernel[kAxes - 1].value, lines = p.map.taps / line_taps;
  if (blockIdx.x == 0 && threadIdx.x == 0) *p.map.count = count;
  for_each_item(int64_t{count} * lines, [&](int64_t item) {
    int64_t row = item;
    uint32_t rest = take(row, lines);
    const Site output = load_site(p.output, row);
    Site input = output;
    bool joined = key_of(p.output.grid, output) != kNoKey;
#pragma unroll
    for (int axis = kAxes - 2; axis >= 0; --axis) {
      joined = joined && across(w, axis, output.at[axis], rest % w.kernel[axis], true, input.at[axis]);
      rest = rest / w.kernel[axis];
    }
    const Grid& grid = p.input.grid;
    input.at[kAxes - 1] = grid.lower[kAxes - 1];
    const uint64_t line_key = joined ? key_of(grid, input) : kNoKey;
    for (uint32_t k = 0; k < line_taps; ++k) {
      int64_t last = 0;
      const bool present = line_key != kNoKey && across(w, kAxes - 1, output.at[kAxes - 1], k, true, last);
      const uint64_t index = last - grid.lower[kAxes - 1];
      p.map.table[item * line_taps + k] =
          present && index < uint64_t(grid.extent[kAxes - 1]) ? find(p.hash, line_key + index) : kNoRow;
    }
  });
}

// Sorting by these keys puts rows with the same taps in one tile. In Gray-code order, adjacent patterns differ by
// one tap. Inverted, the fullest tiles come first, and rows past the count stay last.
TENON_DEVICE void make_sort_keys(const MapParams& p) {
  const uint32_t count = *p.map.count;
  for_each_item(p.map.rows, [&](int64_t row) {
    uint32_t rank = 0;
#pragma unroll
    for (uint32_t i = 0; i < SORT_TAPS; ++i) {
      if (i < p.sort_tap_count && row < count)
        rank = rank << 1 | (rank & 1) ^ (__ldg(p.map.table + row * p.map.taps + p.sort_taps[i]) >= 0);
    }
    p.sort_keys[row] = ~rank;
  });
}

}  // namespace tenon

using namespace tenon;

// Enters the sites of `input` in the table, and reports those that are outside or duplicated.
TENON_KERNEL(sparse_index, MapParams) {
  for_each_item(count_of(p.input), [&](int64_t row) {
    const Site site = load_site(p.input, row);
    const uint64_t key = checked_key(p.input, row, site);
    const uint32_t other = key == kNoKey ? kNoRow : insert(p.hash, key, row);
    if (other != kNoRow) report(p.input, FAULT_DUPLICATE, row, other, site);
  });
}

TENON_KERNEL(sparse_sites_claim, MapParams) {
  for_each_item(p.compaction.items, [&](int64_t item) {
    const Claim claim(p, item, true);
    if (claim.key != kNoKey) insert(p.hash, claim.key, claim.row);
  });
}

TENON_KERNEL(sparse_sites_mark, MapParams) {
  mark(p.compaction, [&](int64_t item) {
    const Claim claim(p, item, false);
    return find(p.hash, claim.key) == claim.row;
  });
}

TENON_KERNEL(sparse_sites_list, MapParams) {
  close_list(p.output, for_each_marked(p.compaction, [&](int64_t item, bool won, int64_t rank) {
               if (won && rank < p.output.capacity) store_site(p.output, rank, Claim(p, item, false).site);
             }));
}

TENON_KERNEL(sparse_map_table, MapParams) { fill_table(p); }
TENON_KERNEL(sparse_map_sort_keys, MapParams) { make_sort_keys(p); }

TENON_KERNEL(sparse_neighbors, NeighborParams) {
  const int64_t entries = int64_t{clamped_count(p.map.count, p.map.rows)} * p.map.taps;
  for_each_item(int64_t{p.map.rows} * p.map.taps, [&](int64_t item) {
    const uint32_t entry = item < entries ? p.map.table[item] : kNoRow, tap = take(item, p.map.taps);
    *element<uint32_t>(p.table, item * p.table.strides[0] + tap * p.table.strides[1]) =
        entry < p.map.input_rows ? entry : kNoRow;
  });
}
