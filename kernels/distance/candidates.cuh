// What a warp keeps of the points that it meets for one query. Each lane offers one at a time, in any order.
//
// A keeper has `worst`, which a point must come before to be wanted, and `offer`. Both are the same across the warp.
#pragma once

#include "keys.cuh"

namespace tenon {

constexpr uint32_t kAbsent = ~0u;

// Nearer comes first, and then the lower number.
template <class K>
struct Found {
  K key = kNone<K>;
  uint32_t number = kAbsent;

  TENON_DEVICE bool operator<(const Found& other) const {
    return key < other.key || (key == other.key && number < other.number);
  }

  TENON_DEVICE Found first_in_warp() const {
    const K least = warp_min(key);
    return {least, warp_min(key == least ? number : kAbsent)};
  }

  TENON_DEVICE Found of_lane(uint32_t lane) const {
    return {__shfl_sync(kAllLanes, key, lane), __shfl_sync(kAllLanes, number, lane)};
  }
};

// The first k, for k up to 32. Lane i holds the i-th.
template <class K>
class ShortList {
 public:
  Found<K> worst;

  TENON_DEVICE ShortList(const SearchParams& p, Found<K> limit) : worst(limit), k_(p.kept) {}

  TENON_DEVICE void offer(Found<K> candidate) {
    const uint32_t lane = threadIdx.x % 32;
    while (__any_sync(kAllLanes, candidate < worst)) {
      const Found<K> best = candidate.first_in_warp(), previous = own_.of_lane(max(lane, 1) - 1);
      if (candidate.number == best.number) candidate = {};
      if (best < own_) own_ = lane > 0 && best < previous ? previous : best;
      const Found<K> last = own_.of_lane(k_ - 1);
      if (last < worst) worst = last;
    }
  }

  TENON_DEVICE void settle() {}

  // For a place that is this lane's, modulo 32.
  TENON_DEVICE Found<K> at(int64_t place) const { return place < k_ ? own_ : Found<K>{}; }

 private:
  uint32_t k_;
  Found<K> own_;
};

// Points in memory, in the order of their arrival until they are sorted.
template <class K, class Number>
struct Heap {
  K* keys;
  Number* numbers;
  uint64_t count = 0;

  TENON_DEVICE void append(bool wanted, K key, Number number) {
    const uint32_t lanes = __ballot_sync(kAllLanes, wanted);
    const uint64_t place = count + __popc(lanes & ((1u << threadIdx.x % 32) - 1));
    if (wanted && keys) keys[place] = key, numbers[place] = number;
    count += __popc(lanes);
  }

  // A bitonic network whose comparisons all point one way, so that the places past the count need not exist.
  TENON_DEVICE void sort() {
    __syncwarp();
    for (uint64_t half = 1; half < count; half *= 2) {
      for (uint64_t stride = half; stride > 0; stride /= 2) {
        for (uint64_t pair = threadIdx.x % 32;; pair += 32) {
          const uint64_t low = pair + (pair & ~(stride - 1)),
                         high = stride == half ? low ^ (2 * half - 1) : low + stride;
          if (low >= count) break;
          if (high < count) order(low, high);
        }
        __syncwarp();
      }
    }
  }

 private:
  TENON_DEVICE void order(uint64_t low, uint64_t high) {
    const K a = keys[low], b = keys[high];
    const Number i = numbers[low], j = numbers[high];
    if (b < a || (b == a && j < i)) keys[low] = b, keys[high] = a, numbers[low] = j, numbers[high] = i;
  }
};

// The first k, for any k. They gather in the warp's own workspace, which is sorted and cut whenever it is full.
template <class K>
class LongList {
 public:
  Found<K> worst;

  TENON_DEVICE LongList(const SearchParams& p, Found<K> limit) : worst(limit), k_(p.kept), room_(p.room) {
    const uint64_t first = (uint64_t{blockIdx.x} * BLOCK_THREADS + threadIdx.x) / 32 * p.room;
    heap_ = {static_cast<K*>(p.list_keys) + first, p.list_numbers + first};
    // Other lanes may still be reading the list before.
    __syncwarp();
  }

  TENON_DEVICE void offer(Found<K> candidate) {
    heap_.append(candidate < worst, candidate.key, candidate.number);
    if (heap_.count + 32 > room_) settle();
  }

  TENON_DEVICE void settle() {
    heap_.sort();
    if (heap_.count >= k_) heap_.count = k_, worst = at(k_ - 1);
  }

  TENON_DEVICE Found<K> at(int64_t place) const {
    return place < heap_.count ? Found<K>{heap_.keys[place], heap_.numbers[place]} : Found<K>{};
  }

 private:
  uint32_t k_;
  uint64_t room_;
  Heap<K, uint32_t> heap_;
};

}  // namespace tenon
