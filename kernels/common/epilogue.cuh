// activation(scale * sum + bias + residual), and the store.
#pragma once

#include <tenon/common.h>

#include "fast_math.cuh"

namespace tenon {

// Where an output position starts in the output and in the residual.
struct OutputRow {
  int64_t output, residual;
  bool present;
  bool padding = false;  // past a count: zero is stored, and the residual is not read

  // The position's indices are those of axes 0, 2 and 3.
  static TENON_DEVICE OutputRow at(const EpilogueParams& p, bool present, int64_t i, int64_t j = 0, int64_t k = 0) {
    const auto offset = [&](const Strided& t) { return i * t.strides[0] + j * t.strides[2] + k * t.strides[3]; };
    return {offset(p.output), offset(p.residual), present};
  }
};

TENON_DEVICE bool only_compares(const EpilogueParams& p) {
  return p.activation == TENON_ACTIVATION_RELU || p.activation == TENON_ACTIVATION_LEAKY_RELU;
}

// The activations that take no more than a comparison. That is false for NaN, which therefore passes through.
template <class Real, int N>
TENON_DEVICE void rectify(const EpilogueParams& p, Real (&values)[N]) {
  if (p.activation == TENON_ACTIVATION_RELU) {
    change_each<N>(values, [](Real v) { return v < 0 ? 0 : v; });
  } else if (p.activation == TENON_ACTIVATION_LEAKY_RELU) {
    change_each<N>(values, [&](Real v) { return v < 0 ? v * Real(p.negative_slope) : v; });
  }
}

template <class Real, int N>
TENON_DEVICE void activate(const EpilogueParams& p, Real (&values)[N]) {
  if (only_compares(p)) {
    rectify(p, values);
  } else if (p.activation == TENON_ACTIVATION_SELU) {
    // Unlike `selu`, this keeps its relative error where all the values are small.
    change_each<N>(values, [](Real v) { return Real(kSeluScale) * (v < 0 ? Real(kSeluAlpha) * expm1(v) : v); });
  } else if (p.activation == TENON_ACTIVATION_SILU) {
    if constexpr (kSame<Real, float>) change_each<N>(values, [](float v) { return __fdividef(v, 1 + expf(-v)); });
    else change_each<N>(values, [](double v) { return v / (1 + exp(-v)); });
  }
}

template <class T, int N>
TENON_DEVICE Vector<T, N> narrow_all(const Sum<T>* values, int stride) {
  if constexpr (sizeof(T) == 2 && N % 2 == 0) {
    Vector<uint32_t, N / 2> words;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) words.at[i] = pack_pair<T>(values[2 * i * stride], values[(2 * i + 1) * stride]);
    return bit_cast<Vector<T, N>>(words);
  } else {
    Vector<T, N> narrowed;
#pragma unroll
    for (int i = 0; i < N; ++i) narrowed.at[i] = narrow<T>(values[i * stride]);
    return narrowed;
  }
}

// Finishes and stores `count` channels, at most N, of kRows positions. values[r * N + i] is channel i of row r.
template <class T, int N, int kRows>
TENON_DEVICE void finish(const EpilogueParams& p, const OutputRow (&rows)[kRows], int64_t channel, int count,
                         Sum<T> (&values)[kRows * N]) {
  using Run = Vector<T, N>;
  const auto per_channel = [&](const Strided& operand, auto combine) {
    if (!operand.data) return;
    Vector<Sum<T>, N> run;
    const Sum<T>* first = element<Sum<T>>(operand, channel);
    if ((sizeof(T) > 2 || operand.float32) && operand.strides[0] == 1 && count >= N &&
        aligned_for<decltype(run)>(first)) {
      run = *reinterpret_cast<const decltype(run)*>(first);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i)
        run.at[i] = i < count ? load_mixed<T>(operand, (channel + i) * operand.strides[0]) : 0;
    }
#pragma unroll
    for (int i = 0; i < kRows * N; ++i) combine(values[i], run.at[i % N]);
  };
  per_channel(p.scale, [](Sum<T>& sum, Sum<T> scale) { sum *= scale; });
  per_channel(p.bias, [](Sum<T>& sum, Sum<T> bias) { sum += bias; });

#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (!p.residual.data || !rows[r].present || rows[r].padding) continue;
    const int64_t stride = p.residual.strides[1];
    const T* first = element<T>(p.residual, rows[r].residual + channel * stride);
    Run run;
    if (stride == 1 && count >= N && aligned_for<Run>(first)) {
      run = *reinterpret_cast<const Run*>(first);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i, step_on(first, stride)) run.at[i] = i < count ? *first : narrow<T>(0);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) values[r * N + i] += widen(run.at[i]);
  }
  activate(p, values);
#pragma unroll
  for (int i = 0; i < kRows * N; ++i) values[i] = rows[i / N].padding ? 0 : values[i];

  const int64_t stride = p.output.strides[1];
  if constexpr (kRows == 2) {
    // With channels first, the two positions are usually neighbours in memory.
    T* first = element<T>(p.output, rows[0].output + channel * stride);
    if (rows[0].present && rows[1].present && rows[1].output == rows[0].output + 1 && stride % 2 == 0 &&
        aligned_for<Vector<T, 2>>(first)) {
#pragma unroll
      for (int i = 0; i < N; ++i, step_on(first, stride)) {
        if (i < count) *reinterpret_cast<Vector<T, 2>*>(first) = narrow_all<T, 2>(values + i, N);
      }
      return;
    }
  }
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (!rows[r].present) continue;
    T* first = element<T>(p.output, rows[r].output + channel * stride);
    store_run(first, stride, count, narrow_all<T, N>(values + r * N, 1));
  }
}

// The same for one element.
template <class T>
TENON_DEVICE void finish_one(const EpilogueParams& p, const OutputRow& row, int64_t channel, Sum<T> sum) {
  const OutputRow rows[1] = {row};
  Sum<T> values[1] = {sum};
  finish<T, 1>(p, rows, channel, 1, values);
}

}  // namespace tenon
