// The epilogue of a staged product.
#pragma once

#include "epilogue_passes.cuh"
#include "stage.cuh"
#include "tile_output.cuh"

namespace tenon {

// For any strides and activation. `row_of(own, r)` gives the OutputRow of Sums::row(own, r).
template <class T, class Sums, class RowOf>
TENON_DEVICE void finish_by_patches(const EpilogueParams& epilogue, const Tile& tile, Sums& sums, RowOf row_of) {
  constexpr int kPatches = Sums::kColumns / PATCH_COLUMNS;
  // Shifting the registers down keeps one copy of the epilogue's code.
#pragma unroll 1
  for (int turn = 0; turn < Sums::kOwnStrips * kPatches; ++turn) {
    const OutputRow rows[2] = {row_of(turn / kPatches, 0), row_of(turn / kPatches, 1)};
    finish_patch<T>(epilogue, tile, rows, Sums::first_column() / PATCH_COLUMNS + turn % kPatches, sums.at);
#pragma unroll
    for (int i = 0; i + kPatchSums < Sums::kSums; ++i) sums.at[i] = sums.at[i + kPatchSums];
  }
}

// For rows of whole, aligned chunks, and at most a leaky ReLU. That saves a tenth of a 128-channel layer.
template <class T, class Sums, class RowOf>
TENON_DEVICE void finish_by_chunks(const EpilogueParams& p, const Tile& tile, Sums& sums, RowOf row_of) {
  constexpr int N = kChunkElements<T>;
  EpiloguePasses<Sums::kOwnStrips, Sums::kColumns, N> passes(sums.at, tile.first_channel + Sums::first_column(),
                                                             tile.first_channel + tile.channels);
  passes.template scale_and_bias<T>(p);
  if (p.residual.data) passes.add_residual(element<T>(p.residual, 0), row_of);
  rectify(p, sums.at);
  passes.store(element<T>(p.output, 0), row_of);
}

}  // namespace tenon
