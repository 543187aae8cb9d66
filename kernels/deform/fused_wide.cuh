// The fused kernel for tiles of 256 channels on mma.sync.
//
// A warp has no registers for two strips of that many sums, and with one its loads of the weights would take twice as
// much of the data path as the sampling. Here a warp samples a strip of 16 pixels, but a step ahead and into shared
// memory. A team of four warps then multiplies all four of its strips, each warp by a quarter of the tile's columns.
//
// Shared memory holds a ring of steps of weights, and two steps of samples as [step][instruction][thread]: the very
// registers that the thread would have given the instruction.
#pragma once

#include "fused.cuh"

#if TENON_AMPERE_CLASS
namespace tenon {

constexpr int kTeamColumns = 64;

template <class Math>
class TeamProduct {
 public:
  static constexpr int kWidth = 256, kTeam = kWidth / kTeamColumns, kStripSums = kTeamColumns / 2;
  // [strip of the team][sum], each strip as Product has it.
  float sums[kTeam * kStripSums] = {};

  static TENON_DEVICE uint32_t member() { return threadIdx.x / 32 % kTeam; }
  // The thread that samples the same rows of the team's `strip`-th strip.
  static TENON_DEVICE uint32_t thread_of(uint32_t strip) { return threadIdx.x + (strip - member()) * 32; }

  // The block must meet before `add` takes this step.
  static TENON_DEVICE void publish(int step, const Chunk (&rows)[2]) {
    Chunk operands[2];
    arrange<Math>(rows, reinterpret_cast<uint32_t(*)[4]>(operands), nullptr);
#pragma unroll
    for (int half = 0; half < 2; ++half) operand(step, half, threadIdx.x) = operands[half];
  }

  TENON_DEVICE void add(int step, const Chunk* weights) {
    Chunk a[kTeam][2];
#pragma unroll
    for (int i = 0; i < 2 * kTeam; ++i) a[i % kTeam][i / kTeam] = operand(step, i / kTeam, thread_of(i % kTeam));
    const Chunk* const row = weights + threadIdx.x % 32 / 8 * kWidth + member() * kTeamColumns + threadIdx.x % 8;
#pragma unroll
    for (int column = 0; column < kTeamColumns; column += 8) {
      const Chunk b = load_matrices(row + column);
#pragma unroll
      for (int i = 0; i < 2 * kTeam; ++i) {
        const int strip = i % kTeam, half = i / kTeam;
        mma<Math>(sums + strip * kStripSums + column / 2, a[strip][half].at, b.at[2 * half], b.at[2 * half + 1]);
      }
    }
  }

 private:
  static TENON_DEVICE Chunk& operand(int step, int half, uint32_t thread) {
    constexpr uint32_t kRingChunks = PIPE_HEADER_BYTES / CHUNK_BYTES + PIPE_SLOTS * kStepChunks<Math, kWidth>;
    return dynamic_shared()[kRingChunks + (step * 2 + half) * BLOCK_THREADS + thread];
  }
};

template <class Math>
TENON_DEVICE void fused_wide(const ConvParams& p) {
  using T = Element<Math>;
  using Team = TeamProduct<Math>;
  static_assert(STAGE_STEPS == 2);
  constexpr int kChunks = kStepChunks<Math, Team::kWidth>;
  const Tile tile(p.tiles, blockIdx.x);
  const StepRange range(p, tile, kChunks);
  const int steps = range.steps;
  SampleStream<T> stream(p, tile, range.first);
  auto pipe = started_pipe<kChunks>(AdjacentStages<kChunks>{range.weights, uint32_t(steps)});
  stream.start(p);
  Team team;
  Corners corners[2];
  CornerWeights<T> corner_weights[2];
  const auto fetch = [&](int step, bool more) {
#pragma unroll
    for (int r = 0; r < 2; ++r) corners[r] = stream.fetch(p, step, r), corner_weights[r] = stream.weights(r);
    stream.advance(p, step, more);
  };
  const auto publish = [&](int step) {
    Team::publish(step, {blend<T>(corners[0], corner_weights[0]), blend<T>(corners[1], corner_weights[1])});
  };

  // 1. Multiply each step while the corners of the next arrive. In half types, one team samples while the other
  // multiplies; TF32 measures slower that way.
  const bool samples_first = sizeof(T) == 2 && threadIdx.x >= BLOCK_THREADS / 2;
  fetch(0, steps > 1), publish(0), fetch(1, steps > 2);
#pragma unroll 1
  for (int left = steps; left > 0; left -= STAGE_STEPS) {
#pragma unroll
    for (int i = 0; i < STAGE_STEPS && i < left; ++i) {
      const Chunk* const weights = pipe.acquire();
      if (!samples_first) team.add(i, weights);
      if (i + 1 < left) publish(1 - i), fetch(i, i + 3 < left);
      if (samples_first) team.add(i, weights);
      pipe.release();
    }
  }

  // 2. Hand each strip on as the thread that sampled it would.
  output_strips<T, kTeamColumns, Team::kTeam>(p, tile, Team::member() * kTeamColumns, team.sums, Team::thread_of);
}

}  // namespace tenon

#define TENON_FUSED_WIDE(Math) \
  TENON_RESIDENT_KERNEL(deform_fused_##Math##_256, ConvParams, 1) { tenon::fused_wide<Math>(p); }
#else
#define TENON_FUSED_WIDE(Math) TENON_FUSED(Math, 256)
#endif
