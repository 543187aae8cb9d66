// The batched matrix product that stands in for cuBLAS: 64-bit sizes, a fixed order of sums.
//
// Blocks stride over square tiles. Thread (i, j) of 16 x 16 holds rows i + 16a and columns j + 16b.
#include "elements.cuh"

namespace tenon {

constexpr int kDepth = 16, kSide = 16, kEach = PLAIN_TILE / kSide;

// Adding up in blocks keeps float32 within its tolerance on long sums.
constexpr int kCarryDepth = 32 * kDepth;

// Stages `count` by `depth` elements, and zeros around them, with lanes along whichever axis is adjacent.
template <class T>
TENON_DEVICE void stage(T (&staged)[kDepth][PLAIN_TILE + 1], const T* first, int64_t stride, int64_t count,
                        int64_t depth_stride, int64_t depth) {
#pragma unroll
  for (int item = threadIdx.x; item < kDepth * PLAIN_TILE; item += BLOCK_THREADS) {
    const int i = stride == 1 ? item % PLAIN_TILE : item / kDepth, k = stride == 1 ? item / PLAIN_TILE : item % kDepth;
    staged[k][i] = i < count && k < depth ? first[i * stride + k * depth_stride] : 0;
  }
}

template <class T>
TENON_DEVICE void plain_product(const ProductParams& p) {
  __shared__ T left[kDepth][PLAIN_TILE + 1], right[kDepth][PLAIN_TILE + 1];
  const int64_t across = (p.columns + PLAIN_TILE - 1) / PLAIN_TILE, down = (p.rows + PLAIN_TILE - 1) / PLAIN_TILE;
  const int i = threadIdx.x / kSide, j = threadIdx.x % kSide;
  for (int64_t tile = blockIdx.x; tile < p.batch * down * across; tile += gridDim.x) {
    const int64_t batch = tile / across / down, row = tile / across % down * PLAIN_TILE,
                  column = tile % across * PLAIN_TILE;
    const auto at = [batch](const Matrix& m, int64_t r, int64_t c) {
      return static_cast<T*>(m.data) + batch * m.batch_stride + r * m.row_stride + c;
    };
    T totals[kEach * kEach] = {};
    for (int64_t block = 0; block < p.depth; block += kCarryDepth) {
      T sums[kEach * kEach] = {};
      for (int64_t depth = block; depth < min(p.depth, block + kCarryDepth); depth += kDepth) {
        __syncthreads();
        stage(left, at(p.left, row, depth), p.left.row_stride, p.rows - row, 1, p.depth - depth);
        stage(right, at(p.right, depth, column), 1, p.columns - column, p.right.row_stride, p.depth - depth);
        __syncthreads();
#pragma unroll
        for (int k = 0; k < kDepth; ++k) {
#pragma unroll
          for (int s = 0; s < kEach * kEach; ++s)
            sums[s] += left[k][i + s / kEach * kSide] * right[k][j + s % kEach * kSide];
        }
      }
#pragma unroll
      for (int s = 0; s < kEach * kEach; ++s) totals[s] += sums[s];
    }
#pragma unroll
    for (int s = 0; s < kEach * kEach; ++s) {
      const int64_t r = row + i + s / kEach * kSide, c = column + j + s % kEach * kSide;
      if (r < p.rows && c < p.columns) *at(p.result, r, c) = totals[s];
    }
  }
}

}  // namespace tenon

#define TENON_PLAIN(Real) \
  TENON_KERNEL(plain_product_##Real, ProductParams) { tenon::plain_product<Real>(p); }
TENON_PLAIN(f32)
TENON_PLAIN(f64)
