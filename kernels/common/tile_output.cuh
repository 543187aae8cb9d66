// Where a tile's sums go: through the epilogue, or into the partial sums of a split reduction.
//
// Partial sums are [split][tile][quadruple][thread] float4, so the merging thread is the one with the same index.
#pragma once

#include "epilogue.cuh"
#include "tile.cuh"

namespace tenon {

TENON_DEVICE float4* partial_sums(const TileParams& p, uint32_t split) {
  return static_cast<float4*>(p.partial_sums) +
         (size_t{split} * gridDim.x + blockIdx.x) * (p.width / 8) * BLOCK_THREADS + threadIdx.x;
}

// `sums` are this lane's 2 * N sums of the patch, in Product's order.
template <class T, int N = kLaneChannels>
TENON_DEVICE void finish_patch(const EpilogueParams& epilogue, const Tile& tile, const OutputRow (&rows)[2],
                               uint32_t patch, const float* sums) {
  float values[2 * N];
#pragma unroll
  for (int i = 0; i < 2 * N; ++i) values[i / 2 % 2 * N + i / 4 * 2 + i % 2] = sums[i];
  const uint32_t channel = (patch * 4 + quad_lane()) * N;
  if (channel < tile.channels)
    finish<T, N>(epilogue, rows, tile.first_channel + channel, tile.channels - channel, values);
}

template <class T, int kWidth>
TENON_DEVICE void output_tile(const TileParams& p, const EpilogueParams& epilogue, const Tile& tile,
                              const OutputRow (&rows)[2], float (&sums)[kWidth / 2]) {
  if (p.splits > 1) {
    float4* target = partial_sums(p, blockIdx.y);
#pragma unroll
    for (int i = 0; i < kWidth / 8; ++i)
      target[i * BLOCK_THREADS] = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
    return;
  }
  // Shifting the registers down keeps one copy of the epilogue's code, however wide the tile.
  constexpr int N = kLaneChannels;
#pragma unroll 1
  for (uint32_t patch = 0; patch < kWidth / (4 * N); ++patch) {
    finish_patch<T>(epilogue, tile, rows, patch, sums);
#pragma unroll
    for (int i = 2 * N; i < kWidth / 2; ++i) sums[i - 2 * N] = sums[i];
  }
}

// Adds up the splits of patch blockIdx.y in order, and finishes it.
template <class T, int N = kLaneChannels>
TENON_DEVICE void merge_patch(const TileParams& p, const EpilogueParams& epilogue, const Tile& tile,
                              const OutputRow (&rows)[2]) {
  float sums[2 * N] = {};
#pragma unroll 4
  for (uint32_t split = 0; split < p.splits; ++split) {
    const float4* source = partial_sums(p, split) + blockIdx.y * (N / 2) * BLOCK_THREADS;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const float4 part = __ldg(source + i * BLOCK_THREADS);
      sums[4 * i] += part.x, sums[4 * i + 1] += part.y, sums[4 * i + 2] += part.z, sums[4 * i + 3] += part.w;
    }
  }
  finish_patch<T>(epilogue, tile, rows, blockIdx.y, sums);
}

}  // namespace tenon
