// Sparse convolution for layers whose weights fit in L1. Each warp works alone: it skips the steps in which none of its
// rows has a neighbour, and reads the weights straight into registers.
//
// Rows, steps and lanes are as in common/tile.cuh, but a step's weights are [pass][column][lane] chunks.
#include "common/product.cuh"
#include "common/tile_output.cuh"
#include "warp_rows.cuh"

namespace tenon {

struct WarpTable {
  // The input rows, as [tap][row]. The padding spreads the taps over the banks.
  Chunk entries[NARROW_TAPS][kWarpRows / 4 + 1];
  uint8_t steps[NARROW_STEPS];

  // Returns how many steps it has listed.
  TENON_DEVICE uint32_t load(const ConvParams& p, const WarpRows& rows) {
    static_assert(NARROW_TAPS == 32 && NARROW_STEPS <= 256);
    const uint32_t lane = threadIdx.x % 32, used_taps = rows.copy_taps(p.map, lane, lane < p.map.taps, entries[lane]);
    uint32_t listed = 0;
    for (uint32_t first = 0; first < p.tiles.steps; first += 32) {
      const uint32_t step = first + lane, low = step * STEP_CHUNKS / p.group_chunks;
      const uint32_t taps = (step * STEP_CHUNKS + STEP_CHUNKS - 1) / p.group_chunks - low + 1;
      const bool used = low < NARROW_TAPS && (used_taps >> low & ((1u << taps) - 1));
      const uint32_t lanes = __ballot_sync(kAllLanes, used);
      if (used) steps[listed + __popc(lanes & ((1u << lane) - 1))] = step;
      listed += __popc(lanes);
    }
    __syncwarp();
    return listed;
  }
};

struct GatheredStep {
  uint32_t step;
  Chunk rows[2];

  TENON_DEVICE void fetch(const ConvParams& p, const WarpTable& table, const Chunk* group, uint32_t index) {
    step = table.steps[index];
    const uint32_t chunk = step * STEP_CHUNKS + quad_lane(), tap = chunk / p.group_chunks;
    const uint2 inputs = reinterpret_cast<const uint2*>(table.entries[tap % NARROW_TAPS])[threadIdx.x % 32 / 4];
    gather_rows(p, group, tap < NARROW_TAPS ? inputs : uint2{~0u, ~0u}, chunk - tap * p.group_chunks.value, rows);
  }
};

template <class Math, int kWidth>
TENON_DEVICE void multiply_step(float (&sums)[kWidth / 2], const Chunk (&rows)[2], const Chunk* weights) {
  uint32_t main[2][4], rest[2][4];
  arrange<Math>(rows, main, rest);
#pragma unroll
  for (int column = 0; column < kWidth; column += 8) {
    const Chunk b = load_chunk(weights + column * STEP_CHUNKS);
    float* const target = sums + column / 2;
    if constexpr (kSame<Math, f32>) {
      // Tensor cores truncate as they add, so each step starts from zero.
      const Chunk b_rest = load_chunk(weights + (kWidth + column) * STEP_CHUNKS);
      float part[4] = {};
      mma<bf16>(part, rest[0], b_rest.at[0], b_rest.at[1]), mma<bf16>(part, rest[1], b_rest.at[2], b_rest.at[3]);
      mma<tf32>(part, main[0], b.at[0], b.at[1]), mma<tf32>(part, main[1], b.at[2], b.at[3]);
#pragma unroll
      for (int i = 0; i < 4; ++i) target[i] += part[i];
    } else {
      mma<Math>(target, main[0], b.at[0], b.at[1]), mma<Math>(target, main[1], b.at[2], b.at[3]);
    }
  }
}

template <class Math, int kWidth>
TENON_DEVICE void narrow_layer(const ConvParams& p) {
  // The steps whose rows are on their way at a time: as many as the registers allow.
  constexpr int kAhead = kWidth * kPasses<Math> == 16 ? 2 : 1, kChunks = kStepChunks<Math, kWidth>;
  __shared__ WarpTable tables[BLOCK_THREADS / 32];
  WarpTable& table = tables[threadIdx.x / 32];
  const Tile tile(p.tiles, blockIdx.x);
  const WarpRows rows(p.map, tile.row_tile);
  const uint32_t listed = table.load(p, rows);

  const Chunk* const group = static_cast<const Chunk*>(p.features.data) + tile.group * p.group_chunks.value;
  const Chunk* const weights = static_cast<const Chunk*>(p.tiles.weights) +
                               size_t{tile.column_tile} * p.tiles.steps * kChunks + threadIdx.x % 32;
  float sums[kWidth / 2] = {};
  GatheredStep ahead[kAhead];
#pragma unroll
  for (uint32_t i = 0; i < kAhead && i < listed; ++i) ahead[i].fetch(p, table, group, i);
#pragma unroll 1
  for (uint32_t index = 0; index < listed;) {
#pragma unroll
    for (int i = 0; i < kAhead && index < listed; ++i, ++index) {
      multiply_step<Math, kWidth>(sums, ahead[i].rows, weights + ahead[i].step * kChunks);
      if (index + kAhead < listed) ahead[i].fetch(p, table, group, index + kAhead);
    }
  }

  const OutputRow outputs[2] = {rows.output(p, 0), rows.output(p, 1)};
  finish_patch<Element<Math>, kWidth / 4>(p.epilogue, tile, outputs, 0, sums);
}

}  // namespace tenon

// The plan does not choose these before sm_80.
#define TENON_NARROW(Math, width, blocks)                                     \
  TENON_RESIDENT_KERNEL(sparse_narrow_##Math##_##width, ConvParams, blocks) { \
    if constexpr (__CUDA_ARCH__ >= 800) tenon::narrow_layer<Math, width>(p);  \
  }
#define TENON_BOTH_WIDTHS(Math, blocks) TENON_NARROW(Math, 16, 4) TENON_NARROW(Math, 32, blocks)
TENON_BOTH_WIDTHS(f16, 4)
TENON_BOTH_WIDTHS(bf16, 4)
TENON_BOTH_WIDTHS(tf32, 4)
TENON_BOTH_WIDTHS(f32, 3)
