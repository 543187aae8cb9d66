// Sums, means and maxima over runs of sorted keys or over neighbours.
#pragma once

#include "geometry.cuh"

namespace tenon {

// Takes `value` into `total`, which holds `seen` values so far. NaN stays.
template <class Real>
TENON_DEVICE Real reduce_step(int32_t reduction, Real total, Real value, int64_t seen) {
  if (seen == 0) return value;
  if (reduction == REDUCE_MAX) return total != total || total >= value ? total : value;
  return total + value;
}

template <class Real>
TENON_DEVICE Real reduce_result(int32_t reduction, Real total, int64_t seen) {
  return seen == 0 ? 0 : reduction == REDUCE_MEAN ? total / seen : total;
}

// The first of `count` sorted keys that is not below `key`.
TENON_DEVICE uint32_t lower_bound(const uint64_t* keys, uint32_t count, uint64_t key) {
  uint32_t low = 0;
  while (low < count) {
    const uint32_t middle = low + (count - low) / 2;
    if (__ldg(keys + middle) < key) low = middle + 1;
    else count = middle;
  }
  return low;
}

}  // namespace tenon
