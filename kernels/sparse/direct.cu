// Layers without tensor cores: pooling, depthwise layers, tiny groups and float64.
// A thread computes one chunk of one output row, from the taps that the row has.
#include "common/epilogue.cuh"
#include "reduce.cuh"

namespace tenon {

enum class Direct { pool, channelwise, grouped };

template <class T, Direct kKind>
TENON_DEVICE void direct(const ConvParams& p) {
  constexpr int N = kChunkElements<T>;
  const uint32_t row_chunks = p.tiles.groups * p.group_chunks.value, count = clamped_count(p.map.count, p.map.rows);
  const int64_t* strides = p.features.strides;
  for_each_item(int64_t{p.map.rows} * row_chunks, [&](int64_t item) {
    const uint32_t chunk = take(item, row_chunks);
    const uint32_t group = chunk / p.group_chunks, column = chunk % p.group_chunks * N;
    const int columns = p.tiles.group_columns - column;
    OutputRow rows[1] = {OutputRow::at(p.epilogue, true, item)};
    rows[0].padding = item >= count;

    Sum<T> sums[N] = {};
    uint32_t seen = 0;
    int32_t winners[N];
    const auto winner = [&](int i) {
      return element<int32_t>(p.winners, item * p.winners.strides[0] + (column + i) * p.winners.strides[1]);
    };
#pragma unroll
    for (int i = 0; i < N; ++i)
      winners[i] = kKind == Direct::pool && p.selects && i < columns && !rows[0].padding ? *winner(i) : -1;
    for (uint32_t first = 0; first < p.map.taps && !rows[0].padding; first += 32) {
      const int32_t* entries = p.map.table + item * p.map.taps + first;
      uint32_t present = taps_present(p.map, entries, first);
      for (; present != 0; present &= present - 1, ++seen) {
        const uint32_t bit = __ffs(present) - 1;
        const T* input = element<T>(p.features, __ldg(entries + bit) * strides[0]);
        const Chunk* weights =
            static_cast<const Chunk*>(p.tiles.weights) + size_t{first + bit} * p.group_channels * row_chunks + chunk;
        if constexpr (kKind == Direct::grouped) {
          Sum<T> of_tap[N] = {};
#pragma unroll 4
          for (uint32_t channel = 0; channel < p.group_channels; ++channel) {
            const Sum<T> value = widen(input[(group * p.group_channels + channel) * strides[1]]);
            const auto weight = widen_chunk<T>(load_chunk(weights + size_t{channel} * row_chunks));
#pragma unroll
            for (int i = 0; i < N; ++i) of_tap[i] += value * weight.at[i];
          }
#pragma unroll
          for (int i = 0; i < N; ++i) sums[i] += of_tap[i];
        } else {
          const auto values = widen_chunk<T>(gather_chunk(input + column * strides[1], strides[1], columns));
          const auto weight = widen_chunk<T>(kKind == Direct::channelwise ? load_chunk(weights) : Chunk{});
#pragma unroll
          for (int i = 0; i < N; ++i) {
            if (kKind != Direct::pool) {
              sums[i] += values.at[i] * weight.at[i];
            } else if (p.selects) {
              if (winners[i] == first + bit) sums[i] = values.at[i];
            } else {
              if (overtakes(sums[i], values.at[i], seen)) winners[i] = first + bit;
              sums[i] = reduce_step(p.reduction, sums[i], values.at[i], seen);
            }
          }
        }
      }
    }
    if constexpr (kKind == Direct::pool) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        sums[i] = reduce_result(p.reduction, sums[i], seen);
        if (p.winners.data && !p.selects && i < columns) *winner(i) = winners[i];
      }
    }
    finish<T, N>(p.epilogue, rows, group * p.tiles.group_columns + column, columns, sums);
  });
}

}  // namespace tenon

#define TENON_DIRECT(kind, T) \
  TENON_KERNEL(sparse_direct_##kind##_##T, ConvParams) { tenon::direct<T, tenon::Direct::kind>(p); }
#define TENON_ALL_DIRECT(T)    \
  TENON_DIRECT(pool, T)        \
  TENON_DIRECT(channelwise, T) \
  TENON_DIRECT(grouped, T)
TENON_FOR_EACH_FLOAT(TENON_ALL_DIRECT)
