// Sparse convolution on tensor cores. A block owns TILE_ROWS output rows, gathers their neighbours through the map
// and writes once, without atomics. See common/tile.cuh for who holds what.
//
// The reduction runs over (tap, chunk of channels), so with few channels a stage covers several taps. A block first
// lists the stages in which any of its rows has a neighbour, and skips the rest. Split s takes every splits-th stage.
#pragma once

#include "common/product.cuh"
#include "common/tile_output.cuh"
#include "common/weight_pipe.cuh"
#include "geometry.cuh"

namespace tenon {

constexpr uint32_t kStageChunks = STAGE_STEPS * STEP_CHUNKS;

// The map's bytes are the caller's, so every row that comes from them is checked.
TENON_DEVICE OutputRow tile_row(const ConvParams& p, const Tile& tile, int r, uint32_t& row) {
  const MapView& map = p.map;
  const uint32_t position = tile.row_tile * TILE_ROWS + first_tile_row() + r;
  row = map.order && position < map.rows ? __ldg(map.order + position) : position;
  OutputRow output = OutputRow::at(p.epilogue, row < map.rows, row);
  output.padding = position >= clamped_count(map.count, map.rows);
  return output;
}

// This thread's two rows of the table; null where there is none.
struct TableRows {
  const int32_t* entries[2];

  TENON_DEVICE TableRows(const ConvParams& p, const Tile& tile) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      uint32_t row;
      const OutputRow output = tile_row(p, tile, r, row);
      entries[r] = output.present && !output.padding ? p.map.table + size_t{row} * p.map.taps : nullptr;
    }
  }

  TENON_DEVICE int32_t at(const ConvParams& p, int r, uint32_t tap) const {
    return entries[r] && tap < p.map.taps ? __ldg(entries[r] + tap) : -1;
  }
};

struct StageList {
  uint32_t used_taps[MAX_TAPS / 32];
  uint16_t turns[MAX_BLOCK_STAGES];
  uint32_t count;

  TENON_DEVICE uint32_t stage(const ConvParams& p, uint32_t index) const {
    return turns[index] * p.tiles.splits + blockIdx.y;
  }

  TENON_DEVICE void build(const ConvParams& p, const TableRows& rows) {
    static_assert(MAX_TAPS / 32 == BLOCK_THREADS);
    used_taps[threadIdx.x] = 0;
    __syncthreads();
    for (uint32_t first = 0; first < p.map.taps; first += 32) {
      uint32_t used = 0;
#pragma unroll
      for (uint32_t i = 0; i < 32; i += 4) {
        const uint32_t bit = i + quad_lane();
        used |= uint32_t((rows.at(p, 0, first + bit) & rows.at(p, 1, first + bit)) >= 0) << bit;
      }
      used = across_warp(used, [](uint32_t a, uint32_t b) { return a | b; });
      if (threadIdx.x % 32 == 0) atomicOr(used_taps + first / 32, used);
    }
    __syncthreads();
    if (threadIdx.x < 32) list_used_stages(p);
    __syncthreads();
  }

 private:
  TENON_DEVICE void list_used_stages(const ConvParams& p) {
    uint32_t listed = 0;
    for (uint32_t first = 0; first * p.tiles.splits < p.tiles.steps / STAGE_STEPS; first += 32) {
      const uint32_t turn = first + threadIdx.x, chunk = (turn * p.tiles.splits + blockIdx.y) * kStageChunks;
      const uint32_t last_tap = min((chunk + kStageChunks - 1) / p.group_chunks, p.map.taps - 1);
      bool used = false;
      for (uint32_t tap = chunk / p.group_chunks; tap <= last_tap; ++tap) used |= used_taps[tap / 32] >> tap % 32 & 1;
      const uint32_t lanes = __ballot_sync(kAllLanes, used);
      if (used) turns[listed + __popc(lanes & ((1u << threadIdx.x) - 1))] = turn;
      listed += __popc(lanes);
    }
    if (threadIdx.x == 0) count = listed;
  }
};

// The input rows and channels of this thread's chunks in one stage.
struct Sources {
  uint32_t rows[STAGE_STEPS][2];
  uint32_t chunks[STAGE_STEPS];

