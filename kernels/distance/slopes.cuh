// What one pair adds to the gradient of a row.
#pragma once

#include "batch.cuh"

namespace tenon {

enum class Slope { linear, sign, largest, power };

// A linear slope's distance is 1 unless the metric is Euclidean.
template <Slope kSlope, class Real>
TENON_DEVICE Real weight_of(const GradientParams& p, Real incoming, Real distance) {
  if constexpr (kSlope == Slope::linear)
    return distance == 0 ? 0 : incoming * (p.metric == METRIC_SQUARED ? 2 : 1) / distance;
  else if constexpr (kSlope == Slope::sign) return p.metric == METRIC_NON_ZERO ? 0 : incoming;
  else return distance == 0 ? 0 : distance != distance ? distance : incoming;
}

// One instruction, where CUDA 12 spends two on `copysign` alone.
TENON_DEVICE float times_sign(float value, float sign) {
  return __uint_as_float(__float_as_uint(value) ^ (__float_as_uint(sign) & 0x80000000u));
}

TENON_DEVICE double times_sign(double value, double sign) { return value * copysign(1.0, sign); }

template <Slope kSlope, class Real>
TENON_DEVICE void add_slope(const GradientParams& p, Real& sum, Real weight, Real distance, Real t) {
  if constexpr (kSlope == Slope::linear) {
    sum += weight * t;
  } else if constexpr (kSlope == Slope::power) {
    if (t != 0 && weight != 0) sum += weight * copysign(pow(fabs(t) / distance, Real(p.p - 1)), t);
  } else if (kSlope == Slope::sign ? t != 0 : !(fabs(t) < distance)) {
    sum += times_sign(weight, t);
  }
}

}  // namespace tenon
