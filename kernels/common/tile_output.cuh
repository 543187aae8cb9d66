// Where a tile's sums go: through the epilogue, or into the partial sums of a split reduction.
//
// Partial sums are [split][tile][quadruple][thread] float4, so the merging thread is the one with the same index.
// If they are few, the last block of a tile to arrive merges them, which saves a launch. Either way the order is fixed.
#pragma once

#include "epilogue.cuh"
#include "tile.cuh"

namespace tenon {

TENON_DEVICE float4* partial_sums(const TileParams& p, uint32_t split) {
  return static_cast<float4*>(p.partial_sums) +
         (size_t{split} * gridDim.x + blockIdx.x) * (p.width / 8) * BLOCK_THREADS + threadIdx.x;
}

// `sums` are this lane's 2 * kChannels sums of the patch, in Product's order. A run is a chunk, so that a quad stores
// whole sectors.
template <class T, int kChannels = kLaneChannels>
TENON_DEVICE void finish_patch(const EpilogueParams& epilogue, const Tile& tile, const OutputRow (&rows)[2],
                               uint32_t patch, const float* sums) {
  constexpr int N = kChannels < kChunkElements<T> ? kChannels : kChunkElements<T>;
#pragma unroll
  for (int run = 0; run < kChannels / N; ++run) {
    float values[2 * N];
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) values[i] = sums[sum_index(i / N, run * N + i % N)];
    const uint32_t channel = patch * 4 * kChannels + (run * 4 + quad_lane()) * N;
    if (channel < tile.channels)
      finish<T, N>(epilogue, rows, tile.first_channel + channel, tile.channels - channel, values);
  }
}

template <int N>
TENON_DEVICE void add_splits(const TileParams& p, uint32_t first_quadruple, float (&sums)[N]) {
#pragma unroll(N <= 16 ? 4 : 1)
  for (uint32_t split = 0; split < p.splits; ++split) {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      const float4 part = __ldcg(partial_sums(p, split) + (first_quadruple + i / 4) * BLOCK_THREADS);
      sums[i] += part.x, sums[i + 1] += part.y, sums[i + 2] += part.z, sums[i + 3] += part.w;
    }
  }
}

// After a block has stored its partial sums. The count starts again from zero.
TENON_DEVICE bool arrives_last(const TileParams& p) {
  __threadfence();
  __syncthreads();
  const bool last = threadIdx.x == 0 && atomicInc(p.arrivals + blockIdx.x, p.splits - 1) == p.splits - 1;
  if (last) __threadfence();
  return __syncthreads_or(last);
}

template <class T, int kWidth>
TENON_DEVICE void output_tile(const TileParams& p, const EpilogueParams& epilogue, const Tile& tile,
                              const OutputRow (&rows)[2], float (&sums)[kWidth / 2]) {
  if (p.splits > 1) {
    float4* target = partial_sums(p, blockIdx.y);
#pragma unroll
    for (int i = 0; i < kWidth / 8; ++i)
      target[i * BLOCK_THREADS] = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
    if constexpr (kWidth <= SELF_MERGING_WIDTH) {
      if (!p.arrivals || !arrives_last(p)) return;
#pragma unroll
      for (float& sum : sums) sum = 0;
      add_splits(p, 0, sums);
    } else {
      return;
    }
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

// Adds up the splits of patch blockIdx.y, and finishes it.
template <class T>
TENON_DEVICE void merge_patch(const TileParams& p, const EpilogueParams& epilogue, const Tile& tile,
                              const OutputRow (&rows)[2]) {
  float sums[2 * kLaneChannels] = {};
  add_splits(p, blockIdx.y * (kLaneChannels / 2), sums);
  finish_patch<T>(epilogue, tile, rows, blockIdx.y, sums);
}

}  // namespace tenon
