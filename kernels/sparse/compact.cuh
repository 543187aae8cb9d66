// Numbers the items that pass a test, in order, with two launches of the same shape and no atomics.
//
// Each block takes `span` adjacent items. The first launch stores a bit for each item and a total for each block;
// in the second, each block adds up the totals before its own.
#pragma once

#include "common/scan.cuh"
#include "geometry.cuh"

namespace tenon {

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

// In the place of `mark`, for marks that were set in another way.
TENON_DEVICE void count_marks(const Compaction& c) {
  const int64_t end = min(c.items, (blockIdx.x + 1) * c.span);
  uint32_t passed = 0;
  for (int64_t item = blockIdx.x * c.span + 32 * threadIdx.x; item < end; item += 32 * BLOCK_THREADS)
    passed += __popc(c.marks[item / 32]);
  passed = block_scan(passed).total;
  if (threadIdx.x == 0) c.totals[blockIdx.x] = passed;
}

// The marks of up to 32 items for each thread.
struct MarkedBatch {
  uint32_t words[BLOCK_THREADS];
  uint32_t starts[BLOCK_THREADS];  // how many of the batch's items passed before each word
};

// Calls visit(batch, its first item, its items, how many of them passed, how many passed before) for each batch of this
// block, and returns how many passed in all.
template <class Visit>
TENON_DEVICE int64_t for_each_batch(const Compaction& c, Visit visit) {
  __shared__ MarkedBatch batch;
  int64_t before = 0, total = 0;
#pragma unroll 4
  for (uint32_t block = threadIdx.x; block < gridDim.x; block += BLOCK_THREADS) {
    const uint32_t passed = __ldg(c.totals + block);
    total += passed, before += block < blockIdx.x ? passed : 0;
  }
  before = block_sum(before), total = block_sum(total);
  const int64_t end = min(c.items, (blockIdx.x + 1) * c.span);
  for (int64_t first = blockIdx.x * c.span; first < end; first += 32 * BLOCK_THREADS) {
    const uint32_t items = min(end - first, int64_t{32 * BLOCK_THREADS});
    const uint32_t word = 32 * threadIdx.x < items ? __ldg(c.marks + first / 32 + threadIdx.x) : 0;
    const Scanned scanned = block_scan(__popc(word));
    batch.words[threadIdx.x] = word, batch.starts[threadIdx.x] = scanned.before;
    __syncthreads();
    visit(batch, first, items, scanned.total, before);
    before += scanned.total;
  }
  return total;
}

// Calls visit(item, passed, how many passed before it) for each item, and returns how many passed in all.
template <class Visit>
TENON_DEVICE int64_t for_each_marked(const Compaction& c, Visit visit) {
  return for_each_batch(c, [&](const MarkedBatch& batch, int64_t first, uint32_t items, uint32_t, int64_t before) {
    for (uint32_t i = threadIdx.x; i < items; i += BLOCK_THREADS) {
      const uint32_t word = batch.words[i / 32], lane = threadIdx.x % 32;
      visit(first + i, bool(word >> lane & 1), before + batch.starts[i / 32] + __popc(word & ((1u << lane) - 1)));
    }
  });
}

// Calls visit(item, how many passed before it) for each item that passed, with no lane idle for the others.
template <class Visit>
TENON_DEVICE int64_t for_each_passed(const Compaction& c, Visit visit) {
  return for_each_batch(c, [&](const MarkedBatch& batch, int64_t first, uint32_t, uint32_t passed, int64_t before) {
    for (uint32_t rank = threadIdx.x; rank < passed; rank += BLOCK_THREADS) {
      uint32_t index = 0;
#pragma unroll
      for (uint32_t step = BLOCK_THREADS / 2; step > 0; step /= 2)
        index += batch.starts[index + step] <= rank ? step : 0;
      visit(first + 32 * index + __fns(batch.words[index], 0, rank - batch.starts[index] + 1), before + rank);
    }
  });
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