  TENON_DEVICE Sources(const ConvParams& p, const TableRows& table, uint32_t stage) {
#pragma unroll
    for (int step = 0; step < STAGE_STEPS; ++step) {
      const uint32_t chunk = stage * kStageChunks + step * STEP_CHUNKS + quad_lane(), tap = chunk / p.group_chunks;
      chunks[step] = chunk - tap * p.group_chunks.value;
#pragma unroll
      for (int r = 0; r < 2; ++r) rows[step][r] = table.at(p, r, tap);
    }
  }

  template <class T>
  TENON_DEVICE void fetch(const ConvParams& p, const T* group, Chunk (&values)[STAGE_STEPS][2]) const {
    const int64_t* strides = p.features.strides;
    const auto each = [&](auto load) {
#pragma unroll
      for (int i = 0; i < 2 * STAGE_STEPS; ++i) {
        const uint32_t row = rows[i / 2][i % 2];
        values[i / 2][i % 2] =
            row < p.map.input_rows ? load(group + row * strides[0], chunks[i / 2] * kChunkElements<T>) : Chunk{};
      }
    };
    if (p.whole_chunks) each([&](const T* row, uint32_t channel) { return load_chunk(row + channel); });
    else
      each([&](const T* row, uint32_t channel) {
        return gather_elements(row + channel * strides[1], strides[1], p.group_channels - channel);
      });
  }
};

template <class Math, int kWidth>
TENON_DEVICE void tiled(const ConvParams& p) {
  using T = Element<Math>;
  constexpr int kChunks = STAGE_STEPS * kStepChunks<Math, kWidth>;
  __shared__ StageList list;
  const Tile tile(p.tiles, blockIdx.x);
  const TableRows table(p, tile);
  list.build(p, table);
  const uint32_t stages = list.count;
  Product<Math, kWidth, STAGE_STEPS> product;

  if (stages > 0) {
    const T* group = element<T>(p.features, tile.group * p.group_channels * p.features.strides[1]);
    const auto sources_of = [&](uint32_t index) { return Sources(p, table, list.stage(p, min(index, stages - 1))); };
    Chunk next[STAGE_STEPS][2];
    sources_of(0).fetch(p, group, next);
    Sources after_next = sources_of(1);

    const Chunk* weights =
        static_cast<const Chunk*>(p.tiles.weights) + size_t{tile.column_tile} * (p.tiles.steps / STAGE_STEPS) * kChunks;
    const auto source = [&](uint32_t index) { return weights + size_t{list.stage(p, index)} * kChunks; };
    WeightPipe<kChunks, decltype(source)> pipe(p.tiles, stages, source);
#pragma unroll 1
    for (uint32_t index = 0; index < stages; ++index) {
      Chunk rows[STAGE_STEPS][2];
      memcpy(rows, next, sizeof rows);
      if (index + 1 < stages) after_next.fetch(p, group, next);
      product.start(rows, pipe.acquire());
      after_next = sources_of(index + 2);
      product.wait();
      pipe.release();
    }
  }

  uint32_t row;
  const OutputRow rows[2] = {tile_row(p, tile, 0, row), tile_row(p, tile, 1, row)};
  output_tile<T, kWidth>(p.tiles, p.epilogue, tile, rows, product.totals());
}

template <class T>
TENON_DEVICE void merge(const ConvParams& p) {
  const Tile tile(p.tiles, blockIdx.x);
  uint32_t row;
  const OutputRow rows[2] = {tile_row(p, tile, 0, row), tile_row(p, tile, 1, row)};
  merge_patch<T>(p.tiles, p.epilogue, tile, rows);
}

}  // namespace tenon

// `blocks` must agree with `resident_blocks` in the host's plan.
#define TENON_TILED(Math, width, blocks) \
  TENON_RESIDENT_KERNEL(sparse_tiled_##Math##_##width, ConvParams, blocks) { tenon::tiled<Math, width>(p); }
#define TENON_MERGE(T) \
  TENON_KERNEL(sparse_merge_##T, ConvParams) { tenon::merge<T>(p); }
#define TENON_ALL_WIDTHS(Math) \
  TENON_TILED(Math, 32, 3)     \
  TENON_TILED(Math, 64, 2)     \
  TENON_TILED(Math, 128, 2)    \
  TENON_TILED(Math, 256, 1)
