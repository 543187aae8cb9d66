// The fused kernel for tiles of 256 channels on mma.sync.
//
// Where each warp multiplies its own 16 pixels, it loads all of a step's weights, and those loads take twice as much of
// the data path as the sampling. Here a warp still samples a strip of 16 pixels, but a step ahead and into shared
// memory. A team of four warps then multiplies all four of its strips, each warp by a quarter of the tile's columns.
//
// Shared memory holds a ring of steps of weights, and two steps of samples as [step][instruction][thread]: the very
// registers that the thread would have given the instruction.
#pragma once

#include "fused.cuh"

// As `samples_ahead` in the plan has it. Hopper has wgmma, and its splits need clusters.
#if __CUDA_ARCH__ >= 800 && __CUDA_ARCH__ != 900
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
  const uint2 range = split_range(p.tiles, p.tiles.steps / p.repeat);
  const int steps = (range.y - range.x) * p.repeat.value;
  const Chunk* weights = static_cast<const Chunk*>(p.tiles.weights) +
                         (size_t{tile.column_tile} * p.tiles.steps + range.x * p.repeat.value) * kChunks;
  SampleStream<T> stream(p, tile, range.x);
  auto pipe = started_pipe<kChunks>(AdjacentStages<kChunks>{weights, uint32_t(steps)});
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

  // 1. Multiply each step while the corners of the next arrive.
  fetch(0, steps > 1), publish(0), fetch(1, steps > 2);
#pragma unroll 1
  for (int left = steps; left > 0; left -= STAGE_STEPS) {
#pragma unroll
    for (int i = 0; i < STAGE_STEPS && i < left; ++i) {
      team.add(i, pipe.acquire());
      if (i + 1 < left) publish(1 - i), fetch(i, i + 3 < left);
      pipe.release();
    }
  }

  // 2. Hand each strip on as the thread that sampled it would.
  constexpr int kPatches = kTeamColumns / PATCH_COLUMNS;
  if (p.tiles.partial_sums) {
    float4* const own =
        partial_sums(p.tiles, blockIdx.y) - threadIdx.x + Team::member() * Team::kStripSums / 4 * BLOCK_THREADS;
#pragma unroll
    for (int strip = 0; strip < Team::kTeam; ++strip)
      store_partial(own + Team::thread_of(strip),
                    reinterpret_cast<float(&)[Team::kStripSums]>(team.sums[strip * Team::kStripSums]));
    return;
  }
  // Shifting the registers down keeps one copy of the epilogue's code.
#pragma unroll 1
  for (int patch = 0; patch < Team::kTeam * kPatches; ++patch) {
    const int further = (patch / kPatches - int(Team::member())) * 16;
    const OutputRow rows[2] = {tile_pixel(p, tile, further).output(p.epilogue),
                               tile_pixel(p, tile, further + 1).output(p.epilogue)};
    finish_patch<T>(p.epilogue, tile, rows, Team::member() * kPatches + patch % kPatches, team.sums);
#pragma unroll
    for (int i = 0; i + kPatchSums < Team::kWidth / 2; ++i) team.sums[i] = team.sums[i + kPatchSums];
  }
}

}  // namespace tenon

#define TENON_FUSED_WIDE(Math) \
  TENON_RESIDENT_KERNEL(deform_fused_##Math##_256, ConvParams, 1) { tenon::fused_wide<Math>(p); }
#else
#define TENON_FUSED_WIDE(Math) TENON_FUSED(Math, 256)
#endif
