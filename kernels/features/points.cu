// The caller's points as LightGlue's layers carry them. The second axis of a launch is the side.
#include "totals.cuh"

namespace tenon {

enum Field { kDescriptors, kKeypoints, kScales, kOrientations };

// The first row of each field that is not finite is reported, as the complement of its number.
TENON_DEVICE float checked(const PointsParams& p, Field field, uint32_t row, uint32_t column = 0) {
  const AnyFloats& tensor = p.sides[blockIdx.y].fields[field];
  const int64_t offset = offset_in(tensor, row, column);
  const float value =
      tensor.bytes == 4 ? static_cast<const float*>(tensor.data)[offset] : float(load_any(tensor, offset));
  if (!isfinite(value)) atomicMax(&p.progress->bad_rows[blockIdx.y][field], ~row);
  return value;
}

// A warp for each point.
template <class T>
TENON_DEVICE void embed(const PointsParams& p) {
  const uint32_t side = blockIdx.y;
  float all_squares = 0;
  uint32_t non_zero_rows = 0;
  for_each_item(32 * p.sides[side].count, [&](int64_t item) {
    const uint32_t lane = item % 32, point = item / 32;
    const int64_t row = side * p.capacity + point;

    // 1. Copy the descriptor, padded with zeros, and add its length to the side's.
    float squares = 0;
    for (uint32_t column = lane; column < p.padded_width; column += 32) {
      const float value = column < p.width ? checked(p, kDescriptors, point, column) : 0;
      *element<T>(p.descriptors, row * p.descriptors.strides[0] + column) = narrow<T>(value);
      squares += value * value;
    }
    all_squares += squares, non_zero_rows += __any_sync(kAllLanes, squares > 0) && lane == 0;
    if (lane == 0) p.origins[row] = point;

    // 2. Turn the position into angles.
    const float* size = p.progress->image_sizes[side];
    float places[4] = {};
#pragma unroll
    for (int axis = 0; axis < 2; ++axis)
      places[axis] = (2 * checked(p, kKeypoints, point, axis) - size[axis]) / fmaxf(size[0], size[1]);
    if (p.coordinates == 4) places[2] = checked(p, kScales, point), places[3] = checked(p, kOrientations, point);
    for (uint32_t index = lane; index < p.angles; index += 32) {
      float angle = 0;
#pragma unroll
      for (int axis = 0; axis < 4; ++axis)
        angle += axis < p.coordinates ? p.frequencies[index * p.coordinates + axis] * places[axis] : 0;
      reinterpret_cast<float2*>(p.turns)[row * p.angles + index] = {cosf(angle), sinf(angle)};
    }
  });
  add_from_block(&p.progress->squares[side], all_squares);
  add_from_block(&p.progress->non_zero_rows[side], non_zero_rows);
}

}  // namespace tenon

// Starts a match. One block finds each side's size, where that is the extent of its keypoints.
TENON_KERNEL(features_survey, PointsParams) {
  using namespace tenon;
  __shared__ float of_warp[kWarps][4];
  const uint32_t side = blockIdx.y;
  // The largest x, y, -x and -y.
  float tops[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
  const bool is_given = p.sides[side].image_size[0] > 0;
#pragma unroll
  for (int i = 0; i < 4 && !is_given; ++i) {
    for (uint32_t point = threadIdx.x; point < p.sides[side].count; point += BLOCK_THREADS)
      tops[i] = fmaxf(tops[i], (i < 2 ? 1 : -1) * checked(p, kKeypoints, point, i % 2));
    tops[i] = across_warp(tops[i], [](float a, float b) { return fmaxf(a, b); });
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32][i] = tops[i];
  }
  __syncthreads();
  if (threadIdx.x > 0) return;
#pragma unroll
  for (int i = 0; i < 4 * kWarps && !is_given; ++i) tops[i % 4] = fmaxf(tops[i % 4], of_warp[i / 4][i % 4]);
#pragma unroll
  for (int axis = 0; axis < 2; ++axis)
    p.progress->image_sizes[side][axis] = is_given ? p.sides[side].image_size[axis] : 1 + tops[axis] + tops[2 + axis];
  p.progress->active[side] = p.sides[1 - side].count > 0 ? p.sides[side].count : 0;
  if (side == 0) p.progress->points = p.sides[0].count + p.sides[1].count, p.progress->threshold = p.threshold;
}

#define TENON_EMBED(T) \
  TENON_KERNEL(features_embed_##T, PointsParams) { tenon::embed<T>(p); }
TENON_EMBED(f16)
TENON_EMBED(f32)
