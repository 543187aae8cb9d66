// What the ways of spreading the samples' gradient share.
#pragma once

#include "backward_scales.cuh"
#include "common/epilogue.cuh"

namespace tenon {

TENON_DEVICE int64_t image_pixels(const BackwardParams& p) { return p.conv.input_size[0] * p.conv.input_size[1]; }

TENON_DEVICE int64_t plane_values(const BackwardParams& p) { return p.images * image_pixels(p) * p.spread.plane_pitch; }

// Where the pixel starts in the channel's plane.
TENON_DEVICE int64_t row_of(const BackwardParams& p, int64_t pixel, uint32_t channel) {
  return channel / p.spread.plane_channels * plane_values(p) + pixel * p.spread.plane_pitch;
}

// Among a pixel's sums in one plane.
TENON_DEVICE uint32_t place_of(const BackwardParams& p, uint32_t channel) {
  return p.spread.interleaved ? channel % 4 * (p.channels / 4) + channel / 4 : channel;
}

// Among a pixel's columns.
TENON_DEVICE uint32_t column_of(const BackwardParams& p, uint32_t tap, uint32_t channel) {
  return column_in_runs(p.spread.run_channels, p.weight.taps, tap, channel);
}

// Four channels as words. The compiler takes half types apart as soon as they are loaded, and waits for them there.
template <class T>
using Four = Vector<uint32_t, sizeof(T)>;
using Floats = Vector<float, 4>;

template <class T>
TENON_DEVICE Floats widen_four(Four<T> words) {
  if constexpr (sizeof(T) == 2) {
    const float2 low = unpack_pair<T>(words.at[0]), high = unpack_pair<T>(words.at[1]);
    return {{low.x, low.y, high.x, high.y}};
  } else {
    return bit_cast<Floats>(words);
  }
}

template <class T>
TENON_DEVICE Four<T>& four_columns(const BackwardParams& p, uint32_t pixel, uint32_t tap, uint32_t channel) {
  return *reinterpret_cast<Four<T>*>(static_cast<T*>(p.conv.columns) + size_t{pixel} * (p.channels * p.weight.taps) +
                                     column_of(p, tap, channel));
}

constexpr uint32_t kEnd = ~0u;

// A sample in the list of its cell, which is the square between its four corners.
template <class Real>
struct alignas(16) Link {
  uint32_t next;
  Real down, across, mask;
};

// Whether one instruction adds four floats. Otherwise the lanes of an addition should be adjacent in memory: L2 takes
// as long over a float as over its 32 bytes.
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
#define TENON_ADDS_FOURS

TENON_DEVICE void add_four(float* first, const float (&terms)[4]) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(first), "f"(terms[0]), "f"(terms[1]),
               "f"(terms[2]), "f"(terms[3]));
}
#endif

using PerCorner = Vector<float, 4>;

TENON_DEVICE PerCorner corner_weights(float down, float across, float mask) {
  const float upper = mask * (1 - down), lower = mask * down;
  return {{upper * (1 - across), upper * across, lower * (1 - across), lower * across}};
}

// Spreads four channels of a sample's gradient over its corners.
TENON_DEVICE void add_to_corners(float (&sums)[4][4], const Floats& gradient, const PerCorner& weights) {
#pragma unroll
  for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] += weights.at[i / 4] * gradient.at[i % 4];
}

template <class T>
TENON_DEVICE Four<T> blend_four(const Floats (&corners)[4], const PerCorner& weights) {
  float blended[4] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) blended[i % 4] += weights.at[i / 4] * corners[i / 4].at[i % 4];
  return bit_cast<Four<T>>(narrow_all<T, 4>(blended, 1));
}

TENON_DEVICE void add_corner_products(PerCorner& products, const Floats (&corners)[4], const Floats& gradient) {
#pragma unroll
  for (int i = 0; i < 16; ++i) products.at[i / 4] += gradient.at[i % 4] * corners[i / 4].at[i % 4];
}

// A launch's work is numbered [row][column][offset group][part], backwards, since the product's last columns are still
// in L2. Rows count across the piece's images.
struct SpreadItem {
  uint32_t row, column, group, part;

  TENON_DEVICE SpreadItem(const SpreadParams& p, uint32_t index) {
    part = index % p.parts, index = index / p.parts;
    group = index % p.offset_groups, index = index / p.offset_groups;
    column = index % p.columns, row = index / p.columns;
  }
};

// An unmasked sample's slope down and across, and its value, each times its gradient. `products` are the gradient times
// each corner.
template <class Real>
TENON_DEVICE Vector<Real, 4> slopes_of(const Vector<Real, 4>& products, Real down, Real across) {
  const Real* at = products.at;
  const Real upper = (1 - across) * at[0] + across * at[1], lower = (1 - across) * at[2] + across * at[3];
  return {{lower - upper, (1 - down) * (at[1] - at[0]) + down * (at[3] - at[2]), (1 - down) * upper + down * lower}};
}

template <class Real>
TENON_DEVICE Vector<Real, 4> across_team(uint32_t team, Vector<Real, 4> slopes) {
#pragma unroll
  for (uint32_t distance = 1; distance < 32 && distance < team; distance *= 2) {
#pragma unroll
    for (int i = 0; i < 3; ++i) slopes.at[i] += __shfl_xor_sync(kAllLanes, slopes.at[i], distance);
  }
  return slopes;
}

}  // namespace tenon
