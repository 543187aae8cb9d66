// A linear layer, or a convolution of 1 x 1 or 3 x 3 that keeps the size: out[row] = sum over taps of
// in[row's neighbour] * weight[tap]. Channels come last, so a tap is a run of chunks, or of zeros outside the image.
//
// A block owns one tile; see common/small_tile.cuh.
#include "common/epilogue.cuh"
#include "common/small_tile.cuh"
#include "rows.cuh"

namespace tenon {

// A bit for each tap whose pixel exists.
TENON_DEVICE uint32_t taps_of(const LayerParams& p, uint32_t row) {
  if (!has_row(p.input, row)) return 0;
  if (p.taps == 1) return 1;
  constexpr uint32_t kTop = 0007, kBottom = 0700, kLeft = 0111, kRight = 0444;
  const uint32_t width = p.input.span.value, x = row % p.input.span;
  return 0777 & ~((row < width ? kTop : 0) | (row + width >= p.input.count ? kBottom : 0) | (x == 0 ? kLeft : 0) |
                  (x + 1 == width ? kRight : 0));
}

// Rotary encoding: each pair of channels turns by an angle of its point, the same in every head.
template <int kRun>
TENON_DEVICE void rotate(const LayerParams& p, uint32_t row, uint32_t channel, float* values) {
  const int64_t point = row - row % p.input.span + p.origins[row];
  const auto turns =
      *reinterpret_cast<const Vector<float, kRun>*>(p.turns + point * p.head_width + channel % p.head_width);
#pragma unroll
  for (int i = 0; i < kRun; i += 2) {
    const float x = values[i], y = values[i + 1], cosine = turns.at[i], sine = turns.at[i + 1];
    values[i] = x * cosine - y * sine, values[i + 1] = x * sine + y * cosine;
  }
}

template <class T, int kWidth>
TENON_DEVICE void layer(const LayerParams& p) {
  using Tile = SmallTile<T, kWidth>;
  const uint32_t first_row = blockIdx.x * Tile::kRows, first_output = blockIdx.y * kWidth;
  if (!has_row(p.input, first_row)) return;

  // 1. Multiply.
  uint32_t taps[Tile::kCopiedRows];
#pragma unroll
  for (int i = 0; i < Tile::kCopiedRows; ++i) taps[i] = taps_of(p, first_row + Tile::copied_row(i));
  const uint32_t chunks = p.taps * p.tap_chunks.value;
  const auto of_row = [&](int i, uint32_t chunk) {
    const int tap = min(chunk / p.tap_chunks, 9u),
              shift = p.taps == 1 ? 0 : (tap / 3 - 1) * int(p.input.span.value) + tap % 3 - 1;
    const T* pixel = row_of<T>(p.input, int64_t{first_row + Tile::copied_row(i)} + shift);
    return Source{reinterpret_cast<const Chunk*>(pixel) + chunk % p.tap_chunks, bool(taps[i] >> tap & 1)};
  };
  const auto of_column = [&](uint32_t column, uint32_t chunk) {
    return Source{static_cast<const Chunk*>(p.weights) + size_t{first_output + column} * chunks + chunk,
                  first_output + column < p.outputs};
  };
  const Tile tile(chunks, of_row, of_column);

  // 2. Add the bias, turn and clamp; the shared epilogue does the rest.
  constexpr int kRun = Tile::kRun;
  const uint32_t channel = first_output + Tile::first_column();
  if (channel >= p.outputs) return;
  const auto bias = *reinterpret_cast<const Vector<float, kRun>*>(p.bias + channel);
  OutputRow rows[4];
  float values[4 * kRun];
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    const uint32_t row = first_row + Tile::row(r);
    rows[r] = OutputRow::at(p.epilogue, has_row(p.input, row), row);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float value = tile.sum(r, i) + bias.at[i];
      values[r * kRun + i] = fabsf(value) > p.limit ? copysignf(p.limit, value) : value;
    }
    if (rows[r].present && channel < p.turned_outputs) rotate<kRun>(p, row, channel, values + r * kRun);
  }
  if (kSame<T, f32> || p.epilogue.output.float32) finish<f32, kRun>(p.epilogue, rows, channel, kRun, values);
  else finish<T, kRun>(p.epilogue, rows, channel, kRun, values);
}

}  // namespace tenon

#define TENON_LAYER(T, width) \
  TENON_BOUNDED_KERNEL(dense_layer_##T##_##width, LayerParams, STAGED_THREADS) { tenon::layer<T, width>(p); }
TENON_LAYER(f16, 16)
TENON_LAYER(f16, 64)
TENON_LAYER(f32, 16)
TENON_LAYER(f32, 64)
