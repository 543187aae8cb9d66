// Numbers the items that pass a test, in order, with two launches of the same shape and no atomics.
//
// Each block takes `span` adjacent items. The first launch stores a bit for each item and a total for each block;
// in the second, each block adds up the totals before its own.
#pragma once

#include "geometry.cuh"

namespace tenon {

constexpr int kWarps = BLOCK_THREADS / 32;

TENON_DEVICE int64_t block_sum(int64_t value) {
  __shared__ int64_t of_warp[kWarps];
  value = across_warp(value, [](int64_t a, int64_t b) { return a + b; });
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  int64_t sum = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) sum += of_warp[warp];
  return sum;
}

template <class Test>
TENON_DEVICE void mark(const Compaction& c, Test test) {
  int64_t passed = 0;
  for (int64_t round = blockIdx.x * c.span; round < min(c.items, (blockIdx.x + 1) * c.span); round += BLOCK_THREADS) {
    const int64_t item = round + threadIdx.x;
    const bool passes = item < c.items && test(item);
    const uint32_t bits = __ballot_sync(kAllLanes, passes);
    if (threadIdx.x % 32 == 0) c.marks[item / 32] = bits;
    passed += passes;
  }
  passed = block_sum(passed);
  if (threadIdx.x == 0) c.totals[blockIdx.x] = passed;
}

// Calls visit(item, passed, how many passed before it) for each item, and returns how many passed in all.
template <class Visit>
TENON_DEVICE int64_t for_each_marked(const Compaction& c, Visit visit) {
  int64_t before = 0, total = 0;
  for (uint32_t block = threadIdx.x; block < gridDim.x; block += BLOCK_THREADS) {
    total += c.totals[block];
    before += block < blockIdx.x ? c.totals[block] : 0;
  }
  before = block_sum(before), total = block_sum(total);
  for (int64_t round = blockIdx.x * c.span; round < min(c.items, (blockIdx.x + 1) * c.span); round += BLOCK_THREADS) {
    int64_t rank = 0;
    bool passed = false;
#pragma unroll
    for (uint32_t warp = 0; warp < kWarps; ++warp) {
      const uint32_t bits = __ldg(c.marks + round / 32 + warp), lane = threadIdx.x % 32;
      if (warp == threadIdx.x / 32) rank = before + __popc(bits & ((1u << lane) - 1)), passed = bits >> lane & 1;
      before += __popc(bits);
    }
    if (round + threadIdx.x < c.items) visit(round + threadIdx.x, passed, rank);
  }
  return total;
}

// Stores the count of a list that `found` sites were meant for, and zeroes the rows past it.
TENON_DEVICE void close_list(const SiteList& list, int64_t found) {
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    *list.count = min(found, int64_t{list.capacity});
    if (found > list.capacity) report(list, FAULT_CAPACITY, found, list.capacity);
  }
  for_each_item(list.capacity - found, [&](int64_t extra) { store_site(list, found + extra, {}); });
}

}  // namespace tenon
