// What the ways of spreading the samples' gradient share.
#pragma once

#include "common/epilogue.cuh"
#include "positions.cuh"

namespace tenon {

TENON_DEVICE int64_t image_pixels(const BackwardParams& p) { return p.conv.input_size[0] * p.conv.input_size[1]; }

// Among a pixel's sums.
TENON_DEVICE uint32_t place_of(const BackwardParams& p, uint32_t channel) {
  return p.interleaved ? channel % 4 * (p.channels / 4) + channel / 4 : channel;
}

// Among a pixel's columns.
TENON_DEVICE uint32_t column_of(const BackwardParams& p, uint32_t tap, uint32_t channel) {
  return channel + (channel / p.band_channels * (p.weight.taps - 1) + tap) * p.band_channels.value;
}

template <class T>
TENON_DEVICE Vector<T, 4>& four_columns(const BackwardParams& p, uint32_t pixel, uint32_t tap, uint32_t channel) {
  return *reinterpret_cast<Vector<T, 4>*>(static_cast<T*>(p.conv.columns) +
                                          size_t{pixel} * (p.channels * p.weight.taps) + column_of(p, tap, channel));
}

TENON_DEVICE void add_four(const BackwardParams& p, int64_t row, uint32_t channel, const float (&terms)[4]) {
  float* sums = static_cast<float*>(p.sums) + row;
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums + channel), "f"(terms[0]), "f"(terms[1]),
               "f"(terms[2]), "f"(terms[3]));
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) atomicAdd(sums + place_of(p, channel + i), terms[i]);
#endif
}

// An unmasked sample's slope down and across, and its value, each times its gradient and summed over a team's
// channels. `products` are this lane's gradient times each corner.
template <class Real>
TENON_DEVICE Vector<Real, 4> team_slopes(const BackwardParams& p, const Real (&products)[4], Real down, Real across,
                                         uint32_t lanes) {
  const Real upper = (1 - across) * products[0] + across * products[1],
             lower = (1 - across) * products[2] + across * products[3];
  Vector<Real, 4> slopes{{lower - upper, (1 - down) * (products[1] - products[0]) + down * (products[3] - products[2]),
                          (1 - down) * upper + down * lower}};
  for (uint32_t distance = p.team / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (int i = 0; i < 3; ++i) slopes.at[i] += __shfl_xor_sync(lanes, slopes.at[i], distance);
  }
  return slopes;
}

template <class T>
TENON_DEVICE void store_slopes(const BackwardParams& p, const Position& at, uint32_t shift, Sum<T> mask,
                               const Vector<Sum<T>, 4>& slopes) {
  for (int i = 0; i < 2 && p.grad_offset.data; ++i)
    store_mixed<T>(p.grad_offset, at.in(p.grad_offset, 2 * shift + i), mask * slopes.at[i]);
  if (p.grad_mask.data) store_mixed<T>(p.grad_mask, at.in(p.grad_mask, shift), slopes.at[2]);
}

}  // namespace tenon
