// A key is a distance's bits, which order like the distance with NaN last.
#pragma once

#include <type_traits>

#include "batch.cuh"

namespace tenon {

template <class Real>
using Key = std::conditional_t<sizeof(Real) == 8, unsigned long long, uint32_t>;

template <class K>
constexpr K kNone = ~K{0};

template <class K>
TENON_DEVICE K warp_min(K key) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(K) == 4) return __reduce_min_sync(kAllLanes, key);
#endif
  return across_warp(key, [](K a, K b) { return min(a, b); });
}

template <class Real>
TENON_DEVICE double distance_of(Key<Real> key) {
  return key == kNone<Key<Real>> ? INFINITY : bit_cast<Real>(key);
}

TENON_DEVICE void store_index(const AnyFloats& target, int64_t offset, int64_t index) {
  if (target.bytes == 8) static_cast<int64_t*>(target.data)[offset] = index;
  else static_cast<int32_t*>(target.data)[offset] = index;
}

}  // namespace tenon
