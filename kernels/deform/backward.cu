// The gradients of the input, the offset and the mask, for some images and some of their output pixels at a time.
//
// The images and the incoming gradient are turned channels-last (backward_pieces.cu). A product (backward_product.cu)
// fills the columns with the samples' gradient. Each sample then spreads that over its corners and leaves its own value
// in its place, for the weight's gradient. That step needs far fewer atomics in backward_cells.cu, for wide offset
// groups, and in backward_tiles.cu, for narrow ones.
//
// The deterministic mode adds in fixed point, where order does not matter. Terms that are not finite still go to the
// float sums, where it does not matter either.
#include "backward.cuh"

namespace tenon {

// Over the whole batch, which `conv.pixels` is for this launch.
template <class T>
TENON_DEVICE void find_largest(const BackwardParams& p) {
  const auto search = [&](int which, int64_t count, auto value_at) {
    Sum<T> largest = 0;
    for_each_item(count, [&](int64_t item) {
      value_at(item, [&](Sum<T> value) { largest = isfinite(value) ? max(largest, fabs(value)) : largest; });
    });
    largest = across_warp(largest, [](Sum<T> a, Sum<T> b) { return max(a, b); });
    if (threadIdx.x % 32 == 0)
      atomicMax(reinterpret_cast<unsigned long long*>(p.largest + which), __double_as_longlong(largest));
  };
  const auto of_pixels = [&](int which, const Strided& tensor, int64_t channels) {
    search(which, p.conv.pixels * ((channels + 15) / 16), [&](int64_t item, auto visit) {
      const int64_t first = quotient(item, p.conv.pixels),
                    start = Position(p.conv, item - first * p.conv.pixels).in(tensor, 0);
#pragma unroll
      for (int i = 0; i < 16; ++i)
        visit(16 * first + i < channels ? load_mixed<T>(tensor, start + (16 * first + i) * tensor.strides[1]) : 0);
    });
  };
  const WeightParams& w = p.weight;
  of_pixels(0, p.incoming, p.conv.output_channels);
  of_pixels(1, p.conv.mask, p.conv.mask.data ? p.conv.offset_groups * w.taps : 0);
  search(2, p.conv.output_channels * w.taps * w.group_channels, [&](int64_t item, auto visit) {
    const uint32_t tap = take(item, w.taps), channel = take(item, w.group_channels),
                   output = take(item, w.group_outputs);
    visit(load_any(w.values, weight_offset(w, item, output, tap) + channel * w.values.strides[2]));
  });
}

template <class Real>
TENON_DEVICE void add_to_pixel(const BackwardParams& p, int64_t at, Real term, double scale) {
  if (p.limbs == 0 || !isfinite(term)) {
    atomicAdd(static_cast<Real*>(p.sums) + at, term);
    return;
  }
  auto* target = reinterpret_cast<unsigned long long*>(p.fixed_sums + at);
  const double scaled = term * scale;
  atomicAdd(target, __double2ll_rn(scaled));
  if (p.limbs > 1)
    atomicAdd(target + p.images * image_pixels(p) * p.channels,
              __double2ll_rn(ldexp(scaled - rint(scaled), p.term_bits)));
}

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
  const double scale = p.limbs ? ldexp(1.0, fixed_exponent(p)) : 0;

  bool inside[4];
  int64_t corners[4];
  Real weights[4];
  Vector<Real, 4> products = {};
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    inside[k] = rows.inside[k / 2] && columns.inside[k % 2];
    const uint64_t row = (at.image - p.first_image) * conv.input_size[0] + rows.first + k / 2;
    corners[k] = (row * conv.input_size[1] + columns.first + k % 2) * p.channels;
    weights[k] = mask * rows.weights[k / 2] * columns.weights[k % 2];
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
      if constexpr (N == 4 && kSame<Real, float>) {
        if (p.limbs == 0) {
          add_four(p, static_cast<float*>(p.sums) + corners[k], channel, terms);
          continue;
        }
      }
#pragma unroll
      for (int i = 0; i < N; ++i) add_to_pixel(p, corners[k] + place_of(p, channel + i), terms[i], scale);
    }
    if (p.keeps_samples) column = narrow_all<T, N>(samples, 1);
  }

  const auto slopes = across_team(p, slopes_of(products, rows.weights[1], columns.weights[1]));
  if (present && lane == 0) store_slopes<T>(p, at, shift, mask, slopes);
}

}  // namespace tenon

#define TENON_BACKWARD(T)                                                       \
  TENON_KERNEL(deform_spread_1_##T, BackwardParams) { tenon::spread<T, 1>(p); } \
  TENON_KERNEL(deform_spread_4_##T, BackwardParams) { tenon::spread<T, 4>(p); } \
  TENON_KERNEL(deform_find_largest_##T, BackwardParams) { tenon::find_largest<T>(p); }
TENON_FOR_EACH_FLOAT(TENON_BACKWARD)

TENON_KERNEL(deform_clear_largest, BackwardParams) {
  if (threadIdx.x < 3) p.largest[threadIdx.x] = 0;
}
