// The epilogue of a staged product.
#pragma once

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

// For rows of whole, aligned chunks, and at most a leaky ReLU. Each part of the epilogue is one pass over all the sums,
// so its loads overlap and its test is made once. That saves a tenth of a 128-channel layer.
template <class T, class Sums, class RowOf>
TENON_DEVICE void finish_by_chunks(const EpilogueParams& p, const Tile& tile, Sums& sums, RowOf row_of) {
  constexpr int N = kChunkElements<T>, kRuns = Sums::kColumns / 4 / N, kRows = 2 * Sums::kOwnStrips;
  const uint32_t first = Sums::first_column() + quad_lane() * N;
  const auto sum = [&](int row, int run, int i) -> float& {
    return sums.at[row / 2 * Sums::kStripSums + sum_index(row % 2, run * N + i)];
  };
  // `visit(run, present, channel)` for each of this lane's chunks of a row.
  const auto each_run = [&](auto visit) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      visit(run, first + run * 4 * N < tile.channels, tile.first_channel + first + run * 4 * N);
  };

  const auto per_channel = [&](const Strided& operand, auto combine) {
    if (!operand.data) return;
    each_run([&](int run, bool present, uint32_t channel) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float value = present ? load_mixed<T>(operand, channel + i) : 0;
#pragma unroll
        for (int row = 0; row < kRows; ++row) combine(sum(row, run, i), value);
      }
    });
  };
  per_channel(p.scale, [](float& target, float scale) { target *= scale; });
  per_channel(p.bias, [](float& target, float bias) { target += bias; });

#pragma unroll
  for (int row = 0; row < kRows && p.residual.data; ++row) {
    const OutputRow at = row_of(row / 2, row % 2);
    each_run([&](int run, bool present, uint32_t channel) {
      const Chunk* const source = reinterpret_cast<const Chunk*>(element<T>(p.residual, at.residual + channel));
      const auto values = widen_chunk<T>(present && at.present && !at.padding ? *source : Chunk{});
#pragma unroll
      for (int i = 0; i < N; ++i) sum(row, run, i) += values.at[i];
    });
  }
  rectify(p, sums.at);

#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const OutputRow at = row_of(row / 2, row % 2);
    each_run([&](int run, bool present, uint32_t channel) {
      float values[N];
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = sum(row, run, i);
      const Chunk chunk = at.padding ? Chunk{} : bit_cast<Chunk>(narrow_all<T, N>(values, 1));
      if (present && at.present) *reinterpret_cast<Chunk*>(element<T>(p.output, at.output + channel)) = chunk;
    });
  }
}

}  // namespace tenon
