// Who holds what in a gathered product.
//
// A block computes TILE_ROWS output rows by kWidth output channels, and each warp sixteen whole rows of that.
// The four lanes of a quad share two adjacent rows. In one step of the reduction, lane t of the quad gathers
// chunk t of both rows from global memory straight into the registers that the tensor cores read, so the
// gathered operand never passes through shared memory.
//
// That fixes an order of the reduction and of the columns, which the packed weights follow:
//  - One step of a tile is [pass][word][column] chunks. Each holds that word of the four lanes' weight chunks.
//  - The columns are permuted so that a lane's sums are runs of adjacent channels, and a quad's four runs adjacent too.
#pragma once

#include "hopper.cuh"

namespace tenon {

// Math is f16, bf16, tf32 or f32.
template <class Math>
struct ElementOf {
  using type = Math;
};
template <>
struct ElementOf<tf32> {
  using type = float;
};
template <class Math>
using Element = typename ElementOf<Math>::type;

template <class Math>
constexpr bool kOnTensorCores =
#if __CUDA_ARCH__ >= 800
    !kSame<Math, f64>;
#elif __CUDA_ARCH__ >= 750
    kSame<Math, f16>;
#else
    false;
#endif

template <class Math>
constexpr int kPasses = kSame<Math, f32> ? 2 : 1;

// A word of an operand as the tensor cores take it. Only float32 has a `rest`; see product.cuh.
struct OperandWord {
  uint32_t main, rest;
};

enum class Factor { rows, weights };

// For a factor that is converted in the main loop: TF32 does rows faster, and only float32's remainders must pair up.
template <class Math, Factor kFactor>
constexpr Factor kUnpacked = kSame<Math, tf32> ? Factor::rows : kFactor;

template <class Math, Factor kFactor>
TENON_DEVICE OperandWord operand_word(uint32_t bits) {
  const float value = __uint_as_float(bits);
  if constexpr (sizeof(Element<Math>) == 2 || !kOnTensorCores<Math>) {
    return {bits, 0};
  } else if constexpr (kSame<Math, tf32>) {
    if constexpr (kFactor == Factor::rows) return {nudged_for_tf32(value), 0};
    else return {fabsf(value) < kLargestRoundable ? round_to_tf32(value) : bits, 0};
  } else {
    // Only the remainder may be infinite or NaN. It meets the other factor whole, so an infinity keeps its sign.
    const float whole = within_roundable(value);
    const uint32_t main = round_to_tf32(whole);
    const float remainder = value - __uint_as_float(main);
    return {main, kFactor == Factor::rows ? pack_pair<bf16>(remainder, whole) : pack_pair<bf16>(whole, remainder)};
  }
}

template <class Math, int kWidth>
constexpr int kStepChunks = kPasses<Math> * STEP_CHUNKS * kWidth;

constexpr uint32_t kStageChunks = STAGE_STEPS * STEP_CHUNKS;

// The channels of one patch that a lane holds.
constexpr int kLaneChannels = PATCH_COLUMNS / 4;

TENON_DEVICE uint32_t quad_lane() { return threadIdx.x % 4; }

// The first of a thread's two rows within the tile.
TENON_DEVICE uint32_t first_tile_row(uint32_t thread = threadIdx.x) { return thread / 4 * 2; }

// The channel, counted within the tile, whose weights go to `column`, for runs of 4 or 8 channels.
TENON_DEVICE uint32_t channel_of_column(uint32_t column, uint32_t run = kLaneChannels) {
  const uint32_t within = column & (4 * run - 1);
  return column - within + within % 8 / 2 * run + within / 8 * 2 + within % 2;
}

TENON_DEVICE uint32_t column_of_channel(uint32_t channel, uint32_t run) {
  const uint32_t within = channel % (4 * run);
  return channel - within + within % run / 2 * 8 + within / run * 2 + within % 2;
}

// Which of a Product's sums is that of row r and of the lane's channel `index`, counted across the patches.
TENON_DEVICE constexpr int sum_index(int r, int index) { return index / 2 * 4 + 2 * r + index % 2; }

// That channel, counted within the tile, for runs of kLaneChannels.
TENON_DEVICE uint32_t lane_channel(uint32_t index, uint32_t lane = quad_lane()) {
  return index / kLaneChannels * PATCH_COLUMNS + lane * kLaneChannels + index % kLaneChannels;
}

// Where a tile lies in the output. Tiles of the same rows are adjacent, so they find those rows in L2.
struct Tile {
  uint32_t row_tile;
  uint32_t column_tile;  // across all groups
  uint32_t group;
  uint32_t first_channel;
  uint32_t channels;  // up to the end of the group

  TENON_DEVICE Tile(const TileParams& p, uint32_t index) {
    row_tile = index / p.all_column_tiles;
    column_tile = index % p.all_column_tiles;
    group = column_tile / p.column_tiles;
    const uint32_t in_group = column_tile % p.column_tiles * p.width;
    first_channel = group * p.group_columns + in_group;
    channels = p.group_columns - in_group;
  }
};

// This block's share, as [x, y), of `count` pieces of a split reduction.
TENON_DEVICE uint2 split_range(const TileParams& p, uint32_t count) {
  if (p.splits == 1) return {0, count};
  return {count * blockIdx.y / p.splits, count * (blockIdx.y + 1) / p.splits};
}

}  // namespace tenon
