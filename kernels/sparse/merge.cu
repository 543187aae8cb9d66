// The sums of rows that share sites.
#include "geometry.cuh"
#include "reduce.cuh"

using namespace tenon;

// The lists are in the caller's memory, and may be damaged.
TENON_KERNEL(sparse_site_sums, MergeParams) {
  for_each_item(int64_t{p.site_count} * p.channels, [&](int64_t site) {
    const uint32_t channel = take(site, p.channels);
    const uint32_t first = site == 0 ? 0 : min(p.ends[site - 1], p.row_count);
    const uint32_t end = min(min(p.ends[site], p.row_count), first + p.most_rows);
    double sum = 0;
    for (uint32_t at = first; at < end; ++at)
      sum += load_any(p.rows, offset_in(p.rows, min(p.order[at], p.row_count - 1), channel));
    store_any(p.sums, offset_in(p.sums, site, channel), sum);
  });
}
