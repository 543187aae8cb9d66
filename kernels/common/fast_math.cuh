// Functions for which a few instructions are as close as float32 needs.
#pragma once

#include "elements.cuh"

namespace tenon {

constexpr float kLog2E = 1.44269504f;
constexpr double kSeluScale = 1.0507009873554805, kSeluAlpha = 1.6732632423543772;

TENON_DEVICE float power_of_two(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

// Within 3e-7.
TENON_DEVICE float selu(float x) {
  constexpr float kScale = kSeluScale, kDepth = kScale * float(kSeluAlpha);
  return x < 0 ? fmaf(power_of_two(x * kLog2E), kDepth, -kDepth) : kScale * x;
}

template <int N>
TENON_DEVICE void apply_selu(float* values) {
  change_each<N>(values, [](float v) { return selu(v); });
}

// With the normal distribution's tail from Abramowitz and Stegun's 26.2.17, which is within 1e-7.
TENON_DEVICE float gelu(float x) {
  const float t = __fdividef(1, fmaf(fabsf(x), 0.2316419f, 1));
  const float series =
      t * (0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
  const float tail = series * 0.39894228f * power_of_two(x * x * (-kLog2E / 2));
  return x * (x < 0 ? tail : 1 - tail);
}

}  // namespace tenon
