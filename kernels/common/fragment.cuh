// A warp's product of 16 rows by 16 columns, on any chip. Old ones do with shuffles what they have no instruction for.
//
// The operands are two chunks deep. Of the rows, lane 4g + t holds word t of each chunk of rows g and g + 8, in the
// order of mma.sync; of the columns, word t of each chunk of column g, and then of column g + 8. Its sum 4j + 2r + e is
// that of row g + 8r and column 8j + 2t + e.
#pragma once

#include "tile.cuh"

namespace tenon {

// The chunk that another lane names.
TENON_DEVICE const Chunk* named_by(uint32_t lane, const Chunk* own) {
  return reinterpret_cast<const Chunk*>(__shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own), lane));
}

// As `load_matrices`.
TENON_DEVICE Chunk load_fragment(const Chunk* row) {
#if __CUDA_ARCH__ >= 750
  return load_matrices(row);
#else
  Chunk words;
#pragma unroll
  for (int m = 0; m < 4; ++m) words.at[m] = named_by(8 * m + threadIdx.x % 32 / 4, row)->at[quad_lane()];
  return words;
#endif
}

// As `load_transposed`.
TENON_DEVICE Chunk load_transposed_fragment(const Chunk* row) {
#if __CUDA_ARCH__ >= 750
  return load_transposed(row);
#else
  Vector<uint16_t, 8> halves;
#pragma unroll
  for (int i = 0; i < 8; ++i)
    halves.at[i] =
        reinterpret_cast<const uint16_t*>(named_by(i / 2 * 8 + 2 * quad_lane() + i % 2, row))[threadIdx.x % 32 / 4];
  return bit_cast<Chunk>(halves);
#endif
}

// Only float32 has a `rest`; see product.cuh.
template <class T, Factor kFactor>
struct Fragment {
  uint32_t main[4], rest[4];

  TENON_DEVICE explicit Fragment(const Chunk& words) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const OperandWord word = operand_word<T, kFactor>(words.at[i]);
      main[i] = word.main, rest[i] = word.rest;
    }
  }
};

template <class T>
using RowFragment = Fragment<T, Factor::rows>;
template <class T>
using ColumnFragment = Fragment<T, Factor::weights>;

template <class T>
__device__ __noinline__ Vector<float, 8> shuffled_product(Chunk a, Chunk b) {
  Vector<float, 8> sums = {};
#pragma unroll 1
  for (uint32_t t = 0; t < 4; ++t) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int chunk = i / 8, j = i / 4 % 2, r = i / 2 % 2, e = i % 2;
      const uint32_t x = __shfl_sync(kAllLanes, a.at[2 * chunk + r], t, 4);
      const uint32_t y = __shfl_sync(kAllLanes, b.at[2 * j + chunk], 4 * (2 * quad_lane() + e) + t);
      if constexpr (sizeof(T) == 4) sums.at[i % 8] += __uint_as_float(x) * __uint_as_float(y);
      else sums.at[i % 8] += unpack_pair<T>(x).x * unpack_pair<T>(y).x + unpack_pair<T>(x).y * unpack_pair<T>(y).y;
    }
  }
  return sums;
}

template <class T>
TENON_DEVICE void add_product(float* sums, const RowFragment<T>& a, const ColumnFragment<T>& b) {
  if constexpr (kOnTensorCores<T>) {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      if constexpr (kSame<T, f32>) mma<bf16>(sums + 4 * j, a.rest, b.rest[2 * j], b.rest[2 * j + 1]);
      mma<T>(sums + 4 * j, a.main, b.main[2 * j], b.main[2 * j + 1]);
    }
  } else {
    const Vector<float, 8> more = shuffled_product<T>(bit_cast<Chunk>(a.main), bit_cast<Chunk>(b.main));
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] += more.at[i];
  }
}

// Across the four lanes that share a row.
template <class T, class Combine>
TENON_DEVICE T across_quad(T value, Combine combine) {
  value = combine(value, __shfl_xor_sync(kAllLanes, value, 1));
  return combine(value, __shfl_xor_sync(kAllLanes, value, 2));
}

}  // namespace tenon
