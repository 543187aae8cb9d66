// Rewrites weights in the layout that tile.cuh describes.
#pragma once

#include "tile.cuh"

namespace tenon {

// Stores one chunk for each pass.
template <class Math>
TENON_DEVICE void store_weights(Chunk* target, size_t pass_chunks, const Chunk& words) {
  Chunk main, rest;
#pragma unroll
  for (int t = 0; t < STEP_CHUNKS; ++t) {
    const OperandWord word = operand_word<Math, Factor::weights>(words.at[t]);
    main.at[t] = word.main, rest.at[t] = word.rest;
  }
  *target = main;
  if constexpr (kPasses<Math> == 2) target[pass_chunks] = rest;
}

// Packs PACK_SPAN steps of PACK_SPAN columns. `chunk_of(group, channel, step, lane)` returns the weights of an
// output channel that meet the chunk which that lane of a quad gathers in that step.
template <class Math, int kRun = kChunkElements<Element<Math>>, class ChunkOf>
TENON_DEVICE void pack_weights(const TileParams& p, uint32_t block, ChunkOf chunk_of) {
  static_assert(PACK_SPAN * PACK_SPAN * STEP_CHUNKS == BLOCK_THREADS);
  __shared__ Chunk staged[PACK_SPAN][PACK_SPAN * STEP_CHUNKS + 1];
  const uint32_t step_blocks = (p.steps + PACK_SPAN - 1) / PACK_SPAN, column_blocks = p.width / PACK_SPAN;
  const uint32_t first_step = block % step_blocks * PACK_SPAN;
  const uint32_t first_column = block / step_blocks % column_blocks * PACK_SPAN;
  const Tile tile(p, block / step_blocks / column_blocks);
  const uint32_t warp = threadIdx.x / 32, lane = threadIdx.x % 32;

  // A warp reads along one channel's weights...
  const uint32_t channel = channel_of_column(first_column + warp, kRun);
  const bool present = channel < tile.channels && first_step + lane / 4 < p.steps;
  staged[warp][lane] =
      present ? chunk_of(tile.group, tile.first_channel + channel, first_step + lane / 4, lane % 4) : Chunk{};
  __syncthreads();

  // ...and writes across the columns of one step.
  const uint32_t step = first_step + warp, word = lane / PACK_SPAN, column = lane % PACK_SPAN;
  if (step >= p.steps) return;
  Chunk words;
#pragma unroll
  for (int t = 0; t < STEP_CHUNKS; ++t) words.at[t] = staged[column][warp * STEP_CHUNKS + t].at[word];
  const size_t pass_chunks = STEP_CHUNKS * p.width;
  Chunk* target = static_cast<Chunk*>(p.weights) +
                  (size_t{tile.column_tile} * p.steps + step) * kPasses<Math> * pass_chunks + word * p.width +
                  first_column + column;
  store_weights<Math>(target, pass_chunks, words);
  // Weights travel in whole stages, so the step after the very last is copied too, though never used.
  static_assert(STAGE_STEPS == 2);
  if (step + 1 == p.steps && tile.column_tile + 1 == p.all_column_tiles.value)
    store_weights<Math>(target + kPasses<Math> * pass_chunks, pass_chunks, Chunk{});
}

}  // namespace tenon
