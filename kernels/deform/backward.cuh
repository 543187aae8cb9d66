// What the ways of spreading the samples' gradient share.
#pragma once

#include "backward_scales.cuh"
#include "common/epilogue.cuh"

namespace tenon {

TENON_DEVICE int64_t image_pixels(const BackwardParams& p) { return p.conv.input_size[0] * p.conv.input_size[1]; }

TENON_DEVICE int64_t plane_values(const BackwardParams& p) {
  return p.images * image_pixels(p) * p.spread.plane_channels.value;
}

// Where the pixel starts in the channel's plane.
TENON_DEVICE int64_t row_of(const BackwardParams& p, int64_t pixel, uint32_t channel) {
  return channel / p.spread.plane_channels * plane_values(p) + pixel * p.spread.plane_channels.value;
}

// Among a pixel's sums in one plane.
TENON_DEVICE uint32_t place_of(const BackwardParams& p, uint32_t channel) {
  return p.spread.interleaved ? channel % 4 * (p.spread.plane_channels.value / 4) + channel / 4 : channel;
}

// Among a pixel's columns.
TENON_DEVICE uint32_t column_of(const BackwardParams& p, uint32_t tap, uint32_t channel) {
  return column_in_runs(p.spread.run_channels, p.weight.taps, tap, channel);
}

template <class T>
TENON_DEVICE Vector<T, 4>& four_columns(const BackwardParams& p, uint32_t pixel, uint32_t tap, uint32_t channel) {
  return *reinterpret_cast<Vector<T, 4>*>(static_cast<T*>(p.conv.columns) +
                                          size_t{pixel} * (p.channels * p.weight.taps) + column_of(p, tap, channel));
}

constexpr uint32_t kEnd = ~0u;

// A sample in the list of its cell, which is the square between its four corners.
template <class Real>
struct alignas(16) Link {
  uint32_t next;
  Real down, across, mask;
};

TENON_DEVICE void add_four(const BackwardParams& p, float* sums, uint32_t channel, const float (&terms)[4]) {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums + channel), "f"(terms[0]), "f"(terms[1]),
               "f"(terms[2]), "f"(terms[3]));
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) atomicAdd(sums + place_of(p, channel + i), terms[i]);
#endif
}

using PerCorner = Vector<float, 4>;

TENON_DEVICE PerCorner corner_weights(float down, float across, float mask) {
  const float upper = mask * (1 - down), lower = mask * down;
  return {{upper * (1 - across), upper * across, lower * (1 - across), lower * across}};
}

template <class T>
TENON_DEVICE void add_to_corners(float (&sums)[4][4], const Vector<T, 4>& gradient, const PerCorner& weights) {
#pragma unroll
  for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] += weights.at[i / 4] * widen(gradient.at[i % 4]);
}

template <class T>
TENON_DEVICE Vector<T, 4> blend_four(const Vector<T, 4> (&corners)[4], const PerCorner& weights) {
  float blended[4] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) blended[i % 4] += weights.at[i / 4] * widen(corners[i / 4].at[i % 4]);
  return narrow_all<T, 4>(blended, 1);
}

template <class T>
TENON_DEVICE PerCorner corner_products(const Vector<T, 4> (&corners)[4], const Vector<T, 4>& gradient) {
  PerCorner products = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) products.at[i / 4] += widen(gradient.at[i % 4]) * widen(corners[i / 4].at[i % 4]);
  return products;
}

// An unmasked sample's slope down and across, and its value, each times its gradient. `products` are the gradient times
// each corner.
template <class Real>
TENON_DEVICE Vector<Real, 4> slopes_of(const Vector<Real, 4>& products, Real down, Real across) {
  const Real* at = products.at;
  const Real upper = (1 - across) * at[0] + across * at[1], lower = (1 - across) * at[2] + across * at[3];
  return {{lower - upper, (1 - down) * (at[1] - at[0]) + down * (at[3] - at[2]), (1 - down) * upper + down * lower}};
}

template <class Real>
TENON_DEVICE Vector<Real, 4> across_team(const BackwardParams& p, Vector<Real, 4> slopes) {
#pragma unroll
  for (uint32_t distance = 1; distance < 32 && distance < p.spread.team; distance *= 2) {
#pragma unroll
    for (int i = 0; i < 3; ++i) slopes.at[i] += __shfl_xor_sync(kAllLanes, slopes.at[i], distance);
  }
  return slopes;
}

template <class T>
TENON_DEVICE void store_slopes(const BackwardParams& p, const Position& at, uint32_t shift, Sum<T> mask,
                               const Vector<Sum<T>, 4>& slopes) {
  const Sum<T> undo = gradient_scale<T>(p, at.image).undo;
  for (int i = 0; i < 2 && p.grad_offset.data; ++i)
    store_mixed<T>(p.grad_offset, at.in(p.grad_offset, 2 * shift + i), mask * (undo * slopes.at[i]));
  if (p.grad_mask.data) store_mixed<T>(p.grad_mask, at.in(p.grad_mask, shift), undo * slopes.at[2]);
}

}  // namespace tenon
