// The samples' gradient: each pixel's incoming gradient times the weights, whose columns are [run][tap][channel].
#include "cell_lists.cuh"
#include "common/product.cuh"
#include "common/weight_pack.cuh"
#include "common/weight_pipe.cuh"

namespace tenon {

#if TENON_AMPERE_CLASS
constexpr int kBackwardWidth = AMPERE_BACKWARD_WIDTH;
#elif __CUDA_ARCH__ == 900
constexpr int kBackwardWidth = BACKWARD_WIDTH;
#else
constexpr int kBackwardWidth = NARROW_BACKWARD_WIDTH;
#endif

template <class Math>
constexpr int kBackwardStrips = kWarpStrips<Math, kBackwardWidth>;

// The weights between a band's outputs and one of its columns.
template <class T>
class ColumnWeights {
 public:
  TENON_DEVICE ColumnWeights(const BackwardParams& p, uint32_t band, uint32_t tap, uint32_t channel) : w_(p.weight) {
    const uint32_t group = p.band_groups > 1 ? channel / w_.group_channels : 0;
    first_output_ = group * w_.group_outputs;
    first_ = static_cast<const T*>(w_.values.data) + weight_offset(w_, band * p.band_groups + group, 0, tap) +
             (channel - group * w_.group_channels) * w_.values.strides[2];
  }

  TENON_DEVICE T operator[](uint32_t output) const {
    return output - first_output_ < w_.group_outputs ? first_[(output - first_output_) * w_.values.strides[1]]
                                                     : narrow<T>(0);
  }

 private:
  const WeightParams& w_;
  const T* first_;
  uint32_t first_output_;
};

// An item is one packed chunk. Items run through the taps and then the channels, as the weights usually do.
template <class Math>
TENON_DEVICE void pack_bands(const BackwardParams& p) {
  using T = Element<Math>;
  constexpr int N = kChunkElements<T>, kPassChunks = STEP_CHUNKS * kBackwardWidth;
  const TileParams& tiles = p.tiles;
  const uint32_t columns = tiles.column_tiles.value * kBackwardWidth;
  for_each_item(int64_t{tiles.groups} * tiles.steps * STEP_CHUNKS * columns, [&](int64_t band) {
    const uint32_t index = take(band, columns), word = take(band, STEP_CHUNKS), step = take(band, tiles.steps);
    uint32_t column = index;
    Vector<T, N> values = {};
    if (index < tiles.group_columns) {
      const ColumnWeights<T> weights(p, band, index % p.taps, index / p.taps);
      column = column_in_runs(p.spread.run_channels, p.taps.value, index % p.taps, index / p.taps);
#pragma unroll
      for (int i = 0; i < N; ++i)
        values.at[i] = weights[(step * STEP_CHUNKS + i / (N / 4)) * N + word * (N / 4) + i % (N / 4)];
    }
    const int64_t tile_step = (band * tiles.column_tiles.value + column / kBackwardWidth) * tiles.steps + step;
    store_weights<Math>(static_cast<Chunk*>(tiles.weights) + tile_step * kStepChunks<Math, kBackwardWidth> +
                            word * kBackwardWidth + column_of_channel(column % kBackwardWidth, N),
                        kPassChunks, bit_cast<Chunk>(values));
  });
}

// Every tile's stages in turn, and then again for the next rows.
template <int kChunks>
struct CyclingStages {
  const Chunk* weights;
  uint32_t stage, cycle, left;

  TENON_DEVICE const Chunk* operator()() {
    if (left == 0) return nullptr;
    const Chunk* const current = weights + size_t{stage} * kChunks;
    --left, stage = stage + 1 == cycle ? 0 : stage + 1;
    return current;
  }
};

// Of two pixels from `row` on, for kSteps from `step` on.
template <class T, int kSteps>
TENON_DEVICE void fetch_incoming(const BackwardParams& p, const Tile& tile, uint32_t row, uint32_t step,
                                 Chunk (&values)[kSteps][2]) {
  constexpr int N = kChunkElements<T>;
  const uint32_t outputs = p.conv.output_channels, output = (step * STEP_CHUNKS + quad_lane()) * N;
  const T* const first =
      static_cast<const T*>(p.incoming_rows) + size_t{row} * outputs + (tile.group * p.band_outputs + output);
  const auto each = [&](auto load) {
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const int beyond = i / 2 * STEP_CHUNKS * N;
      values[i / 2][i % 2] = load(first + i % 2 * outputs + beyond,
                                  row + i % 2 < uint32_t(p.conv.pixels) ? int(p.band_outputs - output) - beyond : 0);
    }
  };
  if (p.band_outputs % N == 0) each([](const T* from, int count) { return count > 0 ? load_chunk(from) : Chunk{}; });
  else each([](const T* from, int count) { return gather_elements(from, 1, count); });
}

