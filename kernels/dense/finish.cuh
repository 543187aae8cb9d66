// A plain layer's epilogue: bias, a limit, rotary encoding, a residual and SELU.
#pragma once

#include "common/epilogue_passes.cuh"
#include "rows.cuh"

namespace tenon {

// The outputs of a warp's columns are permuted as in tile.cuh, so that a lane's sums are runs of this many.
template <int kColumns>
constexpr int kRunOf = kColumns < 32 ? kColumns / 4 : 8;

struct LayerRow : OutputRow {
  uint32_t index;
};

// Rotary encoding: each pair of channels turns by an angle of its point, the same in every head.
template <int N>
TENON_DEVICE void turn(const LayerParams& p, Vector<float, N>& values, uint32_t row, uint32_t output, bool turns) {
  const int64_t point = turns ? row - row % p.input.span + p.origins[row] : 0;
  const auto by =
      *reinterpret_cast<const Vector<float, N>*>(p.turns + point * p.head_width + (output & (p.head_width - 1)));
#pragma unroll
  for (int i = 0; i < N; i += 2) {
    const float x = values.at[i], y = values.at[i + 1], cosine = turns ? by.at[i] : 1, sine = turns ? by.at[i + 1] : 0;
    values.at[i] = x * cosine - y * sine, values.at[i + 1] = x * sine + y * cosine;
  }
}

// `row_of_sum(strip, r)` gives the row, and those before `end` are in use.
template <class T, int kStrips, int kColumns, class RowOf>
TENON_DEVICE void finish_layer(const LayerParams& p, float* sums, uint32_t first_output, uint32_t end,
                               RowOf row_of_sum) {
  constexpr int N = kRunOf<kColumns>, kSums = kStrips * kColumns / 2;
  using Run = Vector<float, N>;
  EpiloguePasses<kStrips, kColumns, N> passes(sums, first_output, p.outputs);
  const auto row_of = [&](int strip, int r) {
    const uint32_t row = row_of_sum(strip, r);
    return LayerRow{{int64_t{row} * p.output.pitch, int64_t{row} * p.residual.pitch, row < end}, row};
  };

  passes.add_bias(
      [&](uint32_t output, bool) { return *reinterpret_cast<const Run*>(p.bias + min(output, p.outputs - N)); });
  if (p.limit < INFINITY)
    change_each<kSums>(sums, [&](float sum) { return fabsf(sum) > p.limit ? copysignf(p.limit, sum) : sum; });
  if (first_output < p.turned_outputs) {
    passes.change_runs(row_of, [&](Run& values, const LayerRow& row, uint32_t output, bool exists) {
      turn(p, values, row.index, output, exists && output < p.turned_outputs);
    });
  }
  if (p.residual.data) passes.add_residual(static_cast<const T*>(p.residual.data), row_of);
  if (p.applies_selu) apply_selu<kSums>(sums);
  if (sizeof(T) == 2 && p.is_wide) passes.store(static_cast<float*>(p.output.data), row_of);
  else passes.store(static_cast<T*>(p.output.data), row_of);
}

}  // namespace tenon
