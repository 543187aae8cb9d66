// A warp's rows of a tile, and their neighbours. The map's bytes are the caller's, so every row that comes from them is
// checked.
#pragma once

#include "common/epilogue.cuh"
#include "common/tile.cuh"
#include "geometry.cuh"

namespace tenon {

constexpr uint32_t kWarpRows = 16;

// The output row at one position of the map's order, with a mark if it is past the count.
struct MarkedRow {
  static constexpr uint32_t kPadding = 1u << 31;
  uint32_t word;

  TENON_DEVICE explicit MarkedRow(uint32_t marked) : word(marked) {}

  TENON_DEVICE MarkedRow(const MapView& map, uint32_t position) {
    const uint32_t row = map.order && position < map.rows ? __ldg(map.order + position) : position;
    word = min(row, map.rows) | (position < clamped_count(map.count, map.rows) ? 0 : kPadding);
  }

  TENON_DEVICE OutputRow output(const ConvParams& p) const {
    const uint32_t row = word & ~kPadding;
    OutputRow output = OutputRow::at(p.epilogue, row < p.map.rows, row);
    output.padding = word & kPadding;
    return output;
  }
};

// Lane i holds row i.
class WarpRows {
 public:
  TENON_DEVICE WarpRows(const MapView& map, uint32_t row_tile)
      : row_(MarkedRow(map, row_tile * TILE_ROWS + threadIdx.x / 32 * kWarpRows + threadIdx.x % kWarpRows).word) {}

  // Each lane copies all the rows' entries of one tap to `target`, unless that is null; they are -1 unless `wanted`.
  // Returns a bit for each lane that found a neighbour.
  TENON_DEVICE uint32_t copy_taps(const MapView& map, uint32_t tap, bool wanted, Chunk* target) const {
    const uint32_t limit = wanted ? map.rows : 0;
    Chunk entries[kWarpRows / 4];
#pragma unroll
    for (uint32_t i = 0; i < kWarpRows; ++i) {
      const uint32_t row = __shfl_sync(kAllLanes, row_, i);
      entries[i / 4].at[i % 4] = row < limit ? __ldg(advanced(map.table + tap, row, map.taps * sizeof(int32_t))) : -1;
    }
    uint32_t lowest = ~0u;
#pragma unroll
    for (uint32_t i = 0; i < kWarpRows; ++i) lowest = min(lowest, entries[i / 4].at[i % 4]);
#pragma unroll
    for (uint32_t i = 0; i < kWarpRows / 4; ++i) {
      if (target) target[i] = entries[i];
    }
    return __ballot_sync(kAllLanes, lowest < map.input_rows);
  }

  // This thread's row r.
  TENON_DEVICE OutputRow output(const ConvParams& p, int r) const {
    return MarkedRow(__shfl_sync(kAllLanes, row_, first_tile_row() % kWarpRows + r)).output(p);
  }

 private:
  uint32_t row_;
};

// One chunk of two input rows, or zeros for one that is absent.
TENON_DEVICE void gather_rows(const ConvParams& p, const Chunk* group, uint2 rows, uint32_t chunk, Chunk (&values)[2]) {
  const Chunk* const first = advanced(group, chunk, CHUNK_BYTES);
  values[0] = rows.x < p.map.input_rows ? load_chunk(advanced(first, rows.x, p.row_bytes)) : Chunk{};
  values[1] = rows.y < p.map.input_rows ? load_chunk(advanced(first, rows.y, p.row_bytes)) : Chunk{};
}

}  // namespace tenon
