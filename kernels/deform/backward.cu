// The gradients of the input, the offset and the mask, for some images and some of their output pixels at a time.
//
// The images and the incoming gradient are turned channels-last (backward_pieces.cu). A product (backward_product.cu)
// fills the columns with the samples' gradient. Each sample then spreads that over its corners and leaves its own value
// in its place, for the weight's gradient. That step needs far fewer atomics in backward_cells.cu, for wide offset
// groups, and in backward_tiles.cu, for narrow ones.
//
// The deterministic mode leaves the corners to backward_ordered.cu.
#include "backward.cuh"

namespace tenon {

// Adds to a corner's sums, from `channel` on.
template <class Real, int N>
TENON_DEVICE void add_terms(const BackwardParams& p, Real* sums, uint32_t channel, const Real (&terms)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) atomicAdd(sums + place_of(p, channel + i), terms[i]);
}

#ifdef TENON_ADDS_FOURS
TENON_DEVICE void add_terms(const BackwardParams&, float* sums, uint32_t channel, const float (&terms)[4]) {
  add_four(sums + channel, terms);
}
#endif

// A block takes one tap of one offset group for a run of pixels, and a team of lanes one pixel.
template <class T, int N>
TENON_DEVICE void spread(const BackwardParams& p) {
  using Real = Sum<T>;
  using Run = Vector<T, N>;
  const ColumnParams& conv = p.conv;
  const uint32_t taps = p.weight.taps, group_channels = conv.offset_group_channels,
                 team_shift = __ffs(p.spread.team) - 1;
  int64_t block = blockIdx.x;
  const uint32_t group = take(block, conv.offset_groups), tap = take(block, taps), shift = group * taps + tap;
  const uint32_t pixel = (uint32_t(block) * BLOCK_THREADS + threadIdx.x) >> team_shift,
                 lane = threadIdx.x & (p.spread.team - 1);
  const bool present = pixel < conv.pixels;
  const Position at(conv, present ? pixel : 0);
  const auto [rows, columns, mask] = Tap<T>(conv, at, tap, shift);
  const Real scaled_mask = mask * sample_scale<T>(p).apply;

  bool inside[4];
  int64_t corners[4];
  Real weights[4];
  Vector<Real, 4> products = {};
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    inside[k] = rows.inside[k / 2] && columns.inside[k % 2];
    const uint64_t row = (at.image - p.first_image) * conv.input_size[0] + rows.first + k / 2;
    corners[k] = (row * conv.input_size[1] + columns.first + k % 2) * p.channels;
    weights[k] = scaled_mask * rows.weights[k / 2] * columns.weights[k % 2];
  }
  T* const pixel_columns = static_cast<T*>(conv.columns) + size_t{pixel} * p.channels * taps;
  for (uint32_t channel = group * group_channels + N * lane; present && channel < (group + 1) * group_channels;
       channel += N * p.spread.team) {
    Run& column = *reinterpret_cast<Run*>(pixel_columns + column_of(p, tap, channel));
    const Run gradient = p.has_column_gradient ? column : Run{};
    Run values[4] = {};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if (inside[k])
        values[k] = *reinterpret_cast<const Run*>(static_cast<const T*>(p.image_rows) + corners[k] + channel);
    }
    Real samples[N] = {};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      Real terms[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        samples[i] += weights[k] * widen(values[k].at[i]),
            products.at[k] += widen(gradient.at[i]) * widen(values[k].at[i]);
        terms[i] = weights[k] * widen(gradient.at[i]);
      }
      if (!p.sums || !inside[k] || weights[k] == 0) continue;
      add_terms(p, static_cast<Real*>(p.sums) + corners[k], channel, terms);
    }
    if (p.keeps_samples) column = narrow_all<T, N>(samples, 1);
  }

  const auto slopes = across_team(p.spread.team, slopes_of(products, rows.weights[1], columns.weights[1]));
  if (!present || lane != 0) return;
  const Real undo = gradient_scale<T>(p, at.image).undo;
  PixelShifts<T>(p.grad_offset, p.grad_mask, at, shift)
      .store(0, mask * (undo * slopes.at[0]), mask * (undo * slopes.at[1]), undo * slopes.at[2]);
}

}  // namespace tenon

#define TENON_BACKWARD(T)                                                         \
  TENON_KERNEL(deform_spread_##T##_1, BackwardParams) { tenon::spread<T, 1>(p); } \
  TENON_KERNEL(deform_spread_##T##_4, BackwardParams) { tenon::spread<T, 4>(p); }
TENON_FOR_EACH_FLOAT(TENON_BACKWARD)
