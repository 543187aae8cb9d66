// Writes the lists of tile_lists.cuh. A block takes a tile and each warp a strip, 32 taps at a time with a lane for
// each.
#include "tile_lists.cuh"
#include "warp_rows.cuh"

namespace tenon {

TENON_DEVICE void list_tile(const MapView& map) {
  static_assert(kStrips == BLOCK_THREADS / 32 && STRIP_ROWS == kWarpRows);
  // As [tap][row of the tile]. The padding spreads the taps over the banks.
  __shared__ Chunk entries[32][TILE_ROWS / 4 + 1];
  __shared__ uint32_t taps_of_strip[kStrips];
  const uint32_t warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const WarpRows rows(map, blockIdx.x);
  uint32_t listed = 0;
  for (uint32_t first = 0; first < map.taps; first += 32) {
    // 1. Turn the strips' entries round.
    const uint32_t own =
        rows.copy_taps(map, first + lane, first + lane < map.taps, entries[lane] + warp * (STRIP_ROWS / 4));
    if (lane == 0) taps_of_strip[warp] = own;
    __syncthreads();

    // 2. List the taps that some strip has.
    uint32_t strips = 0;
#pragma unroll
    for (uint32_t strip = 0; strip < kStrips; ++strip) strips |= (taps_of_strip[strip] >> lane & 1) << strip;
    const uint32_t used = __ballot_sync(kAllLanes, strips != 0);
    const auto place_of = [&](uint32_t tap) { return listed + __popc(used & ((1u << tap) - 1)); };
    if (warp == 0 && strips != 0)
      taps_of_tile(map, blockIdx.x)[1 + place_of(lane)] = ListedTap::of(first + lane, strips).word;

    // 3. Write their rows, a tap for each warp.
    for (uint32_t tap = warp; tap < 32; tap += kStrips) {
      if (!(used >> tap & 1)) continue;
#pragma unroll
      for (uint32_t i = lane; i < TILE_ROWS; i += 32)
        rows_of_tile(map, blockIdx.x)[place_of(tap) * TILE_ROWS + i] =
            reinterpret_cast<const uint32_t*>(entries[tap])[i % kStrips * STRIP_ROWS + i / kStrips];
    }
    listed += __popc(used);
    __syncthreads();
  }
  if (threadIdx.x == 0) *taps_of_tile(map, blockIdx.x) = listed;
}

}  // namespace tenon

TENON_KERNEL(sparse_list_tiles, MapView) { tenon::list_tile(p); }
