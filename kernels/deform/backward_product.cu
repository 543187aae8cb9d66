// The samples' gradient: each pixel's incoming gradient times the weights, whose columns are [band][tap][channel].
#include "common/product.cuh"
#include "common/tile_output.cuh"
#include "common/weight_pack.cuh"
#include "common/weight_pipe.cuh"
#include "deform_params.h"

namespace tenon {

#if __CUDA_ARCH__ >= 800
constexpr int kBackwardWidth = BACKWARD_WIDTH;
#else
constexpr int kBackwardWidth = NARROW_BACKWARD_WIDTH;
#endif

// The weight between a band's output and one of its columns.
template <class T>
TENON_DEVICE T band_weight(const BackwardParams& p, uint32_t band, uint32_t output, uint32_t column) {
  const WeightParams& w = p.weight;
  const uint32_t channel = column % p.band_channels, group = p.band_groups > 1 ? channel / w.group_channels : 0;
  const uint32_t own_output = output - group * w.group_outputs;
  if (own_output >= w.group_outputs) return narrow<T>(0);
  const int64_t offset = weight_offset(w, band * p.band_groups + group, own_output, column / p.band_channels);
  return static_cast<const T*>(w.values.data)[offset + (channel - group * w.group_channels) * w.values.strides[2]];
}

template <class Math>
TENON_DEVICE void pack_bands(const BackwardParams& p) {
  using T = Element<Math>;
  pack_weights<Math>(p.tiles, blockIdx.x, [&](uint32_t band, uint32_t column, uint32_t step, uint32_t lane) {
    Vector<T, kChunkElements<T>> values;
#pragma unroll
    for (int i = 0; i < kChunkElements<T>; ++i)
      values.at[i] = band_weight<T>(p, band, (step * STEP_CHUNKS + lane) * kChunkElements<T> + i,
                                    column - band * p.tiles.group_columns);
    return bit_cast<Chunk>(values);
  });
}

template <class Math>
TENON_DEVICE void column_gradient(const BackwardParams& p) {
  using T = Element<Math>;
  constexpr int N = kChunkElements<T>, kChunks = STAGE_STEPS * kStepChunks<Math, kBackwardWidth>;
  const Tile tile(p.tiles, blockIdx.x);
  const uint32_t stages = p.tiles.steps / STAGE_STEPS, row = tile.row_tile * TILE_ROWS + first_tile_row();
  const OutputRow rows[2] = {OutputRow::at(p.conv.epilogue, row < p.conv.pixels, row),
                             OutputRow::at(p.conv.epilogue, row + 1 < p.conv.pixels, row + 1)};
  const T* incoming =
      static_cast<const T*>(p.incoming_rows) + row * p.conv.output_channels + tile.group * p.band_outputs;
  Chunk next[STAGE_STEPS][2];
  const auto fetch = [&](uint32_t stage) {
    const auto each = [&](auto load) {
#pragma unroll
      for (int i = 0; i < 2 * STAGE_STEPS; ++i) {
        const uint32_t output = ((stage * STAGE_STEPS + i / 2) * STEP_CHUNKS + quad_lane()) * N;
        next[i / 2][i % 2] = load(incoming + i % 2 * p.conv.output_channels + output,
                                  rows[i % 2].present ? int(p.band_outputs - output) : 0);
      }
    };
    if (p.band_outputs % N == 0)
      each([](const T* first, int count) { return count > 0 ? load_chunk(first) : Chunk{}; });
    else each([](const T* first, int count) { return gather_elements(first, 1, count); });
  };
  fetch(0);

  const Chunk* weights = static_cast<const Chunk*>(p.tiles.weights) + size_t{tile.column_tile} * stages * kChunks;
  const auto source = [weights](uint32_t stage) { return weights + size_t{stage} * kChunks; };
  WeightPipe<kChunks, decltype(source)> pipe(p.tiles, stages, source);
  Product<Math, kBackwardWidth, STAGE_STEPS> product;
#pragma unroll 1
  for (uint32_t stage = 0; stage < stages; ++stage) {
    Chunk current[STAGE_STEPS][2];
    memcpy(current, next, sizeof current);
    if (stage + 1 < stages) fetch(stage + 1);
    product.start(current, pipe.acquire());
    product.wait();
    pipe.release();
  }
  output_tile<T, kBackwardWidth>(p.tiles, p.conv.epilogue, tile, rows, product.totals());
}

}  // namespace tenon

#define TENON_COLUMN_GRADIENT(Math, blocks)                                              \
  TENON_KERNEL(deform_pack_bands_##Math, BackwardParams) { tenon::pack_bands<Math>(p); } \
  TENON_RESIDENT_KERNEL(deform_column_gradient_##Math, BackwardParams, blocks) { tenon::column_gradient<Math>(p); }
TENON_COLUMN_GRADIENT(f16, 2)
TENON_COLUMN_GRADIENT(bf16, 2)
TENON_COLUMN_GRADIENT(tf32, 2)
TENON_COLUMN_GRADIENT(f32, 1)

// For a plain product, as [band][output][column].
TENON_KERNEL(deform_pack_bands_f64, BackwardParams) {
  const uint32_t columns = p.weight.taps * p.band_channels.value;
  tenon::for_each_item(p.conv.output_channels * columns, [&](int64_t item) {
    int64_t band = item;
    const uint32_t column = tenon::take(band, columns), output = tenon::take(band, p.band_outputs);
    static_cast<f64*>(p.conv.weights)[item] = tenon::band_weight<f64>(p, band, output, column);
  });
}
