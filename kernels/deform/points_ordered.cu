// The input's gradient from points in the deterministic mode: each pixel gathers its terms in a fixed order.
//
// A point belongs to the bin of its patch's first corner. Corners count from a patch's size above and left of the
// image, which is as far out as one can be and still reach it. Bins are numbered [image][row][column].
// 1. `bin` gives each point its bin, and a stable sort lists the points by that.
// 2. `find_starts` finds where each bin starts in the list.
// 3. `gather` walks, for each pixel, the few rows of bins whose points can reach it.
#include <climits>

#include "points.cuh"

namespace tenon {

TENON_DEVICE uint32_t bin_of(const PointBins& bins, uint32_t image, int64_t row, int64_t x) {
  return (image * bins.counts[0] + row) * bins.counts[1] + (x >> bins.shifts[1]);
}

// Points that reach no pixel, and the places of those that a short last piece lacks, go behind all the bins.
template <class T>
TENON_DEVICE void bin(const PointParams& p) {
  for_each_item(p.bins.points, [&](int64_t index) {
    uint32_t key = p.bins.total;
    if (index < p.batch * p.count) {
      const PointTap<T> corner(p, index, 0);
      const uint64_t y = corner.rows.first + p.patch[0], x = corner.columns.first + p.patch[1];
      if (y < p.size[0] + p.patch[0] && x < p.size[1] + p.patch[1])
        key = bin_of(p.bins, corner.image, y >> p.bins.shifts[0], x);
    }
    p.bins.keys[index] = key;
  });
}

TENON_DEVICE void find_starts(const PointBins& bins) {
  for_each_item(bins.total + int64_t{1}, [&](int64_t bin) {
    uint32_t start = 0;
    for (uint32_t end = bins.points; start < end;) {
      const uint32_t middle = (start + end) / 2;
      if (__ldg(bins.keys + middle) < bin) start = middle + 1;
      else end = middle;
    }
    bins.starts[bin] = start;
  });
}

// The one or two taps along an axis that have a pixel as a corner, or none. It is the first corner of tap `level`.
struct ReachingTaps {
  int level, first, last;

  TENON_DEVICE ReachingTaps(const PointParams& p, int axis, int64_t past_first_corner)
      : level(max(min(past_first_corner, int64_t{INT_MAX}), int64_t{-1})),
        first(max(level - (p.whole_bytes == 0), 0)),
        last(past_first_corner > p.patch[axis] ? -1 : min(level, int(p.patch[axis] - 1))) {}
};

// Adds what the `listed`-th point gives to a run.
template <class T>
TENON_DEVICE void add_point(const PointParams& p, const PixelRun& run, uint32_t listed, Sum<T> (&sums)[POINT_RUN]) {
  const PointTap<T> corner(p, run.at.image, __ldg(p.bins.order + listed) - run.at.image * p.count, 0, 0);
  const ReachingTaps rows(p, 0, run.at.y - corner.rows.first), columns(p, 1, run.at.x - corner.columns.first);
#pragma unroll 1
  for (int row = rows.first; row <= rows.last; ++row) {
#pragma unroll 1
    for (int column = columns.first; column <= columns.last; ++column) {
      const Sum<T> weight = corner.rows.weight(row != rows.level) * corner.columns.weight(column != columns.level);
      const T* incoming = &corner.output(p, run.channel) + row * p.output.strides[3] + column * p.output.strides[4];
#pragma unroll
      for (uint32_t i = 0; i < POINT_RUN; ++i, step_on(incoming, p.output.strides[2]))
        sums[i] += weight * (run.channel + i < p.channels ? widen(__ldg(incoming)) : 0);
    }
  }
}

// What some listed points give to one run.
template <class T>
TENON_DEVICE Vector<Sum<T>, POINT_RUN> sum_as_warp(const PointParams& p, int64_t index, uint32_t start, uint32_t end) {
  const auto run = PixelRun::numbered(p, index);
  Vector<Sum<T>, POINT_RUN> sums = {};
  for (uint32_t listed = start + threadIdx.x % 32; listed < end; listed += 32) add_point<T>(p, run, listed, sums.at);
  change_each<POINT_RUN>(sums.at, [](Sum<T> share) { return warp_sum(share); });
  return sums;
}

template <class T>
TENON_DEVICE void gather(const PointParams& p) {
  // Where points crowd, as padding does at the origin, a whole warp takes the list of each lane in turn.
  constexpr uint32_t kCrowd = 64;
  const PointBins& bins = p.bins;
  const int64_t runs = PixelRun::count(p), lane = threadIdx.x % 32;
  for_each_item((runs + 31) / 32 * 32, [&](int64_t index) {
    const auto run = PixelRun::numbered(p, min(index, runs - 1));
    const int64_t last_row = index < runs ? (run.at.y + p.patch[0]) >> bins.shifts[0] : -1;
    Sum<T> sums[POINT_RUN] = {};
    for (int64_t row = run.at.y >> bins.shifts[0]; __any_sync(kAllLanes, row <= last_row); ++row) {
      uint32_t start = 0, end = 0;
      if (row <= last_row) {
        start = __ldg(bins.starts + bin_of(bins, run.at.image, row, run.at.x));
        end = __ldg(bins.starts + bin_of(bins, run.at.image, row, run.at.x + p.patch[1]) + 1);
      }
      const bool crowded = end - start >= kCrowd;
      for (uint32_t listed = start; !crowded && listed < end; ++listed) add_point<T>(p, run, listed, sums);

      for (uint32_t lanes = __ballot_sync(kAllLanes, crowded); lanes != 0; lanes &= lanes - 1) {
        const int owner = __ffs(lanes) - 1;
        const auto totals = sum_as_warp<T>(p, index - lane + owner, __shfl_sync(kAllLanes, start, owner),
                                           __shfl_sync(kAllLanes, end, owner));
#pragma unroll
        for (uint32_t i = 0; i < POINT_RUN; ++i) sums[i] += lane == owner ? totals.at[i] : 0;
      }
    }
    if (index < runs) run.store<T>(p, p.grad_input, sums);
  });
}

}  // namespace tenon

TENON_KERNEL(deform_points_find_starts, PointParams) { tenon::find_starts(p.bins); }

#define TENON_ORDERED_POINTS(T) \
  TENON_POINT_STAGE(bin, T) TENON_RESIDENT_KERNEL(deform_points_gather_##T, PointParams, 3) { tenon::gather<T>(p); }
TENON_FOR_EACH_FLOAT(TENON_ORDERED_POINTS)