template <class T>
TENON_DEVICE GradientSizes pixel_sizes(const BackwardParams& p, uint32_t pixel) {
  return gradient_sizes<T>(p, quotient(p.conv.first_pixel + pixel, p.conv.output_size[0] * p.conv.output_size[1]));
}

template <class T>
TENON_DEVICE void store_columns(const BackwardParams& p, const Tile& tile, uint32_t row, const float (&factors)[2],
                                const float* sums) {
  constexpr int N = kChunkElements<T>;
  const uint32_t pitch = p.channels * p.weight.taps;
  T* const first = static_cast<T*>(p.conv.columns) + size_t{row} * pitch + (tile.first_channel + quad_lane() * N);
  const auto each = [&](auto store) {
#pragma unroll
    for (int i = 0; i < kBackwardWidth / 2 / N; ++i) {
      float values[N];
#pragma unroll
      for (int e = 0; e < N; ++e) values[e] = factors[i % 2] * sums[sum_index(i % 2, i / 2 * N + e)];
      const int count = row + i % 2 < uint32_t(p.conv.pixels) ? int(tile.channels - quad_lane() * N) : 0;
      store(first + i % 2 * pitch + i / 2 * 4 * N, count - i / 2 * 4 * N, narrow_all<T, N>(values, 1));
    }
  };
  if (p.tiles.group_columns % N == 0) {
    each([](T* target, int count, const Vector<T, N>& run) {
      if (count > 0) *reinterpret_cast<Vector<T, N>*>(target) = run;
    });
  } else {
    each([](T* target, int count, const Vector<T, N>& run) {
#pragma unroll
      for (int e = 0; e < N; ++e) {
        if (e < count) target[e] = run.at[e];
      }
    });
  }
}

// The sums are short, so a block takes a run of tiles, and fetches for the next while it stores one.
template <class Math>
TENON_DEVICE void column_gradient(const BackwardParams& p) {
  using T = Element<Math>;
  constexpr int kChunks = STAGE_STEPS * kStepChunks<Math, kBackwardWidth>, kStrips = kBackwardStrips<Math>;
  const uint32_t stages = p.tiles.steps / STAGE_STEPS, across = p.tiles.all_column_tiles.value;
  const uint32_t tiles = (uint32_t(p.conv.pixels) + TILE_ROWS - 1) / TILE_ROWS * across;
  const uint32_t each = tiles / gridDim.x, longer = tiles % gridDim.x;
  const uint32_t first = blockIdx.x * each + min(blockIdx.x, longer), end = first + each + (blockIdx.x < longer);
  const auto row_of = [](const Tile& tile, int strip) {
    return tile.row_tile * TILE_ROWS + first_tile_row(thread_of_strip<kStrips>(strip));
  };
  // For want of registers, two strips take a stage in two parts.
  constexpr int kParts = kStrips, kSteps = STAGE_STEPS / kParts;
  Chunk next[kParts][kStrips][kSteps][2];
  const auto fetch = [&](const Tile& tile, uint32_t stage, int part) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip)
      fetch_incoming<T>(p, tile, row_of(tile, strip), stage * STAGE_STEPS + part * kSteps, next[part][strip]);
  };
#pragma unroll
  for (int part = 0; part < kParts; ++part) fetch(Tile(p.tiles, first), 0, part);
  auto pipe = started_pipe<kChunks, BLOCK_THREADS / kStrips>(
      CyclingStages<kChunks>{static_cast<const Chunk*>(p.tiles.weights), first % p.tiles.all_column_tiles * stages,
                             across * stages, (end - first) * stages});
#pragma unroll 1
  for (uint32_t index = first; index < end; ++index) {
    // Their loads arrive while the product runs.
    GradientSizes sizes[kStrips][2];
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i)
      sizes[i / 2][i % 2] = pixel_sizes<T>(p, row_of(Tile(p.tiles, index), i / 2) + i % 2);
    Product<Math, kBackwardWidth, kSteps, kUsualCarrySteps, kStrips> product;
