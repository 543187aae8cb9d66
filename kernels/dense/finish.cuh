// A layer's epilogue. Each part is one pass over all the sums, so that its loads overlap, and the code of a part that
// is not wanted is never fetched: in kernels of a few microseconds, that is much of the time.
#pragma once

#include "common/epilogue.cuh"
#include "common/fast_math.cuh"
#include "common/tile.cuh"
#include "rows.cuh"

namespace tenon {

// The outputs of a warp's columns are permuted as in tile.cuh, so that a lane's sums are runs of this many.
template <int kColumns>
constexpr int kRunOf = kColumns < 32 ? kColumns / 4 : 8;

// For a warp's kStrips strips of kColumns, laid out as in `WarpSums`. `row_of_sum(strip, r)` gives the row, and
// those before `end` are in use.
template <class T, int kStrips, int kColumns, class RowOf>
TENON_DEVICE void finish_layer(const LayerParams& p, float* sums, uint32_t first_output, uint32_t end,
                               RowOf row_of_sum) {
  constexpr int N = kRunOf<kColumns>, kRows = 2 * kStrips, kSums = kStrips * kColumns / 2;
  using Floats = Vector<float, N>;

  // `change(values, row, first output, whether it exists)` for each run.
  const auto each_run = [&](auto change) {
#pragma unroll
    for (int item = 0; item < kRows * kColumns / 4 / N; ++item) {
      const int run = item / kRows, r = item % kRows;
      const auto sum = [&](int i) -> float& { return sums[r / 2 * kColumns / 2 + sum_index(r % 2, run * N + i)]; };
      const uint32_t row = row_of_sum(r / 2, r % 2), output = first_output + (4 * run + quad_lane()) * N;
      Floats values;
#pragma unroll
      for (int i = 0; i < N; ++i) values.at[i] = sum(i);
      change(values.at, row, output, row < end && output < p.outputs);
#pragma unroll
      for (int i = 0; i < N; ++i) sum(i) = values.at[i];
    }
  };
  const auto add = [](float* values, auto run) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += widen(run.at[i]);
  };

  each_run([&](float* values, uint32_t, uint32_t output, bool) {
    add(values, *reinterpret_cast<const Floats*>(p.bias + min(output, p.outputs - N)));
  });
  if (p.limit < INFINITY)
    change_each<kSums>(sums, [&](float sum) { return fabsf(sum) > p.limit ? copysignf(p.limit, sum) : sum; });

  // Rotary encoding: each pair of channels turns by an angle of its point, the same in every head.
  if (first_output < p.turned_outputs) {
    each_run([&](float* values, uint32_t row, uint32_t output, bool exists) {
      const bool turns = exists && output < p.turned_outputs;
      const int64_t point = turns ? row - row % p.input.span + p.origins[row] : 0;
      const Floats by =
          *reinterpret_cast<const Floats*>(p.turns + point * p.head_width + (output & (p.head_width - 1)));
#pragma unroll
      for (int i = 0; i < N; i += 2) {
        const float x = values[i], y = values[i + 1], cosine = turns ? by.at[i] : 1, sine = turns ? by.at[i + 1] : 0;
        values[i] = x * cosine - y * sine, values[i + 1] = x * sine + y * cosine;
      }
    });
  }

  if (p.residual.data) {
    each_run([&](float* values, uint32_t row, uint32_t output, bool exists) {
      add(values,
          exists ? *reinterpret_cast<const Vector<T, N>*>(row_of<T>(p.residual, row) + output) : Vector<T, N>{});
    });
  }
  if (p.applies_selu) change_each<kSums>(sums, [](float sum) { return selu(sum); });

  const auto store_as = [&](auto type) {
    using Stored = decltype(type);
    each_run([&](float* values, uint32_t row, uint32_t output, bool exists) {
      if (exists)
        *reinterpret_cast<Vector<Stored, N>*>(row_of<Stored>(p.output, row) + output) =
            narrow_all<Stored, N>(values, 1);
    });
  };
  if (sizeof(T) == 2 && p.is_wide) store_as(f32{});
  else store_as(T{});
}

}  // namespace tenon
