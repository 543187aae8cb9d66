// The gradients of the input, the offset and the mask, for some images and some of their output pixels at a time.
//
// The images and the incoming gradient are turned channels-last. A product (backward_product.cu) fills the columns
// with the samples' gradient. Each sample then spreads that over its corners and leaves its own value in its place,
// for the weight's gradient. That step needs far fewer atomics in backward_cells.cu, for wide offset groups, and in
// backward_tiles.cu, for narrow ones.
//
// The deterministic mode adds in fixed point, where order does not matter. Terms that are not finite still go to the
// float sums, where it does not matter either.
#include "backward.cuh"

namespace tenon {

// Moves each channel of `count` pixels between `tensor` and rows with the channels last. `in_rows(pixel, channel, run)`
// stores or loads N channels there. Lanes run along what is adjacent.
template <class T, int N, bool kToRows, class InRows>
TENON_DEVICE void turn(const Strided& tensor, const int64_t (&size)[2], int64_t first, int64_t count, uint32_t channels,
                       InRows in_rows) {
  constexpr int kStep = BLOCK_THREADS / TURN_SIDE, kEach = TURN_SIDE / kStep;
  __shared__ T tile[TURN_SIDE][TURN_SIDE + (sizeof(T) == 2 ? 2 : 1)];
  __shared__ T* starts[TURN_SIDE];
  const uint32_t across = (channels + TURN_SIDE - 1) / TURN_SIDE, fast = threadIdx.x % TURN_SIDE,
                 slow = threadIdx.x / TURN_SIDE;
  for (int64_t index = blockIdx.x; index < (count + TURN_SIDE - 1) / TURN_SIDE * across; index += gridDim.x) {
    int64_t first_pixel = index;
    const uint32_t first_channel = take(first_pixel, across) * TURN_SIDE;
    first_pixel *= TURN_SIDE;
    const uint32_t pixels = min(count - first_pixel, int64_t{TURN_SIDE}),
                   width = min(channels - first_channel, TURN_SIDE);
    __syncthreads();
    if (slow == 0)
      starts[fast] = element<T>(tensor, Position(size, first + first_pixel + fast).in(tensor, first_channel));
    __syncthreads();

    // `place(i)` is this thread's i-th cell of the tile and its element; it has those with slow + i * kStep below
    // `end`.
    const auto copy = [&](uint32_t end, auto place) {
      T values[kEach];
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (slow + i * kStep < end) values[i] = *place(i, !kToRows);
      }
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (slow + i * kStep < end) *place(i, kToRows) = values[i];
      }
    };
    const auto in_tensor = [&] {
      const int64_t stride = tensor.strides[1];
      T* const start = starts[fast] + slow * stride;
      if (stride == 1) {
        copy(fast < width ? pixels : 0,
             [&](int i, bool cell) { return cell ? &tile[slow + i * kStep][fast] : starts[slow + i * kStep] + fast; });
      } else {
        copy(fast < pixels ? width : 0,
             [&](int i, bool cell) { return cell ? &tile[fast][slow + i * kStep] : start + i * kStep * stride; });
      }
    };
    if constexpr (kToRows) in_tensor(), __syncthreads();
    const uint32_t c = threadIdx.x % (TURN_SIDE / N) * N;
#pragma unroll 4
    for (uint32_t i = 0; i < kEach / N; ++i) {
      const uint32_t pixel = threadIdx.x / (TURN_SIDE / N) + i * kStep * N;
      if (pixel >= pixels || c >= width) continue;
      Vector<T, N> run;
#pragma unroll
      for (int e = 0; e < N && kToRows; ++e) run.at[e] = tile[pixel][c + e];
      in_rows(first_pixel + pixel, first_channel + c, run);
#pragma unroll
      for (int e = 0; e < N && !kToRows; ++e) tile[pixel][c + e] = run.at[e];
    }
    if constexpr (!kToRows) __syncthreads(), in_tensor();
  }
}

template <class T, int N>
TENON_DEVICE Vector<T, N>& run_at(void* values, int64_t offset) {
  return *reinterpret_cast<Vector<T, N>*>(static_cast<T*>(values) + offset);
}

