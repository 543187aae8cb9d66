// Sums and running sums across a block.
#pragma once

#include "elements.cuh"

namespace tenon {

constexpr uint32_t kWarps = BLOCK_THREADS / 32;

template <class T, class Combine>
TENON_DEVICE T across_block(T value, Combine combine) {
  __shared__ T of_warp[kWarps];
  value = across_warp(value, combine);
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = of_warp[0];
#pragma unroll
  for (uint32_t warp = 1; warp < kWarps; ++warp) value = combine(value, of_warp[warp]);
  return value;
}

template <class T>
TENON_DEVICE T block_sum(T value) {
  return across_block(value, [](T a, T b) { return a + b; });
}

struct Scanned {
  uint32_t before;  // of the threads in front of this one
  uint32_t total;
};

// The block must meet between two calls.
TENON_DEVICE Scanned block_scan(uint32_t value) {
  __shared__ Vector<uint32_t, kWarps> of_warp;
  uint32_t running = value;
#pragma unroll
  for (uint32_t distance = 1; distance < 32; distance *= 2) {
    const uint32_t lower = __shfl_up_sync(kAllLanes, running, distance);
    if (threadIdx.x % 32 >= distance) running += lower;
  }
  if (threadIdx.x % 32 == 31) of_warp.at[threadIdx.x / 32] = running;
  __syncthreads();
  Scanned sums{running - value, 0};
#pragma unroll
  for (uint32_t warp = 0; warp < kWarps; ++warp)
    sums.before += warp < threadIdx.x / 32 ? of_warp.at[warp] : 0, sums.total += of_warp.at[warp];
  return sums;
}

}  // namespace tenon
