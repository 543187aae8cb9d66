// The epilogue for rows of whole, aligned runs. Each part is one pass over all of a lane's sums, so that its loads
// overlap, its test is made once, and the code of a part that is not wanted is never fetched.
#pragma once

#include "epilogue.cuh"
#include "tile.cuh"

namespace tenon {

// A warp's kStrips strips of kColumns, laid out as in `WarpSums`, with columns permuted into runs of N as in tile.cuh.
// `row_of(strip, r)` gives the OutputRow of a lane's row r in a strip.
template <int kStrips, int kColumns, int N>
class EpiloguePasses {
 public:
  using Run = Vector<float, N>;

  // The channels before `end` exist.
  TENON_DEVICE EpiloguePasses(float* sums, uint32_t first_channel, uint32_t end)
      : sums_(sums), first_(first_channel + quad_lane() * N), end_(end) {}

  // Calls `change(run, row, its first channel, whether it exists)`.
  template <class RowOf, class Change>
  TENON_DEVICE void change_runs(RowOf row_of, Change change) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const auto row = row_of(r / 2, r % 2);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        Run values;
#pragma unroll
        for (int i = 0; i < N; ++i) values.at[i] = sum(r, run, i);
        change(values, row, channel(run), row.present && channel(run) < end_);
#pragma unroll
        for (int i = 0; i < N; ++i) sum(r, run, i) = values.at[i];
      }
    }
  }

  // `load(first channel, whether it exists)` gives a Run.
  template <class Load>
  TENON_DEVICE void scale(Load load) {
    per_channel(load, [](float& sum, float scale) { sum *= scale; });
  }

  template <class Load>
  TENON_DEVICE void add_bias(Load load) {
    per_channel(load, [](float& sum, float bias) { sum += bias; });
  }

  // Those that the epilogue has, whose elements must be adjacent. A run may end past the last channel.
  template <class T>
  TENON_DEVICE void scale_and_bias(const EpilogueParams& p) {
    const auto with_runs = [&](const Strided& operand, auto pass) {
      if (!operand.data) return;
      if (sizeof(T) == 2 && !operand.float32)
        pass([&](uint32_t first, bool) { return run_of(element<T>(operand, first), first); });
      else pass([&](uint32_t first, bool) { return run_of(element<float>(operand, first), first); });
    };
    with_runs(p.scale, [&](auto load) { scale(load); });
    with_runs(p.bias, [&](auto load) { add_bias(load); });
  }

  template <class T, class RowOf>
  TENON_DEVICE void add_residual(const T* residual, RowOf row_of) {
    change_runs(row_of, [&](Run& values, const OutputRow& row, uint32_t channel, bool exists) {
      using Stored = Words<T>;
      const Stored words =
          exists && !row.padding ? *reinterpret_cast<const Stored*>(residual + row.residual + channel) : Stored{};
#pragma unroll
      for (int i = 0; i < N; ++i) values.at[i] += widen(bit_cast<Vector<T, N>>(words).at[i]);
    });
  }

  template <class T, class RowOf>
  TENON_DEVICE void store(T* output, RowOf row_of) {
    change_runs(row_of, [&](Run& values, const OutputRow& row, uint32_t channel, bool exists) {
      using Stored = Words<T>;
      const Stored words = row.padding ? Stored{} : bit_cast<Stored>(narrow_all<T, N>(values.at, 1));
      if (exists) *reinterpret_cast<Stored*>(output + row.output + channel) = words;
    });
  }

 private:
  static constexpr int kRows = 2 * kStrips, kRuns = kColumns / 4 / N;

  // A run travels as whole words, which a choice between two runs then takes in fewer instructions.
  template <class T>
  using Words = Vector<uint32_t, N * sizeof(T) / 4>;

  TENON_DEVICE uint32_t channel(int run) const { return first_ + run * 4 * N; }

  TENON_DEVICE float& sum(int r, int run, int i) { return sums_[r / 2 * kColumns / 2 + sum_index(r % 2, run * N + i)]; }

  template <class T>
  TENON_DEVICE Run run_of(const T* values, uint32_t channel) const {
    Run run;
#pragma unroll
    for (int i = 0; i < N; ++i) run.at[i] = i < int(end_ - channel) ? widen(values[i]) : 0;
    return run;
  }

  template <class Load, class Combine>
  TENON_DEVICE void per_channel(Load load, Combine combine) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Run values = load(channel(run), channel(run) < end_);
#pragma unroll
      for (int i = 0; i < kRows * N; ++i) combine(sum(i / N, run, i % N), values.at[i % N]);
    }
  }

  float* const sums_;
  const uint32_t first_, end_;
};

}  // namespace tenon
