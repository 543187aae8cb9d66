// A layer with few weights or few rows: a convolution of 1 x 1 or 3 x 3 that keeps the size, or a linear layer.
// out[row] = sum over taps of in[row's neighbour] * weight[tap], where a tap is a run of chunks, or zeros outside the
// image.
//
// A warp owns DIRECT_ROWS rows by kWidth outputs, and reads both operands through L1 straight into its registers: in a
// step, lane t of each quad takes the t-th of four chunks. With few rows, a block's warps share the steps of one tile.
#include "common/fragment.cuh"
#include "common/scan.cuh"
#include "finish.cuh"

namespace tenon {

// A bit for each tap whose pixel exists.
TENON_DEVICE uint32_t taps_of(const LayerParams& p, uint32_t row) {
  if (p.taps == 1) return 1;
  constexpr uint32_t kTop = 0007, kBottom = 0700, kLeft = 0111, kRight = 0444;
  const uint32_t width = p.input.span.value, x = row % p.input.span;
  return 0777 & ~((row < width ? kTop : 0) | (row + width >= p.input.count ? kBottom : 0) | (x == 0 ? kLeft : 0) |
                  (x + 1 == width ? kRight : 0));
}

// Any order of the reduction will do if both operands share it, so a chunk's halves serve two products.
template <class T, int kWidth>
TENON_DEVICE void add_step(float (&sums)[kWidth], const Chunk (&rows)[4], const Chunk (&columns)[kWidth / 8]) {
#pragma unroll
  for (int w = 0; w < 4; w += 2) {
#pragma unroll
    for (int j = 0; j < kWidth / 16; ++j) {
      const Chunk &left = columns[2 * j], &right = columns[2 * j + 1];
      const ColumnFragment<T> b(Chunk{{left.at[w], left.at[w + 1], right.at[w], right.at[w + 1]}});
#pragma unroll
      for (int s = 0; s < 2; ++s) {
        const Chunk &upper = rows[2 * s], &lower = rows[2 * s + 1];
        const RowFragment<T> a(Chunk{{upper.at[w], lower.at[w], upper.at[w + 1], lower.at[w + 1]}});
        add_product(sums + s * kWidth / 2 + 8 * j, a, b);
      }
    }
  }
}

// Returns whether this warp has the result.
template <int N>
TENON_DEVICE bool add_across_warps(float (&sums)[N]) {
  float* const passed = reinterpret_cast<float*>(dynamic_shared()) + threadIdx.x;
#pragma unroll
  for (int i = 0; i < N; ++i) passed[i * BLOCK_THREADS] = sums[i];
  __syncthreads();
  if (threadIdx.x >= 32) return false;
#pragma unroll 1
  for (uint32_t warp = 1; warp < kWarps; ++warp) {
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] += passed[i * BLOCK_THREADS + 32 * warp];
  }
  return true;
}

template <class T, int kWidth>
TENON_DEVICE void direct_layer(const LayerParams& p) {
  static_assert(DIRECT_ROWS == 32);
  const uint32_t warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4, first_output = blockIdx.y * kWidth;
  const uint32_t first_row = (p.shares_steps ? blockIdx.x : blockIdx.x * kWarps + warp) * DIRECT_ROWS;
  const uint32_t end = first_row + max(rows_from(p.input, first_row), 0);
  if (end == first_row) return;

  // 1. Find this lane's rows and columns. A column past the outputs repeats the last.
  const uint32_t chunks = p.taps * p.tap_chunks.value;
  const int pitch = p.input.pitch / kChunkElements<T>, line = p.input.span.value * pitch;
  const Chunk *inputs[4], *weights[kWidth / 8];
  uint32_t taps[4];
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    const uint32_t row = first_row + 8 * r + quad;
    inputs[r] = reinterpret_cast<const Chunk*>(row_of<T>(p.input, row)), taps[r] = row < end ? taps_of(p, row) : 0;
  }
#pragma unroll
  for (int j = 0; j < kWidth / 8; ++j) {
    const uint32_t output = first_output + channel_of_column(8 * j + quad, kRunOf<kWidth>);
    weights[j] = static_cast<const Chunk*>(p.weights) + size_t{min(output, p.outputs - 1)} * chunks;
  }

  // 2. Multiply. Few warps cannot hide the way from device memory, so they first ask for all their weights.
  float sums[kWidth] = {};
  const uint32_t stride = p.shares_steps ? 4 * kWarps : 4;
#pragma unroll 1
  for (uint32_t chunk = 4 * warp + (1 + quad_lane()) * stride; p.shares_steps && chunk < chunks; chunk += 4 * stride) {
#pragma unroll
    for (const Chunk* column : weights) prefetch_to_l2(column + chunk);
  }
#pragma unroll 1
  for (uint32_t first = p.shares_steps ? 4 * warp : 0; first < chunks; first += stride) {
    const uint32_t chunk = first + quad_lane(), tap = chunk / p.tap_chunks;
    const int shift = p.taps == 1 ? 0 : int(tap / 3 - 1) * line + int(tap % 3 - 1) * pitch;
    const int offset = shift + chunk - tap * p.tap_chunks.value;
    Chunk rows[4], columns[kWidth / 8];
#pragma unroll
    for (int r = 0; r < 4; ++r) rows[r] = taps[r] >> tap & 1 ? load_chunk(inputs[r] + offset) : Chunk{};
#pragma unroll
    for (int j = 0; j < kWidth / 8; ++j) columns[j] = load_chunk(weights[j] + min(chunk, chunks - 1));
    // Tensor cores truncate as they add, so in float32 each step starts from zero.
    float fresh[kWidth] = {};
    add_step<T>(kSame<T, f32> ? fresh : sums, rows, columns);
#pragma unroll
    for (int i = 0; i < kWidth && kSame<T, f32>; ++i) sums[i] += fresh[i];
  }

  // 3. Finish.
  if (p.shares_steps && !add_across_warps(sums)) return;
  finish_layer<T, 2, kWidth>(p, sums, first_output, end,
                             [&](int s, int r) { return first_row + 16 * s + 8 * r + quad; });
}

}  // namespace tenon

#define TENON_DIRECT(T, width)                                                          \
  TENON_RESIDENT_KERNEL(dense_direct_##T##_##width, LayerParams, width == 16 ? 3 : 2) { \
    tenon::direct_layer<T, width>(p);                                                   \
  }
TENON_DIRECT(f16, 16)
TENON_DIRECT(f16, 32)
TENON_DIRECT(f32, 16)
TENON_DIRECT(f32, 32)
