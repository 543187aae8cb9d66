// Deformable convolution as one kernel: each thread samples its two pixels straight into the tensor cores'
// operand registers. See common/tile.cuh for who holds what, and planes.cuh for the order of the reduction.
#pragma once

#include "common/product.cuh"
#include "common/tile_output.cuh"
#include "common/weight_pipe.cuh"
#include "sample_stream.cuh"

namespace tenon {

TENON_DEVICE Pixel tile_pixel(const ConvParams& p, const Tile& tile, int row) {
  return Pixel(p.window, tile.row_tile * TILE_ROWS + first_tile_row() + row);
}

// With `kLean`, a step is fetched only once the product before it has started. That waits longer, but in fewer
// registers.
template <class Math, int kWidth, bool kLean = false>
TENON_DEVICE void fused(const ConvParams& p) {
  using T = Element<Math>;
  constexpr int kChunks = kStepChunks<Math, kWidth>;
  const Tile tile(p.tiles, blockIdx.x);
  const uint2 range = split_range(p.tiles, p.tiles.steps / p.repeat);
  const uint32_t steps = (range.y - range.x) * p.repeat.value;
  const Chunk* weights = static_cast<const Chunk*>(p.tiles.weights) +
                         (size_t{tile.column_tile} * p.tiles.steps + range.x * p.repeat.value) * kChunks;
  SampleStream<T> stream(p, tile, range.x);
  constexpr int kStage = STAGE_STEPS * kChunks;
  auto pipe = started_pipe<kStage>(AdjacentStages<kStage>{weights, (steps + STAGE_STEPS - 1) / STAGE_STEPS});
  stream.start(p);
  Product<Math, kWidth, 1> product;
  Corners corners[2];
  CornerWeights<T> corner_weights[2];
  const auto fetch = [&](int step) {
#pragma unroll
    for (int r = 0; r < 2; ++r) corners[r] = stream.fetch(p, step, r), corner_weights[r] = stream.weights(r);
  };

  fetch(0);
  if (!kLean) stream.advance(p, 0, steps > 1);
#pragma unroll 1
  for (int left = steps; left > 0; left -= STAGE_STEPS) {
    const Chunk* stage = nullptr;
#pragma unroll
    for (int i = 0; i < STAGE_STEPS && i < left; ++i) {
      const Chunk rows[1][2] = {{blend<T>(corners[0], corner_weights[0]), blend<T>(corners[1], corner_weights[1])}};
      if (!kLean) fetch((i + 1) % STAGE_STEPS);
      if (i == 0) stage = pipe.acquire();
      product.start(rows, stage + i * kChunks);
      if (i == STAGE_STEPS - 1) pipe.refill();
      if (kLean) stream.advance(p, i, i + 1 < left), fetch((i + 1) % STAGE_STEPS);
      else stream.advance(p, (i + 1) % STAGE_STEPS, i + 2 < left);
      product.wait();
    }
    pipe.release();
  }

  const OutputRow rows[2] = {tile_pixel(p, tile, 0).output(p.epilogue), tile_pixel(p, tile, 1).output(p.epilogue)};
  output_tile<T, kWidth>(p.tiles, p.epilogue, tile, rows, product.totals());
}

template <class T>
TENON_DEVICE void merge(const ConvParams& p) {
  const Tile tile(p.tiles, blockIdx.x);
  const OutputRow rows[2] = {tile_pixel(p, tile, 0).output(p.epilogue), tile_pixel(p, tile, 1).output(p.epilogue)};
  merge_patch<T>(p.tiles, p.epilogue, tile, rows);
}

}  // namespace tenon

#define TENON_FUSED(Math, width)                                                                                   \
  TENON_RESIDENT_KERNEL(deform_fused_##Math##_##width, ConvParams, (width * tenon::kPasses<Math> <= 64 ? 2 : 1)) { \
    tenon::fused<Math, width>(p);                                                                                  \
  }
#define TENON_MERGE(T) \
  TENON_KERNEL(deform_merge_##T, ConvParams) { tenon::merge<T>(p); }