#pragma unroll 1
    for (uint32_t stage = 1; stage <= stages; ++stage) {
      const Chunk* weights = nullptr;
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) product.take(next[part][strip], strip);
        fetch(Tile(p.tiles, index + (stage == stages)), stage == stages ? 0 : stage, part);
        if (part == 0) weights = pipe.acquire();
        product.start(weights + part * kChunks / kParts);
        if (part == 0) pipe.refill();
        product.wait();
      }
      pipe.release();
    }
    const Tile tile(p.tiles, index);
    const float* const sums = product.totals();
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const float factors[2] = {gradient_scale<T>(p, sizes[strip][0]).apply,
                                gradient_scale<T>(p, sizes[strip][1]).apply};
      store_columns<T>(p, tile, row_of(tile, strip), factors, sums + strip * kBackwardWidth / 2);
    }
  }
}

// The zeros between a band's groups turn one group's NaN or infinity into NaN for all. An item is one band of one
// pixel, which is computed again without the zeros if it has such a value.
template <class T>
TENON_DEVICE void separate_groups(const BackwardParams& p) {
  const WeightParams& w = p.weight;
  const uint32_t bands = w.groups / p.band_groups;
  for_each_item(p.conv.pixels * bands, [&](int64_t item) {
    const T* const incoming = static_cast<const T*>(p.incoming_rows) + item * p.band_outputs;
    bool finite = true;
#pragma unroll 4
    for (uint32_t output = 0; output < p.band_outputs; output += kChunkElements<T>) {
      const auto values = widen_chunk<T>(gather_chunk(incoming + output, 1, p.band_outputs - output));
#pragma unroll
      for (const Sum<T> value : values.at) finite &= bool(isfinite(value));
    }
    if (finite) return;
    const uint32_t band = take(item, bands), pixel = item;
    T* const columns = static_cast<T*>(p.conv.columns) + size_t{pixel} * p.channels * w.taps;
    for (uint32_t index = 0; index < p.band_channels.value * w.taps; ++index) {
      const uint32_t channel = index / p.taps, tap = index % p.taps,
                     first = channel / w.group_channels * w.group_outputs;
      const ColumnWeights<T> weights(p, band, tap, channel);
      Sum<T> sum = 0;
      for (uint32_t output = first; output < first + w.group_outputs; ++output)
        sum += widen(incoming[output]) * widen(weights[output]);
      columns[column_of(p, tap, band * p.band_channels.value + channel)] =
          narrow<T>(sum * gradient_scale<T>(p, pixel_sizes<T>(p, pixel)).apply);
    }
  });
}

}  // namespace tenon

#define TENON_SEPARATE(T) \
  TENON_KERNEL(deform_separate_groups_##T, BackwardParams) { tenon::separate_groups<T>(p); }
TENON_FOR_EACH_FLOAT(TENON_SEPARATE)

// Packing is a call's first launch, so it also empties the cells' lists and clears the scales.
#define TENON_COLUMN_GRADIENT(Math)                                                                                 \
  TENON_KERNEL(deform_band_weights_##Math, BackwardParams) {                                                        \
    tenon::pack_bands<Math>(p), tenon::empty_lists(p, {}), tenon::clear_scales(p);                                  \
  }                                                                                                                 \
  TENON_BOUNDED_KERNEL(deform_column_gradient_##Math, BackwardParams, BLOCK_THREADS / tenon::kBackwardStrips<Math>, \
                       2 + tenon::kBackwardStrips<Math> - tenon::kPasses<Math>) {                                   \
    tenon::column_gradient<Math>(p);                                                                                \
  }
TENON_COLUMN_GRADIENT(f16)
TENON_COLUMN_GRADIENT(bf16)
TENON_COLUMN_GRADIENT(tf32)
TENON_COLUMN_GRADIENT(f32)

// For a plain product, as [band][output][column].
TENON_KERNEL(deform_band_weights_f64, BackwardParams) {
  const uint32_t columns = p.weight.taps * p.band_channels.value;
  tenon::for_each_item(p.conv.output_channels * columns, [&](int64_t item) {
    int64_t band = item;
    const uint32_t column = tenon::take(band, columns), output = tenon::take(band, p.band_outputs);
    static_cast<f64*>(p.conv.weights)[item] = tenon::ColumnWeights<f64>(
        p, band, tenon::operator/(column, p.band_channels), tenon::operator%(column, p.band_channels))[output];
  });
}
