// A warp's share of a sum of outer products: 32 outputs by kColumns channels, from rows that are staged in shared
// memory as [row][kPitch]. Float32 splits its operands as product.cuh does.
#pragma once

#include "tile.cuh"

namespace tenon {

template <class Math, int kColumns, int kPitch>
class OuterProduct {
 public:
  using T = Element<Math>;
  // The rows that one `add` takes.
  static constexpr int kDepth = 32 / sizeof(T);
  static constexpr int kSums = kColumns;

  // Where this lane's sum i is. Sums 2j and 2j + 1 are adjacent channels.
  static TENON_DEVICE uint32_t output_of(int i) { return i / (kSums / 2) * 16 + i / 2 % 2 * 8 + threadIdx.x % 32 / 4; }
  static TENON_DEVICE uint32_t channel_of(int i) { return i % (kSums / 2) / 4 * 8 + 2 * quad_lane() + i % 2; }

  TENON_DEVICE void add(const T* outputs, const T* channels) {
    if constexpr (!kOnTensorCores<Math>) add_plainly(outputs, channels);
    else if constexpr (sizeof(T) == 2) add_halves(outputs, channels);
    else add_words(outputs, channels);
  }

  // Tensor cores truncate as they add, so float32 moves its sums out of them often.
  TENON_DEVICE void carry() {
#pragma unroll
    for (int i = 0; i < kSums && kSame<Math, f32>; ++i) carried_[i] += sums_[i], sums_[i] = 0;
  }

  TENON_DEVICE Sum<T> take_sum(int i) {
    const Sum<T> total = kSame<Math, f32> ? sums_[i] + carried_[i] : sums_[i];
    sums_[i] = carried_[i] = 0;
    return total;
  }

 private:
  TENON_DEVICE void add_plainly(const T* outputs, const T* channels) {
#pragma unroll 1
    for (int k = 0; k < kDepth * kPitch; k += kPitch) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums_[i] += widen(outputs[k + output_of(i)]) * widen(channels[k + channel_of(i)]);
    }
  }

  TENON_DEVICE void add_halves(const T* outputs, const T* channels) {
    const uint32_t row = threadIdx.x % 8, matrix = threadIdx.x % 32 / 8;
    Chunk a[2];
#pragma unroll
    for (int m = 0; m < 2; ++m)
      a[m] = load_transposed(outputs + (matrix / 2 * 8 + row) * kPitch + 16 * m + matrix % 2 * 8);
#pragma unroll
    for (int n = 0; n < kColumns; n += 16) {
      const Chunk b = load_transposed(channels + (matrix % 2 * 8 + row) * kPitch + n + matrix / 2 * 8);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        mma<Math>(sums_ + i / 2 * (kSums / 2) + n / 2 + i % 2 * 4, a[i / 2].at, b.at[i % 2 * 2], b.at[i % 2 * 2 + 1]);
    }
  }

  TENON_DEVICE void add_words(const float* outputs, const float* channels) {
    const uint32_t first = quad_lane() * kPitch + threadIdx.x % 32 / 4;
    uint32_t a[2][4], a_rest[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float value = outputs[first + i / 2 % 2 * 4 * kPitch + i / 4 * 16 + i % 2 * 8];
      const OperandWord word = operand_word<Math, Factor::rows>(__float_as_uint(value));
      a[i / 4][i % 4] = word.main, a_rest[i / 4][i % 4] = word.rest;
    }
#pragma unroll
    for (int n = 0; n < kColumns; n += 8) {
      uint32_t b[2], b_rest[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const OperandWord word =
            operand_word<Math, kUnpacked<Math, Factor::weights>>(__float_as_uint(channels[first + 4 * i * kPitch + n]));
        b[i] = word.main, b_rest[i] = word.rest;
      }
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        if constexpr (kSame<Math, f32>) mma<bf16>(sums_ + m * (kSums / 2) + n / 2, a_rest[m], b_rest[0], b_rest[1]);
        mma<tf32>(sums_ + m * (kSums / 2) + n / 2, a[m], b[0], b[1]);
      }
    }
  }

  Sum<T> sums_[kSums] = {}, carried_[kSums] = {};
};

}  // namespace tenon
