// Sparse convolution on tensor cores, where staged.cuh does not serve: for few rows, few channels, Turing and older,
// and float32 on Hopper.
//
// A block owns TILE_ROWS output rows and kWidth channels, or one split of their reduction, and writes once, without
// atomics. Each thread gathers its rows' neighbours straight into registers, a stage ahead (common/tile.cuh), and the
// packed weights stream through shared memory. The reduction runs over (tap, chunk of channels), so with few channels a
// stage covers several taps. The block takes the taps in rounds of as many as shared memory holds the table of.
#pragma once

#include "common/product.cuh"
#include "common/tile_output.cuh"
#include "common/weight_pipe.cuh"
#include "warp_rows.cuh"

namespace tenon {

constexpr uint32_t kRoundTaps = 27;

// So far on that it has no tap of any round.
constexpr uint32_t kNoStage = 1 << 27;

// A round's input rows, as [tap][row of the tile]. One more tap, without neighbours, stands for those of other rounds.
struct RoundTable {
  // The padding spreads the taps over the banks.
  Chunk entries[kRoundTaps + 1][TILE_ROWS / 4 + 2];
  Vector<uint32_t, BLOCK_THREADS / 32> used_by_warp;

  // Returns a bit for each tap that some row has.
  TENON_DEVICE uint32_t load(const MapView& map, const WarpRows& rows, uint32_t first_tap, uint32_t end_tap) {
    const uint32_t lane = threadIdx.x % 32, tap = first_tap + lane;
    Chunk* const target = lane <= kRoundTaps ? entries[lane] + threadIdx.x / 32 * (kWarpRows / 4) : nullptr;
    const uint32_t own = rows.copy_taps(map, tap, lane < kRoundTaps && tap < end_tap, target);
    if (lane == 0) used_by_warp.at[threadIdx.x / 32] = own;
    __syncthreads();
    uint32_t used = 0;
#pragma unroll
    for (const uint32_t of_warp : used_by_warp.at) used |= of_warp;
    return uniform(used);
  }

  // Of this thread's two rows.
  TENON_DEVICE uint2 inputs(uint32_t tap_in_round) const {
    return reinterpret_cast<const uint2*>(entries[min(tap_in_round, kRoundTaps)])[threadIdx.x / 4];
  }
};

// The stages that have a used tap of one round, in order, and then kNoStage. A warp looks at 32 stages at a time.
class UsedStages {
 public:
  UsedStages() = default;

  TENON_DEVICE UsedStages(const Divisor& tap_chunks, uint2 range, uint32_t first_tap, uint32_t used_taps)
      : first_(max(range.x, first_tap * tap_chunks.value / kStageChunks)),
        end_(min(range.y, ((first_tap + kRoundTaps) * tap_chunks.value + kStageChunks - 1) / kStageChunks)),
        first_tap_(first_tap),
        used_taps_(used_taps) {
    look(tap_chunks);
  }

  TENON_DEVICE uint32_t next(const Divisor& tap_chunks) {
    while (left_ == 0 && first_ + 32 < end_) first_ += 32, look(tap_chunks);
    const uint32_t stage = left_ == 0 ? kNoStage : first_ + __ffs(left_) - 1;
    left_ &= left_ - 1;
    return stage;
  }

 private:
  TENON_DEVICE void look(const Divisor& tap_chunks) {
    const uint32_t stage = first_ + threadIdx.x % 32, low = max(stage * kStageChunks / tap_chunks, first_tap_);
    const uint32_t taps = (stage * kStageChunks + kStageChunks - 1) / tap_chunks + 1 - low;
    left_ = __ballot_sync(kAllLanes, stage < end_ && (used_taps_ >> (low - first_tap_) & ((1u << taps) - 1)));
  }

  uint32_t first_, end_, first_tap_, used_taps_, left_;
};

template <int kChunks>
struct UsedWeights {
  const ConvParams* p;
  const Chunk* weights;
  UsedStages stages;

  TENON_DEVICE const Chunk* operator()() {
    const uint32_t stage = stages.next(p->group_chunks);
    return stage == kNoStage ? nullptr : weights + size_t{stage} * kChunks;
  }
};

// Where this thread's chunks of one stage come from.
struct Sources {
  uint2 rows[STAGE_STEPS];
  uint32_t chunks[STAGE_STEPS];

