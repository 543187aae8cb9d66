// Sums, means and maxima over runs of sorted keys or over neighbours.
#pragma once

#include "geometry.cuh"

namespace tenon {

// Whether `value` becomes the maximum of the `seen` values so far. NaN stays.
template <class Real>
TENON_DEVICE bool overtakes(Real total, Real value, int64_t seen) {
  return seen == 0 || !(total != total || total >= value);
}

// Takes `value` into `total`, which holds `seen` values so far.
template <class Real>
TENON_DEVICE Real reduce_step(int32_t reduction, Real total, Real value, int64_t seen) {
  if (reduction == REDUCE_MAX) return overtakes(total, value, seen) ? value : total;
  return seen == 0 ? value : total + value;
}

template <class Real>
TENON_DEVICE Real reduce_result(int32_t reduction, Real total, int64_t seen) {
  return seen == 0 ? 0 : reduction == REDUCE_MEAN ? total / seen : total;
}

// A bit for each of a row's 32 taps from `first` on, whose `entries` are given. Finding them first lets lanes on
// different rows load their neighbours together.
TENON_DEVICE uint32_t taps_present(const MapView& map, const int32_t* entries, uint32_t first) {
  uint32_t present = 0;
#pragma unroll 9
  for (uint32_t bit = 0; bit < min(32u, map.taps - first); ++bit)
    present |= uint32_t(uint32_t(__ldg(entries + bit)) < map.input_rows) << bit;
  return present;
}

// The first of `count` sorted keys that is not below `key`.
TENON_DEVICE uint32_t lower_bound(const uint64_t* keys, uint32_t count, uint64_t key, int64_t stride = 1) {
  uint32_t low = 0;
  while (low < count) {
    const uint32_t middle = low + (count - low) / 2;
    if (__ldg(keys + middle * stride) < key) low = middle + 1;
    else count = middle;
  }
  return low;
}

}  // namespace tenon
