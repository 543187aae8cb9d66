// Sums, means and maxima, and float tensors whose type is chosen at run time.
#pragma once

#include "geometry.cuh"

namespace tenon {

// Takes `value` into `total`, which holds `seen` values so far. NaN stays.
template <class Real>
TENON_DEVICE Real reduce_step(int32_t reduction, Real total, Real value, int64_t seen) {
  if (seen == 0) return value;
  if (reduction == REDUCE_MAX) return total != total || total >= value ? total : value;
  return total + value;
}

template <class Real>
TENON_DEVICE Real reduce_result(int32_t reduction, Real total, int64_t seen) {
  return seen == 0 ? 0 : reduction == REDUCE_MEAN ? total / seen : total;
}

TENON_DEVICE double load_any(const AnyFloats& t, int64_t offset) {
  if (t.bytes == 8) return static_cast<const f64*>(t.data)[offset];
  if (t.bytes == 4) return static_cast<const f32*>(t.data)[offset];
  return t.bfloat ? widen(static_cast<const bf16*>(t.data)[offset]) : widen(static_cast<const f16*>(t.data)[offset]);
}

TENON_DEVICE void store_any(const AnyFloats& t, int64_t offset, double value) {
  if (t.bytes == 8) static_cast<f64*>(t.data)[offset] = value;
  else if (t.bytes == 4) static_cast<f32*>(t.data)[offset] = value;
  else if (t.bfloat) static_cast<bf16*>(t.data)[offset] = narrow<bf16>(value);
  else static_cast<f16*>(t.data)[offset] = narrow<f16>(value);
}

TENON_DEVICE int64_t offset_in(const AnyFloats& t, int64_t i, int64_t j, int64_t k = 0) {
  return i * t.strides[0] + j * t.strides[1] + k * t.strides[2];
}

// The first of `count` sorted keys that is not below `key`.
TENON_DEVICE uint32_t lower_bound(const uint64_t* keys, uint32_t count, uint64_t key) {
  uint32_t low = 0;
  while (low < count) {
    const uint32_t middle = low + (count - low) / 2;
    if (__ldg(keys + middle) < key) low = middle + 1;
    else count = middle;
  }
  return low;
}

}  // namespace tenon
