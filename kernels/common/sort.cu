// A stable radix sort of 64-bit keys with 32-bit values, and a fill.
//
// A pass is two launches of the same shape. Each block counts the digits of `span` adjacent items, and then
// moves them to where the counts of all blocks say, most of which it reads summed by group.
// Thread d of a block looks after digit d.
#include "scan.cuh"

namespace tenon {

constexpr uint32_t kDigits = 1 << RADIX_BITS;
static_assert(kDigits == BLOCK_THREADS);

TENON_DEVICE uint32_t digit_of(const SortParams& p, uint64_t key) { return key >> p.shift & (kDigits - 1); }

TENON_DEVICE uint32_t span_end(const SortParams& p) {
  return min(uint64_t{p.items}, uint64_t{blockIdx.x + 1} * p.span);
}

TENON_DEVICE void count_digits(const SortParams& p) {
  __shared__ uint32_t counts[kDigits];
  counts[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll 4
  for (uint32_t i = blockIdx.x * p.span + threadIdx.x; i < span_end(p); i += BLOCK_THREADS)
    atomicAdd(counts + digit_of(p, __ldg(p.keys + i)), 1);
  __syncthreads();
  const uint32_t count = counts[threadIdx.x];
  p.histograms[blockIdx.x * kDigits + threadIdx.x] = count;
  if (count != 0) atomicAdd(p.group_histograms + blockIdx.x / SORT_GROUP * kDigits + threadIdx.x, count);
}

// Where this block's first item with digit threadIdx.x goes.
TENON_DEVICE uint32_t first_position(const SortParams& p) {
  const uint32_t own_group = blockIdx.x / SORT_GROUP;
  uint32_t before = 0, total = 0;
#pragma unroll
  for (uint32_t i = 0; i < SORT_GROUP; ++i) {
    const uint32_t of_group = i * SORT_GROUP < gridDim.x ? __ldg(p.group_histograms + i * kDigits + threadIdx.x) : 0;
    const uint32_t block = own_group * SORT_GROUP + i;
    total += of_group, before += i < own_group ? of_group : 0;
    before += block < blockIdx.x ? __ldg(p.histograms + block * kDigits + threadIdx.x) : 0;
  }
  return block_scan(total).before + before;
}

TENON_DEVICE uint32_t lanes_with_the_same(uint32_t digit, bool present) {
  uint32_t lanes = __ballot_sync(kAllLanes, present);
#pragma unroll
  for (int bit = 0; bit < RADIX_BITS; ++bit) {
    const uint32_t set = __ballot_sync(kAllLanes, digit >> bit & 1);
    lanes &= digit >> bit & 1 ? set : ~set;
  }
  return lanes;
}

TENON_DEVICE void move_items(const SortParams& p) {
  constexpr int kEach = SORT_ROUND / BLOCK_THREADS;
  __shared__ uint32_t starts[kWarps][kDigits];
  const uint32_t warp = threadIdx.x / 32, lane = threadIdx.x % 32, end = span_end(p);
  uint32_t next = 0;
  for (uint32_t round = blockIdx.x * p.span; round < end; round += SORT_ROUND) {
    const uint32_t first = round + warp * 32 * kEach + lane;
    uint64_t keys[kEach];
    uint32_t values[kEach], ranks[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const uint32_t item = min(first + 32 * i, end - 1);
      keys[i] = __ldg(p.keys + item), values[i] = p.values ? __ldg(p.values + item) : item;
    }
    if (round == blockIdx.x * p.span) next = first_position(p);
    __syncthreads();
#pragma unroll
    for (uint32_t w = 0; w < kWarps; ++w) starts[w][threadIdx.x] = 0;
    __syncthreads();

    // Each warp ranks its own items...
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const bool present = first + 32 * i < end;
      const uint32_t digit = digit_of(p, keys[i]), peers = lanes_with_the_same(digit, present);
      ranks[i] = starts[warp][digit] + __popc(peers & ((1u << lane) - 1));
      __syncwarp();
      if (present && peers >> lane == 1) starts[warp][digit] = ranks[i] + 1;
      __syncwarp();
    }
    __syncthreads();

    // ...and the warps' counts become their starting positions.
#pragma unroll
    for (uint32_t w = 0; w < kWarps; ++w) {
      const uint32_t count = starts[w][threadIdx.x];
      starts[w][threadIdx.x] = next, next += count;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const uint32_t position = starts[warp][digit_of(p, keys[i])] + ranks[i];
      if (first + 32 * i >= end) continue;
      p.sorted_values[position] = values[i];
      if (p.sorted_keys) p.sorted_keys[position] = keys[i];
    }
  }
}

}  // namespace tenon

TENON_KERNEL(sort_count, SortParams) { tenon::count_digits(p); }
TENON_KERNEL(sort_move, SortParams) { tenon::move_items(p); }

// An item is four words.
TENON_KERNEL(fill_words, FillParams) {
  tenon::for_each_item((p.count + 3) / 4, [&](int64_t item) {
    uint32_t* words = p.words + 4 * item;
    if (4 * item + 4 <= p.count && tenon::aligned_for<uint4>(words)) {
      *reinterpret_cast<uint4*>(words) = {p.value, p.value, p.value, p.value};
    } else {
      for (int i = 0; i < min(int64_t{4}, p.count - 4 * item); ++i) words[i] = p.value;
    }
  });
}
