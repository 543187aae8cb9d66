// What ALIKED's descriptor head reads of the feature map, which is never built. A warp makes one vector, and its lanes
// share the channels of each level.
#include "pyramid.cuh"

namespace tenon {

TENON_DEVICE float unit_factor(float squares) { return 1 / fmaxf(sqrtf(warp_sum(squares)), 1e-12f); }

// The map's vector at a whole pixel of the picture.
struct MapPixel {
  uint32_t y, x;
  // What gives it the length 1, or 0 outside the picture.
  float factor;

  template <class T>
  static TENON_DEVICE MapPixel at(const PyramidParams& p, float y, float x) {
    const bool inside = y >= 0 && x >= 0 && y < p.frame.size[0] && x < p.frame.size[1];
    if (!inside) return {0, 0, 0};
    MapPixel pixel{uint32_t(y) + p.frame.origin[0], uint32_t(x) + p.frame.origin[1], 1};
    float squares = 0;
#pragma unroll
    for (int level = 0; level < LEVELS; ++level) {
      for (uint32_t channel = threadIdx.x % 32; channel < p.channels; channel += 32) {
        const float value = pixel.value<T>(p, level, channel);
        squares += value * value;
      }
    }
    return pixel.factor = unit_factor(squares), pixel;
  }

  template <class T>
  TENON_DEVICE float value(const PyramidParams& p, int level, uint32_t channel) const {
    return factor * enlarged<T>(p, level, Surroundings(p, level, y, x), channel);
  }
};

// Calls `body(keypoint, which, store)` for `each` vectors of every keypoint. `store` takes a function of a level and a
// channel.
template <class T, class Body>
TENON_DEVICE void for_each_vector(const DescribeParams& p, uint32_t each, Body body) {
  for_each_item(int64_t{32} * p.detection->count * each, [&](int64_t item) {
    T* const vector = static_cast<T*>(p.vectors) + item / 32 * LEVELS * p.pyramid.channels;
    const uint32_t lane = take(item, 32), which = take(item, each);
    body(uint32_t(item), which, [&](auto value) {
#pragma unroll
      for (int level = 0; level < LEVELS; ++level) {
        for (uint32_t channel = lane; channel < p.pyramid.channels; channel += 32)
          vector[level * p.pyramid.channels + channel] = narrow<T>(value(level, channel));
      }
    });
  });
}

template <class T>
TENON_DEVICE void patches(const DescribeParams& p) {
  for_each_vector<T>(p, 9, [&](uint32_t keypoint, uint32_t which, auto store) {
    const float* place = p.keypoints + 2 * keypoint;
    const auto pixel = MapPixel::at<T>(p.pyramid, floorf(place[1]) - 1 + which / 3, floorf(place[0]) - 1 + which % 3);
    store([&](int level, uint32_t channel) { return pixel.template value<T>(p.pyramid, level, channel); });
  });
}

// A keypoint's shifts are every sample's x, and then every sample's y.
template <class T>
TENON_DEVICE void samples(const DescribeParams& p) {
  for_each_vector<T>(p, p.samples, [&](uint32_t keypoint, uint32_t which, auto store) {
    const float* shifts = element<float>(p.shifts, keypoint * p.shifts.strides[0] + which);
    const float x = p.keypoints[2 * keypoint] + shifts[0], y = p.keypoints[2 * keypoint + 1] + shifts[p.samples];
    MapPixel corners[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) corners[i] = MapPixel::at<T>(p.pyramid, floorf(y) + i / 2, floorf(x) + i % 2);
    store([&](int level, uint32_t channel) {
      const auto at = [&](int i) { return corners[i].template value<T>(p.pyramid, level, channel); };
      return blend(at(0), at(1), at(2), at(3), x - floorf(x), y - floorf(y));
    });
  });
}

}  // namespace tenon

#define TENON_DESCRIBE(T)                                                      \
  TENON_KERNEL(features_patches_##T, DescribeParams) { tenon::patches<T>(p); } \
  TENON_KERNEL(features_samples_##T, DescribeParams) { tenon::samples<T>(p); }
TENON_DESCRIBE(f16)
TENON_DESCRIBE(f32)

// Gives the finished descriptors, which are float32, the length 1.
TENON_KERNEL(features_normalise, DescribeParams) {
  const uint32_t width = LEVELS * p.pyramid.channels;
  tenon::for_each_item(int64_t{32} * p.detection->count, [&](int64_t item) {
    float* const vector = static_cast<float*>(p.vectors) + item / 32 * width;
    float squares = 0;
    for (uint32_t channel = item % 32; channel < width; channel += 32) squares += vector[channel] * vector[channel];
    if (!isfinite(squares)) p.detection->has_overflowed = 1;
    const float factor = tenon::unit_factor(squares);
    for (uint32_t channel = item % 32; channel < width; channel += 32) vector[channel] *= factor;
  });
}
