// Where a tile's sums go: through the epilogue, or into the partial sums of a split reduction.
//
// Partial sums are [quadruple][thread] float4, so the merging thread is the one with the same index. The blocks of a
// cluster keep them in shared memory and merge them themselves. Others leave them to a second kernel, as
// [split][tile]. Either way the order is fixed.
#pragma once

#include "epilogue.cuh"
#include "tile.cuh"

namespace tenon {

// That a lane has of a patch.
constexpr int kPatchSums = 2 * kLaneChannels;

TENON_DEVICE float4* partial_sums(const TileParams& p, uint32_t split, uint32_t thread = threadIdx.x) {
  return static_cast<float4*>(p.partial_sums) +
         (size_t{split} * gridDim.x + blockIdx.x) * (p.width / 8) * BLOCK_THREADS + thread;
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
TENON_DEVICE void store_partial(float4* target, const float (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < N; i += 4) target[i / 4 * BLOCK_THREADS] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
}

// `load(i)` gives this thread's i-th quadruple of a split.
template <class Load>
TENON_DEVICE void add_to_patch(float* sums, uint32_t patch, Load load) {
#pragma unroll
  for (int i = 0; i < kPatchSums; i += 4) {
    const float4 part = load((patch * kPatchSums + i) / 4);
    sums[i] += part.x, sums[i + 1] += part.y, sums[i + 2] += part.z, sums[i + 3] += part.w;
  }
}

// Replaces `sums` by the cluster's totals of every `p.splits`-th patch, and returns the first of those. The block must
// `cluster_wait` before it ends.
template <int kWidth>
TENON_DEVICE uint32_t merge_in_cluster(const TileParams& p, float (&sums)[kWidth / 2]) {
  // Each warp starts at another block, so that narrow tiles are shared out too.
  const uint32_t first = (blockIdx.y + threadIdx.x / 32) % p.splits;
#if __CUDA_ARCH__ == 900
  constexpr int kPatches = kWidth / PATCH_COLUMNS;
  static_assert(HOPPER_PIPE_SLOTS * STAGE_STEPS * STEP_CHUNKS * CHUNK_BYTES >= TILE_ROWS * sizeof(float));
  float4* const own = reinterpret_cast<float4*>(dynamic_shared()) + PIPE_HEADER_BYTES / sizeof(float4) + threadIdx.x;
  // They take the place of the weights.
  __syncthreads();
  store_partial(own, sums);
  cluster_sync();
#pragma unroll
  for (float& sum : sums) sum = 0;
  const auto add_split = [&](auto load_if) {
#pragma unroll
    for (int i = 0; i < (kPatches + 1) / 2; ++i) {
      const uint32_t patch = first + i * p.splits;
      add_to_patch(sums + i * kPatchSums, patch,
                   [&](uint32_t quadruple) { return load_if(patch < kPatches, own + quadruple * BLOCK_THREADS); });
    }
  };
#pragma unroll 1
  for (uint32_t split = 0; split < p.splits; ++split) {
    if (split == blockIdx.y) add_split([](bool wanted, const float4* part) { return wanted ? *part : float4{}; });
    else add_split([&](bool wanted, const float4* part) { return load_from_block_if(wanted, part, split); });
  }
  // The loads have arrived once their sums have.
  pin(sums);
  cluster_arrive();
#endif
  return first;
}

template <class T, int kWidth>
TENON_DEVICE void output_tile(const TileParams& p, const EpilogueParams& epilogue, const Tile& tile,
                              const OutputRow (&rows)[2], float (&sums)[kWidth / 2]) {
  if (p.partial_sums) return store_partial(partial_sums(p, blockIdx.y), sums);
  // Shifting the registers down keeps one copy of the epilogue's code, however wide the tile.
#pragma unroll 1
  for (uint32_t patch = p.splits > 1 ? merge_in_cluster<kWidth>(p, sums) : 0; patch < kWidth / PATCH_COLUMNS;
       patch += p.splits) {
    finish_patch<T>(epilogue, tile, rows, patch, sums);
#pragma unroll
    for (int i = 0; i + kPatchSums < kWidth / 2; ++i) sums[i] = sums[i + kPatchSums];
    // Told that this is no loop, the compiler does not hoist the epilogue's addresses into spills.
    if (kWidth == PATCH_COLUMNS) break;
  }
#if __CUDA_ARCH__ == 900
  // The others may still be reading this block's sums.
  if (p.splits > 1) __syncwarp(), cluster_wait();
#endif
}

// Adds up the splits of patch blockIdx.y, and finishes it.
template <class T>
TENON_DEVICE void merge_patch(const TileParams& p, const EpilogueParams& epilogue, const Tile& tile,
                              const OutputRow (&rows)[2]) {
  float sums[kPatchSums] = {};
#pragma unroll 4
  for (uint32_t split = 0; split < p.splits; ++split) {
    add_to_patch(sums, blockIdx.y,
                 [&](uint32_t quadruple) { return __ldcg(partial_sums(p, split) + quadruple * BLOCK_THREADS); });
  }
  finish_patch<T>(epilogue, tile, rows, blockIdx.y, sums);
}

}  // namespace tenon
