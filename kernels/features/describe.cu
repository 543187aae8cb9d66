// What ALIKED's descriptor head reads of the feature map, which is never built. A warp makes one vector, and a lane
// four channels of it.
#include "common/epilogue.cuh"
#include "pyramid.cuh"

namespace tenon {

TENON_DEVICE float unit_factor(float squares) { return rsqrtf(fmaxf(warp_sum(squares), 1e-24f)); }

// This lane's part of the map's vector at a whole pixel: of length 1, or zeros outside the picture.
template <class T>
TENON_DEVICE Four map_at(const PyramidParams& p, float y, float x) {
  const uint32_t first = threadIdx.x % 32 * 4;
  const bool exists = y >= 0 && x >= 0 && y < p.frame.size[0] && x < p.frame.size[1] && first < LEVELS * p.channels;
  // Without a branch, the loads of several pixels overlap.
  Four values = enlarged<T>(p, first / p.channels % LEVELS, (exists ? uint32_t(y) : 0) + p.frame.origin[0],
                            (exists ? uint32_t(x) : 0) + p.frame.origin[1], first % p.channels);
  float squares = 0;
#pragma unroll
  for (float& value : values.at) value = exists ? value : 0, squares += value * value;
  const float factor = unit_factor(squares);
#pragma unroll
  for (float& value : values.at) value *= factor;
  return values;
}

// Stores `vector(keypoint, which)` for `each` vectors of every keypoint.
template <class T, class Body>
TENON_DEVICE void store_vectors(const DescribeParams& p, uint32_t each, Body vector) {
  for_each_item(int64_t{32} * p.detection->count * each, [&](int64_t item) {
    auto* const target = static_cast<Vector<T, 4>*>(p.vectors) + item / 32 * p.pyramid.channels;
    static_assert(LEVELS == 4);
    const uint32_t lane = take(item, 32), which = take(item, each);
    const Four values = vector(uint32_t(item), which);
    if (lane < p.pyramid.channels) target[lane] = narrow_all<T, 4>(values.at, 1);
  });
}

template <class T>
TENON_DEVICE void patches(const DescribeParams& p) {
  store_vectors<T>(p, 9, [&](uint32_t keypoint, uint32_t which) {
    const float* place = p.keypoints + 2 * keypoint;
    return map_at<T>(p.pyramid, floorf(place[1]) - 1 + which / 3, floorf(place[0]) - 1 + which % 3);
  });
}

// A keypoint's shifts are every sample's x, and then every sample's y.
template <class T>
TENON_DEVICE void samples(const DescribeParams& p) {
  store_vectors<T>(p, p.samples, [&](uint32_t keypoint, uint32_t which) {
    const float* shifts = element<float>(p.shifts, keypoint * p.shifts.strides[0] + which);
    const float x = p.keypoints[2 * keypoint] + shifts[0], y = p.keypoints[2 * keypoint + 1] + shifts[p.samples];
    Four corners[4], values;
#pragma unroll
    for (int i = 0; i < 4; ++i) corners[i] = map_at<T>(p.pyramid, floorf(y) + i / 2, floorf(x) + i % 2);
#pragma unroll
    for (int c = 0; c < 4; ++c)
      values.at[c] =
          blend(corners[0].at[c], corners[1].at[c], corners[2].at[c], corners[3].at[c], x - floorf(x), y - floorf(y));
    return values;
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
