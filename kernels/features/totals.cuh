// Sums that a whole launch reports.
#pragma once

#include "common/scan.cuh"
#include "features_params.h"

namespace tenon {

// Adds every thread's value to `target`. Atomic additions to one address take turns, so a block makes only one. The
// block must meet between two calls of one type.
template <class T>
TENON_DEVICE void add_from_block(T* target, T value) {
  __shared__ T of_warp[kWarps];
  value = warp_sum(value);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  if (threadIdx.x > 0) return;
#pragma unroll
  for (uint32_t warp = 1; warp < kWarps; ++warp) value += of_warp[warp];
  if (value != 0) atomicAdd(target, value);
}

}  // namespace tenon
