// A map as the staged kernels read it: for each tile of TILE_ROWS rows in the map's order, only the taps that some row
// has.
//
//   tile_taps  [tile][1 + taps]          how many taps are listed, and then a ListedTap for each
//   tile_rows  [tile][taps][TILE_ROWS]   for each listed tap, the input rows as [row of the strip][strip]
//
// So a thread that copies the same row of every strip reads its entries as two chunks. What is not listed is never
// written.
#pragma once

#include "common/stage.cuh"
#include "geometry.cuh"

namespace tenon {

struct ListedTap {
  uint32_t word;

  static TENON_DEVICE ListedTap of(uint32_t tap, uint32_t strips) { return {tap << kStrips | strips}; }
  TENON_DEVICE uint32_t tap() const { return word >> kStrips; }
  // A bit for each strip that has it.
  TENON_DEVICE uint32_t strips() const { return word & ((1 << kStrips) - 1); }
};

TENON_DEVICE uint32_t* taps_of_tile(const MapView& map, uint32_t tile) {
  return map.tile_taps + size_t{tile} * (1 + map.taps);
}
TENON_DEVICE uint32_t* rows_of_tile(const MapView& map, uint32_t tile) {
  return map.tile_rows + size_t{tile} * map.taps * TILE_ROWS;
}

}  // namespace tenon
