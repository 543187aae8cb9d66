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

// The rows that count in one of a side's own batch entries.
TENON_DEVICE uint32_t rows_of(const Side& side, int64_t entry) {
  return clamped_count(side.count ? side.count + entry * side.count_stride : nullptr, side.rows);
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

// An element of any float type, or a byte. It passes through float64 only if it must.
template <class Real>
TENON_DEVICE Real load_real(const AnyFloats& t, int64_t offset) {
  if (t.bytes == 4) return static_cast<const f32*>(t.data)[offset];
  if (t.bytes == 8) return static_cast<const f64*>(t.data)[offset];
  if (t.bytes == 1) return static_cast<const uint8_t*>(t.data)[offset];
  return t.bfloat ? widen(static_cast<const bf16*>(t.data)[offset]) : widen(static_cast<const f16*>(t.data)[offset]);
}

template <class Real>
TENON_DEVICE void store_real(const AnyFloats& t, int64_t offset, Real value) {
  if (t.bytes == sizeof(Real)) static_cast<Real*>(t.data)[offset] = value;
  else store_any(t, offset, value);
}

template <class Real>
using Four = Vector<Real, 4>;

// The one NaN that float32 arithmetic makes, so that all of them sort alike.
template <class Real>
TENON_DEVICE Real canonical(double distance) {
  if (distance == distance) return distance;
  return sizeof(Real) == 4 ? Real(__int_as_float(0x7fffffff)) : Real(__longlong_as_double(~0ull >> 1));
}

// Whether a sum of squares is far enough from the ends of the range for no term to be lost.
TENON_DEVICE bool is_safe(float sum) { return sum > 1e-25f && sum < 3e38f; }

template <class Real>
TENON_DEVICE Real cosine_distance(Real product) {
  return product > 1 ? 0 : product < -1 ? 2 : 1 - product;
}

__device__ __noinline__ void store_each(const AnyFloats& output, int64_t offset, int count, double a, double b,
                                        double c, double d) {
#pragma unroll 1
  for (int i = 0; i < min(count, 4); ++i)
    store_any(output, offset + i * output.strides[1], i == 0 ? a : i == 1 ? b : i == 2 ? c : d);
}

}  // namespace tenon
