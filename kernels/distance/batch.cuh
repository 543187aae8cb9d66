// Batch offsets and warp reductions.
#pragma once

#include "common/instructions.cuh"
#include "distance_params.h"

namespace tenon {

// Where a batch entry is in each of three arrays.
struct Offsets {
  int64_t at[3] = {};

  TENON_DEVICE Offsets(const BatchAxes& axes, int64_t index) {
#pragma unroll 1
    for (int axis = axes.rank - 1; axis >= 0; index /= axes.sizes[axis--]) {
#pragma unroll
      for (int array = 0; array < 3; ++array) at[array] += index % axes.sizes[axis] * axes.strides[axis][array];
    }
  }
};

// Takes `divisor` off the low end of an index, without a 64-bit division where a 32-bit one will do.
TENON_DEVICE uint32_t take(int64_t& index, uint32_t divisor) {
  const int64_t before = index;
  index = index >> 32 ? index / divisor : uint32_t(index) / divisor;
  return before - index * divisor;
}

// NaN wins.
template <class Real>
TENON_DEVICE Real larger(Real a, Real b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kSame<Real, float>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return a != a || a > b ? a : b;
}

template <class T, class Combine>
TENON_DEVICE T across_warp(T value, Combine combine) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

TENON_DEVICE double warp_sum(double value) {
  return across_warp(value, [](double a, double b) { return a + b; });
}

}  // namespace tenon
