// What the tensor-core routes share. They expand |a - b|² into |a|² + |b|² - 2ab, whose error is a share of
// |a|² + |b|², and compute again from differences whatever that leaves in doubt. docs/distances.md has the bounds.
//
// The first side's rows are gathered and the second side's are the weights; see common/tile.cuh for who holds what.
#pragma once

#include "batch.cuh"
#include "common/product.cuh"
#include "common/weight_pipe.cuh"

namespace tenon {

constexpr uint32_t kStageWords = STAGE_STEPS * STEP_CHUNKS * 4;
// The columns of a tile that one lane has sums for.
constexpr int kLaneColumns = PAIR_TILE / 4;

// The sums leave the tensor cores after every stage, which is what bounds their truncation.
template <class Math>
using PairProduct = Product<Math, PAIR_TILE, STAGE_STEPS, STAGE_STEPS>;

template <class Math>
TENON_DEVICE auto pipe_of(const void* weights, size_t first_stage, uint32_t stages) {
  constexpr int kChunks = STAGE_STEPS * kStepChunks<Math, PAIR_TILE>;
  const Chunk* first = static_cast<const Chunk*>(weights) + first_stage * kChunks;
  return started_pipe<kChunks>(AdjacentStages<kChunks>{first, stages});
}

// Multiplies this thread's two rows, from `row` on, by the next tile in the pipe.
template <class Math, class Pipe>
TENON_DEVICE void multiply_tile(PairProduct<Math>& product, Pipe& pipe, const Side& side, size_t row) {
  Chunk next[STAGE_STEPS][2];
  const auto fetch = [&](uint32_t first) {
#pragma unroll
    for (int i = 0; i < 2 * STAGE_STEPS; ++i)
      next[i / 2][i % 2] =
          load_chunk(side.straight + (row + i % 2) * side.pitch + first + (i / 2 * STEP_CHUNKS + quad_lane()) * 4);
  };
  fetch(0);
#pragma unroll 1
  for (uint32_t first = 0; first < side.pitch; first += kStageWords) {
    product.start(next, pipe.acquire());
    if (first + kStageWords < side.pitch) fetch(first + kStageWords);
    pipe.refill();
    product.wait();
    pipe.release();
  }
}

// The float64 sum over every `step`-th chunk of two rows, from chunk `first` on.
TENON_DEVICE double sum_directly(const PairParams& p, size_t row, size_t other_row, uint32_t first, uint32_t step) {
  const uint32_t pitch = p.sides[0].pitch;
  double sum = 0;
#pragma unroll 4
  for (uint32_t k = 4 * first; k < pitch; k += 4 * step) {
    const Four<float> x = load_four(p.sides[0].straight + row * pitch + k),
                      y = load_four(p.sides[1].straight + other_row * pitch + k);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const double t = double(x.at[c]) - y.at[c];
      sum += p.metric == METRIC_COSINE ? double(x.at[c]) * y.at[c] : t * t;
    }
  }
  return sum;
}

TENON_DEVICE float distance_of_sum(const PairParams& p, double sum) {
  return canonical<float>(p.metric == METRIC_COSINE    ? cosine_distance(sum)
                          : p.metric == METRIC_SQUARED ? sum
                                                       : sqrt(sum));
}

// A whole warp computes one pair.
TENON_DEVICE float distance_by_warp(const PairParams& p, size_t row, size_t other_row) {
  return distance_of_sum(p, warp_sum(sum_directly(p, row, other_row, threadIdx.x % 32, 32)));
}

}  // namespace tenon
