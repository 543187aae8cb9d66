// Deformable convolution as one kernel: each thread samples its pixels straight into the tensor cores' operand
// registers. See common/tile.cuh for who holds what, and planes.cuh for the order of the reduction.
#pragma once

#include "common/product.cuh"
#include "common/weight_pipe.cuh"
#include "fused_output.cuh"
#include "sample_stream.cuh"

namespace tenon {

// One block's share of the reduction.
struct StepRange {
  uint32_t first;  // in units of `repeat` steps
  int steps;
  const Chunk* weights;

  TENON_DEVICE StepRange(const ConvParams& p, const Tile& tile, uint32_t step_chunks) {
    const uint2 range = split_range(p.tiles, p.tiles.steps / p.repeat);
    first = range.x, steps = (range.y - range.x) * p.repeat.value;
    weights = static_cast<const Chunk*>(p.tiles.weights) +
              (size_t{tile.column_tile} * p.tiles.steps + range.x * p.repeat.value) * step_chunks;
  }
};

// As `FusedForm` in the plan has it. A crowded kernel gives up some speed for a second resident block.
template <class Math, int kWidth, bool kCrowded = false>
struct FusedForm {
  static constexpr int kSums = kWidth * kPasses<Math>;  // of a pixel
  static constexpr int kStrips = kWarpStrips<Math, kWidth>, kThreads = BLOCK_THREADS / kStrips;
  // As many as the registers allow.
  static constexpr int kBlocks = kStrips == 2 ? 4 - kSums / 64 : 1 + (kSums <= 64 || kCrowded);
  // Short slots leave room for the other blocks, and for L1.
  static constexpr int kSlotSteps = kStrips == 2 || kCrowded ? 1 : STAGE_STEPS;
  // A lean kernel locates samples while it holds no corners. That waits longer, but in fewer registers.
  static constexpr bool kLean = kCrowded || (__CUDA_ARCH__ >= 800 && kWidth <= 64 && kBlocks > 1);
};

template <class Math, int kWidth, bool kCrowded = false>
TENON_DEVICE void fused(const ConvParams& p) {
  using T = Element<Math>;
  using Form = FusedForm<Math, kWidth, kCrowded>;
  constexpr int kStrips = Form::kStrips, kSlotSteps = Form::kSlotSteps, kChunks = kStepChunks<Math, kWidth>;
  const Tile tile(p.tiles, blockIdx.x);
  const StepRange range(p, tile, kChunks);
  SampleStream<T, kStrips> stream(p, tile, range.first);
  auto pipe = started_pipe<kSlotSteps * kChunks, Form::kThreads>(
      AdjacentStages<kSlotSteps * kChunks>{range.weights, uint32_t(range.steps + kSlotSteps - 1) / kSlotSteps});
  Product<Math, kWidth, 1, kUsualCarrySteps, kStrips> product;
  Corners corners[2 * kStrips];
  CornerWeights<T> corner_weights[2 * kStrips];
  const auto fetch = [&](int step) {
#pragma unroll
    for (int r = 0; r < 2 * kStrips; ++r) {
      corners[r] = stream.fetch(p, step, r);
      if (!Form::kLean) corner_weights[r] = stream.weights(r);
    }
  };
  const auto blended = [&](int r) { return blend<T>(corners[r], Form::kLean ? stream.weights(r) : corner_weights[r]); };

  // 1. Start the first step's loads.
  stream.start(p), fetch(0);
  if (!Form::kLean) stream.advance(p, 0, range.steps > 1);

  // 2. Multiply each step while the corners of the next arrive.
#pragma unroll 1
  for (int left = range.steps; left > 0; left -= STAGE_STEPS) {
    const Chunk* slot = nullptr;
#pragma unroll
    for (int i = 0; i < STAGE_STEPS && (i == 0 || i < left); ++i) {
      const bool opens_slot = i % kSlotSteps == 0, closes_slot = (i + 1) % kSlotSteps == 0;
      if (Form::kLean && opens_slot) slot = pipe.acquire();
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) product.take({{blended(2 * strip), blended(2 * strip + 1)}}, strip);
      if (Form::kLean) stream.advance(p, i, i + 1 < left);
      fetch((i + 1) % STAGE_STEPS);
      if (!Form::kLean && opens_slot) slot = pipe.acquire();
      product.start(slot + i % kSlotSteps * kChunks);
      if (closes_slot) pipe.refill();
      if (!Form::kLean) stream.advance(p, (i + 1) % STAGE_STEPS, i + 2 < left);
      product.wait();
      if (closes_slot) pipe.release();
    }
  }

  // 3. Apply the epilogue, or hand on the sums of a split.
  output_strips<T, kWidth, kStrips>(p, tile, 0, product.totals(), thread_of_strip<kStrips>);
}

}  // namespace tenon

#define TENON_FUSED(Math, width)                                                                           \
  TENON_BOUNDED_KERNEL(deform_fused_##Math##_##width, ConvParams, tenon::FusedForm<Math, width>::kThreads, \
                       tenon::FusedForm<Math, width>::kBlocks) {                                           \
    tenon::fused<Math, width>(p);                                                                          \
  }

// The plan chooses these only on Hopper.
#define TENON_FUSED_CROWDED(Math, width)                                          \
  TENON_RESIDENT_KERNEL(deform_fused_##Math##_##width##_crowded, ConvParams, 2) { \
    if constexpr (__CUDA_ARCH__ == 900) tenon::fused<Math, width, true>(p);       \
  }
