// ALIKED's four levels. Enlarged with their corners aligned, and stacked, they would be the feature map.
#pragma once

#include "common/elements.cuh"
#include "features_params.h"

namespace tenon {

// A pixel of the padded picture in one level: the four pixels around it, and the weights of the later ones.
struct Surroundings {
  uint32_t pixels[4];
  float down, right;

  TENON_DEVICE Surroundings(const PyramidParams& p, int level, uint32_t y, uint32_t x) {
    const auto locate = [&](int axis, uint32_t index, uint32_t(&around)[2]) {
      const uint32_t last = (p.frame.padded[axis] >> p.shifts[level]) - 1;
      const Divisor& steps = p.steps[axis];
      around[0] = level == 0 ? index : index * last / steps, around[1] = min(around[0] + 1, last);
      return __fdividef(index * last - around[0] * steps.value, steps.value);
    };
    uint32_t rows[2], columns[2];
    down = locate(0, y, rows), right = locate(1, x, columns);
#pragma unroll
    for (int i = 0; i < 4; ++i) pixels[i] = rows[i / 2] * (p.frame.padded[1] >> p.shifts[level]) + columns[i % 2];
  }
};

TENON_DEVICE float blend(float a, float b, float c, float d, float right, float down) {
  const float above = a + right * (b - a), below = c + right * (d - c);
  return above + down * (below - above);
}

using Four = Vector<float, 4>;

// Four channels of one level, at a pixel of the padded picture.
template <class T>
TENON_DEVICE Four enlarged(const PyramidParams& p, int level, uint32_t y, uint32_t x, uint32_t channel) {
  const Surroundings around(p, level, y, x);
  Vector<T, 4> corners[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    corners[i] = load_four(static_cast<const T*>(p.levels[level]) + size_t{around.pixels[i]} * p.channels + channel);
  Four values;
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    const auto at = [&](int i) { return widen(corners[i].at[c]); };
    values.at[c] = level == 0 ? at(0) : blend(at(0), at(1), at(2), at(3), around.right, around.down);
  }
  return values;
}

}  // namespace tenon