  TENON_DEVICE Sources(const ConvParams& p, const RoundTable& table, uint32_t first_tap, uint32_t stage) {
#pragma unroll
    for (int step = 0; step < STAGE_STEPS; ++step) {
      const uint32_t chunk = stage * kStageChunks + step * STEP_CHUNKS + quad_lane(), tap = chunk / p.group_chunks;
      chunks[step] = chunk - tap * p.group_chunks.value, rows[step] = table.inputs(tap - first_tap);
    }
  }

  TENON_DEVICE void fetch(const ConvParams& p, const Chunk* group, Chunk (&values)[STAGE_STEPS][2]) const {
#pragma unroll
    for (int step = 0; step < STAGE_STEPS; ++step) gather_rows(p, group, rows[step], chunks[step], values[step]);
  }
};

template <class Math, int kWidth>
TENON_DEVICE void tiled(const ConvParams& p) {
  using T = Element<Math>;
  constexpr int kChunks = STAGE_STEPS * kStepChunks<Math, kWidth>;
  __shared__ RoundTable table;
  const Tile tile(p.tiles, blockIdx.x);
  const WarpRows rows(p.map, tile.row_tile);
  WeightPipe<kChunks, UsedWeights<kChunks>> pipe;
  const uint32_t all_stages = p.tiles.steps / STAGE_STEPS;
  const uint2 range = split_range(p.tiles, all_stages);
  const uint32_t end_tap = min((range.y * kStageChunks - 1) / p.group_chunks + 1, p.map.taps);
  const Chunk* const group = static_cast<const Chunk*>(p.features.data) + tile.group * p.group_chunks.value;
  const Chunk* const weights =
      static_cast<const Chunk*>(p.tiles.weights) + size_t{tile.column_tile} * all_stages * kChunks;
  Product<Math, kWidth, STAGE_STEPS> product;

#pragma unroll 1
  for (uint32_t first_tap = range.x * kStageChunks / p.group_chunks; first_tap < end_tap; first_tap += kRoundTaps) {
    // 1. Copy the round's part of the map, and find the stages in which some row has a neighbour.
    UsedStages stages(p.group_chunks, range, first_tap, table.load(p.map, rows, first_tap, end_tap));
    const UsedWeights<kChunks> source{&p, weights, stages};

    // 2. Start the first one's loads.
    uint32_t stage = stages.next(p.group_chunks);
    Chunk next[STAGE_STEPS][2];
    Sources(p, table, first_tap, stage).fetch(p, group, next);
    pipe.start(source);
    uint32_t following = stages.next(p.group_chunks);
    Sources sources(p, table, first_tap, following);

    // 3. Multiply each while the rows of the next arrive, and the table is read for the one after.
#pragma unroll 1
    while (stage != kNoStage) {
      product.take(next);
      sources.fetch(p, group, next);
      product.start(pipe.acquire());
      pipe.refill();
      stage = following, following = stages.next(p.group_chunks);
      sources = Sources(p, table, first_tap, following);
      product.wait();
      pipe.release();
    }
    if (first_tap + kRoundTaps < end_tap) __syncthreads();
  }

  // 4. Apply the epilogue, or hand on the sums of a split.
  const OutputRow outputs[2] = {rows.output(p, 0), rows.output(p, 1)};
  output_tile<T, kWidth>(p.tiles, p.epilogue, tile, outputs, product.totals());
}

template <class T>
TENON_DEVICE void merge(const ConvParams& p) {
  const Tile tile(p.tiles, blockIdx.x);
  const WarpRows rows(p.map, tile.row_tile);
  const OutputRow outputs[2] = {rows.output(p, 0), rows.output(p, 1)};
  merge_patch<T>(p.tiles, p.epilogue, tile, outputs);
}

}  // namespace tenon

// The numbers of blocks must agree with `resident_blocks` in the host's plan.
#define TENON_TILED(Math, width, blocks) \
  TENON_RESIDENT_KERNEL(sparse_tiled_##Math##_##width, ConvParams, blocks) { tenon::tiled<Math, width>(p); }
#define TENON_MERGE(T) \
  TENON_KERNEL(sparse_merge_##T, ConvParams) { tenon::merge<T>(p); }
#define TENON_ALL_WIDTHS(Math)              \
  TENON_TILED(Math, 32, TENON_BLOCKS(3, 4)) \
  TENON_TILED(Math, 64, TENON_BLOCKS(2, 3)) \
  TENON_TILED(Math, 128, 2)                 \
  TENON_TILED(Math, 256, 1)
