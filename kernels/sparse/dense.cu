// Conversions between sparse and dense tensors, and pooling over whole samples.
#include "compact.cuh"
#include "reduce.cuh"

namespace tenon {

TENON_DEVICE int64_t cell_offset(const DenseParams& p, const Site& site, int64_t channel) {
  int64_t offset = offset_in(p.dense, site.batch, channel);
#pragma unroll
  for (int axis = 0; axis < kAxes; ++axis) offset += site.at[axis] * p.dense.strides[2 + axis];
  return offset;
}

// The sorted rows of one sample are [x, y).
TENON_DEVICE uint2 sample_rows(const GlobalPoolParams& p, uint64_t sample) {
  return {lower_bound(p.sorted_keys, p.sites.capacity, sample),
          lower_bound(p.sorted_keys, p.sites.capacity, sample + 1)};
}

// Its parts are of equal length, so any empty ones come last.
TENON_DEVICE int64_t part_length(const GlobalPoolParams& p, uint2 rows) {
  return (rows.y - rows.x + p.parts - 1) / p.parts;
}

}  // namespace tenon

using namespace tenon;

// For a dense tensor with gaps; any other is cleared as one run of words.
TENON_KERNEL(sparse_dense_clear, DenseParams) {
  for_each_item(p.compaction.items * p.channels, [&](int64_t item) {
    store_any(p.dense, cell_offset(p, site_of(p.sites.grid, item % p.compaction.items), item / p.compaction.items), 0);
  });
}

TENON_KERNEL(sparse_dense_scatter, DenseParams) {
  for_each_item(count_of(p.sites) * p.channels, [&](int64_t item) {
    const int64_t row = item / p.channels, channel = item % p.channels;
    const Site site = load_site(p.sites, row);
    if (key_of(p.sites.grid, site) != kNoKey)
      store_any(p.dense, cell_offset(p, site, channel), load_any(p.features, offset_in(p.features, row, channel)));
  });
}

TENON_KERNEL(sparse_dense_gather, DenseParams) {
  const uint32_t count = count_of(p.sites);
  for_each_item(p.sites.capacity * p.channels, [&](int64_t item) {
    const int64_t row = item / p.channels, channel = item % p.channels;
    const Site site = row < count ? load_site(p.sites, row) : Site{};
    const bool present = row < count && checked_key(p.sites, row, site) != kNoKey;
    store_any(p.features, offset_in(p.features, row, channel),
              present ? load_any(p.dense, cell_offset(p, site, channel)) : 0);
  });
}

TENON_KERNEL(sparse_dense_mark, DenseParams) {
  mark(p.compaction, [&](int64_t key) {
    const Site site = site_of(p.sites.grid, key);
    int64_t channel = 0;
    while (channel < p.channels && load_any(p.dense, cell_offset(p, site, channel)) == 0) ++channel;
    return channel < p.channels;
  });
}

TENON_KERNEL(sparse_dense_list, DenseParams) {
  close_list(p.sites, for_each_marked(p.compaction, [&](int64_t key, bool active, int64_t rank) {
               if (active && rank < p.sites.capacity) store_site(p.sites, rank, site_of(p.sites.grid, key));
             }));
}

TENON_KERNEL(sparse_global_keys, GlobalPoolParams) {
  const uint32_t count = count_of(p.sites);
  for_each_item(p.sites.capacity, [&](int64_t row) {
    const Site site = row < count ? load_site(p.sites, row) : Site{};
    p.keys[row] = row < count && checked_key(p.sites, row, site) != kNoKey ? site.batch : p.sites.grid.batch_size;
  });
}

TENON_KERNEL(sparse_global_parts, GlobalPoolParams) {
  for_each_item(p.sites.grid.batch_size * p.parts * p.channels, [&](int64_t item) {
    const uint2 rows = sample_rows(p, item / p.channels / p.parts);
    const int64_t length = part_length(p, rows), first = rows.x + item / p.channels % p.parts * length;
    double total = 0;
    for (int64_t at = first; at < min(first + length, int64_t{rows.y}); ++at) {
      total =
          reduce_step(p.reduction, total,
                      load_any(p.features, offset_in(p.features, p.sorted_rows[at], item % p.channels)), at - first);
    }
    p.partial[item] = total;
  });
}

TENON_KERNEL(sparse_global_merge, GlobalPoolParams) {
  for_each_item(p.sites.grid.batch_size * p.channels, [&](int64_t item) {
    const int64_t sample = item / p.channels, channel = item % p.channels;
    const uint2 rows = sample_rows(p, sample);
    const int64_t length = part_length(p, rows);
    double total = 0;
    for (int64_t part = 0; part * length < rows.y - rows.x; ++part) {
      total = reduce_step(p.reduction, total, p.partial[(sample * p.parts + part) * p.channels + channel], part);
    }
    store_any(p.output, offset_in(p.output, sample, channel), reduce_result(p.reduction, total, rows.y - rows.x));
  });
}