// The power of two that makes the largest possible term fill its bits.
TENON_DEVICE int fixed_exponent(const BackwardParams& p) {
  int exponent = p.term_bits - (32 - __clz(p.weight.group_outputs));
  for (int i = 0; i < 3; ++i) exponent -= p.largest[i] ? int(p.largest[i] >> 52) - 1022 : 0;
  return max(min(exponent, 1000), -1000);
}

// Where the pixel starts in the channel's plane.
TENON_DEVICE int64_t row_of(const BackwardParams& p, int64_t pixel, uint32_t channel) {
  return channel / p.spread.plane_channels * plane_values(p) + pixel * p.spread.plane_channels.value;
}

template <class T, int N>
TENON_DEVICE void turn_images(const BackwardParams& p) {
  const int64_t count = p.images * image_pixels(p);
  turn<T, N, true>(p.conv.input, p.conv.input_size, p.first_image * image_pixels(p), count, p.channels,
                   [&](int64_t pixel, uint32_t channel, const Vector<T, N>& run) {
                     const int64_t at = row_of(p, pixel, channel) + channel % p.spread.plane_channels;
                     run_at<T, N>(p.image_rows, at) = run;
                     if (p.sums) run_at<Sum<T>, N>(p.sums, at) = {};
                     for (uint32_t limb = 0; limb < 2 && limb < p.limbs; ++limb)
                       run_at<uint64_t, N>(p.fixed_sums, limb * count * p.channels + at) = {};
                   });
}

template <class T, int N>
TENON_DEVICE void turn_incoming(const BackwardParams& p) {
  turn<T, N, true>(p.incoming, p.conv.output_size, p.conv.first_pixel, p.conv.pixels, p.conv.output_channels,
                   [&](int64_t pixel, uint32_t channel, const Vector<T, N>& run) {
                     run_at<T, N>(p.incoming_rows, pixel * p.conv.output_channels + channel) = run;
                   });
}

// Runs of several channels are only for sums that are neither interleaved nor in fixed point.
template <class T, int N>
TENON_DEVICE void finish_images(const BackwardParams& p) {
  const int64_t count = p.images * image_pixels(p);
  const bool fixed = N == 1 && p.limbs;
  const double unit = fixed ? ldexp(1.0, -fixed_exponent(p)) : 0, fine_unit = ldexp(1.0, -p.term_bits);
  turn<T, N, false>(p.grad_input, p.conv.input_size, p.first_image * image_pixels(p), count, p.channels,
                    [&](int64_t pixel, uint32_t channel, Vector<T, N>& run) {
                      const int64_t at = row_of(p, pixel, channel) + place_of(p, channel % p.spread.plane_channels);
                      auto sums = run_at<Sum<T>, N>(p.sums, at);
                      if (fixed)
                        sums.at[0] +=
                            unit * (int64_t(p.fixed_sums[at]) +
                                    (p.limbs > 1 ? fine_unit * int64_t(p.fixed_sums[count * p.channels + at]) : 0));
                      run = narrow_all<T, N>(sums.at, 1);
                    });
}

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

#define TENON_STAGE(stage, T)                                                     \
  TENON_KERNEL(deform_##stage##_1_##T, BackwardParams) { tenon::stage<T, 1>(p); } \
  TENON_KERNEL(deform_##stage##_4_##T, BackwardParams) { tenon::stage<T, 4>(p); }
#define TENON_BACKWARD(T)       \
  TENON_STAGE(turn_images, T)   \
  TENON_STAGE(turn_incoming, T) \
  TENON_STAGE(finish_images, T) \
  TENON_STAGE(spread, T)        \
  TENON_KERNEL(deform_find_largest_##T, BackwardParams) { tenon::find_largest<T>(p); }
TENON_FOR_EACH_FLOAT(TENON_BACKWARD)

TENON_KERNEL(deform_clear_largest, BackwardParams) {
  if (threadIdx.x < 3) p.largest[threadIdx.x] = 0;
}
