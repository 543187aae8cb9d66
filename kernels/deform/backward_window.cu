// Spreads the samples' gradient for offset groups of 4 or 8 channels, which are too narrow to pay for lists. A block
// takes one offset group for a square of pixels, and sums what lands near that square in shared memory.
#include "backward.cuh"

namespace tenon {

constexpr int kSide = 2 * WINDOW_TILE;
static_assert(WINDOW_TILE * WINDOW_TILE == BLOCK_THREADS);

template <class T, int kRuns>
TENON_DEVICE void spread_window(const BackwardParams& p) {
  constexpr int kPitch = kSide + 1;
  __shared__ float window[4 * kRuns][kSide * kPitch];
  const ColumnParams& conv = p.conv;
  for (int i = threadIdx.x; i < 4 * kRuns * kSide * kPitch; i += BLOCK_THREADS) (&window[0][0])[i] = 0;

  // Rows are counted across the batch, from the first of this launch.
  int64_t block = blockIdx.x;
  const int64_t width = conv.output_size[1];
  const uint32_t group = take(block, conv.offset_groups),
                 left = take(block, (width + WINDOW_TILE - 1) / WINDOW_TILE) * WINDOW_TILE;
  const int64_t first = (quotient(conv.first_pixel, width) + block * WINDOW_TILE) * width + left;
  const int64_t pixel = first + threadIdx.x / WINDOW_TILE * width + threadIdx.x % WINDOW_TILE - conv.first_pixel;
  const bool present = left + threadIdx.x % WINDOW_TILE < width && pixel >= 0 && pixel < conv.pixels;
  const Position corner(conv.output_size, first), at(conv, present ? pixel : 0);
  const auto origin = [&](int axis, int64_t start) {
    return (start + WINDOW_TILE / 2) * conv.stride[axis] - conv.pad[axis] +
           (conv.kernel[axis] - 1) * conv.dilation[axis] / 2 - kSide / 2;
  };
  const int64_t top = origin(0, corner.y), side = origin(1, corner.x);
  const auto row_of = [&](int64_t image, int64_t y, int64_t x) {
    return (((image - p.first_image) * conv.input_size[0] + y) * conv.input_size[1] + x) * p.channels;
  };
  __syncthreads();

  for (uint32_t tap = 0; present && tap < p.taps.value; ++tap) {
    const uint32_t shift = group * p.taps.value + tap;
    Vector<T, 4> gradient[kRuns] = {};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (p.has_column_gradient) gradient[run] = four_columns<T>(p, pixel, tap, 4 * (group * kRuns + run));
    }
    const auto [rows, columns, mask] = Tap<T>(conv, at, tap, shift);
    Vector<T, 4> values[4][kRuns] = {};
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i) {
      const int k = i / kRuns;
      if (!rows.inside[k / 2] || !columns.inside[k % 2]) continue;
      const T* source =
          static_cast<const T*>(p.image_rows) + row_of(at.image, rows.first + k / 2, columns.first + k % 2);
      values[k][i % kRuns] = reinterpret_cast<const Vector<T, 4>*>(source)[group * kRuns + i % kRuns];
    }
    float samples[kRuns][4] = {}, products[4] = {};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const int64_t y = rows.first + k / 2, x = columns.first + k % 2;
      const float weight = mask * rows.weights[k / 2] * columns.weights[k % 2];
      const bool near = at.image == corner.image && uint64_t(y - top) < kSide && uint64_t(x - side) < kSide;
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        float terms[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float incoming = widen(gradient[run].at[i]), value = widen(values[k][run].at[i]);
          samples[run][i] += weight * value, products[k] += incoming * value, terms[i] = weight * incoming;
        }
        if (!p.sums || !rows.inside[k / 2] || !columns.inside[k % 2] || weight == 0) continue;
        if (!near) add_four(p, row_of(at.image, y, x), 4 * (group * kRuns + run), terms);
#pragma unroll
        for (int i = 0; i < 4 && near; ++i)
          atomicAdd(&window[4 * run + i][int(y - top) * kPitch + int(x - side)], terms[i]);
      }
    }
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (p.keeps_samples)
        four_columns<T>(p, pixel, tap, 4 * (group * kRuns + run)) = narrow_all<T, 4>(samples[run], 1);
    }
    store_slopes<T>(p, at, shift, mask, team_slopes(p, products, rows.weights[1], columns.weights[1], 0));
  }

  __syncthreads();
  for (int i = threadIdx.x; i < kSide * kSide * kRuns; i += BLOCK_THREADS) {
    const int run = i % kRuns, y = i / kRuns / kSide, x = i / kRuns % kSide;
    float terms[4];
#pragma unroll
    for (int c = 0; c < 4; ++c) terms[c] = window[4 * run + c][y * kPitch + x];
    // Only pixels inside the image were added to.
    if (terms[0] != 0 || terms[1] != 0 || terms[2] != 0 || terms[3] != 0)
      add_four(p, row_of(corner.image, top + y, side + x), 4 * (group * kRuns + run), terms);
  }
}

}  // namespace tenon

#define TENON_WINDOW(channels, T)                                                   \
  TENON_RESIDENT_KERNEL(deform_spread_window_##channels##_##T, BackwardParams, 3) { \
    tenon::spread_window<T, channels / 4>(p);                                       \
  }
#define TENON_WINDOWS(T) TENON_WINDOW(4, T) TENON_WINDOW(8, T)
TENON_WINDOWS(f16)
TENON_WINDOWS(bf16)
TENON_WINDOWS(f32)
