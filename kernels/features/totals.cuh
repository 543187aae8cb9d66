// Sums that a whole launch reports.
#pragma once

#include "common/scan.cuh"
#include "features_params.h"

namespace tenon {

// Adds every thread's value to `target`. Atomic additions to one address take turns, so a block makes only one.
template <class T>
TENON_DEVICE void add_from_block(T* target, T value) {
  value = block_sum(value);
  if (threadIdx.x == 0 && value != 0) atomicAdd(target, value);
}

}  // namespace tenon
