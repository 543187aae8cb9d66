// Where the sums of a fused tile go.
#pragma once

#include "common/epilogue_passes.cuh"
#include "common/tile_output.cuh"
#include "sampler.cuh"

namespace tenon {

// The two pixels that `thread` has in a block with a strip to each warp.
struct PixelPair {
  OutputRow rows[2];

  TENON_DEVICE PixelPair(const ConvParams& p, const Tile& tile, uint32_t thread = threadIdx.x) {
#pragma unroll
    for (int r = 0; r < 2; ++r)
      rows[r] = Pixel(p.window, tile.row_tile * TILE_ROWS + first_tile_row(thread) + r).output(p.epilogue);
  }
};

// Calls `store(the first pixel's place, its sum)` for each of a lane's channels. The second pixel's sum is two on.
template <class T, int kWidth, class Store>
TENON_DEVICE void for_each_plane(T* next, int64_t stride, int channels, const float* sums, Store store) {
  constexpr int N = kChunkElements<T>;
#pragma unroll
  for (int i = 0; i < kWidth / 4; ++i) {
    if (i / N * 4 * N + i % N < channels) store(next, sums + sum_index(0, i));
    step_on(next, (i % N == N - 1 ? 3 * N + 1 : 1) * stride);
  }
}

// For an epilogue that `suits_planes`. That saves up to a sixth of a short reduction.
template <class T, int kWidth>
TENON_DEVICE void finish_by_planes(const EpilogueParams& p, const Tile& tile, const OutputRow (&rows)[2],
                                   float (&sums)[kWidth / 2]) {
  constexpr int N = kChunkElements<T>;
  EpiloguePasses<1, kWidth, N>(sums, tile.first_channel, tile.first_channel + tile.channels)
      .template scale_and_bias<T>(p);
  rectify(p, sums);

  using Pair = Vector<T, 2>;
  const int64_t stride = p.output.strides[1], apart = rows[1].output - rows[0].output;
  const int channels = tile.channels - quad_lane() * N;
  T* const first = element<T>(p.output, rows[0].output + (tile.first_channel + quad_lane() * N) * stride);
  if (__all_sync(kAllLanes, rows[1].present && apart == 1 && stride % 2 == 0 && aligned_for<Pair>(first))) {
    for_each_plane<T, kWidth>(first, stride, channels, sums,
                              [](T* at, const float* sum) { *reinterpret_cast<Pair*>(at) = narrow_all<T, 2>(sum, 2); });
  } else {
    for_each_plane<T, kWidth>(first, stride, channels, sums, [&](T* at, const float* sum) {
      if (rows[0].present) at[0] = narrow<T>(sum[0]);
      if (rows[1].present) at[apart] = narrow<T>(sum[2]);
    });
  }
}

// Whether the channels come first, and the epilogue is short enough to unroll.
TENON_DEVICE bool suits_planes(const EpilogueParams& p) {
  const auto is_plain = [](const Strided& operand) { return !operand.data || operand.strides[0] == 1; };
  return p.output.strides[1] != 1 && !p.residual.data && is_plain(p.scale) && is_plain(p.bias) &&
         (p.activation == TENON_ACTIVATION_NONE || only_compares(p));
}

// A lane has kColumns channels of kStrips strips. `thread_of(strip)` would have that strip in a block with one to each
// warp, and these channels start at the tile's `first_column`.
template <class T, int kColumns, int kStrips, class ThreadOf>
TENON_DEVICE void output_strips(const ConvParams& p, Tile tile, uint32_t first_column,
                                float (&sums)[kStrips * kColumns / 2], ThreadOf thread_of) {
  using StripSums = float[kColumns / 2];
  if (p.tiles.partial_sums) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip)
      store_partial(partial_sums(p.tiles, blockIdx.y, thread_of(strip)) + first_column / 8 * BLOCK_THREADS,
                    reinterpret_cast<StripSums*>(sums)[strip]);
    return;
  }
  if (first_column >= tile.channels) return;
  tile.first_channel += first_column, tile.channels -= first_column;
  // Shifting the registers down keeps one copy of the epilogue's code.
#pragma unroll 1
  for (int strip = 0; strip < kStrips; ++strip) {
    const PixelPair pair(p, tile, thread_of(strip));
    auto& own = reinterpret_cast<StripSums&>(sums);
    if (p.tiles.splits == 1 && suits_planes(p.epilogue))
      finish_by_planes<T, kColumns>(p.epilogue, tile, pair.rows, own);
    else output_tile<T, kColumns>(p.tiles, p.epilogue, tile, pair.rows, own);
#pragma unroll
    for (int i = 0; i < (kStrips - 1) * kColumns / 2; ++i) sums[i] = sums[i + kColumns / 2];
  }
}

template <class T>
TENON_DEVICE void merge(const ConvParams& p) {
  const Tile tile(p.tiles, blockIdx.x);
  merge_patch<T>(p.tiles, p.epilogue, tile, PixelPair(p, tile).rows);
}

}  // namespace tenon

#define TENON_MERGE(T) \
  TENON_RESIDENT_KERNEL(deform_merge_##T, ConvParams, 4) { tenon::merge<T>(p); }
