// Reversed maps, and the gradients of pooling and voxelisation. Each input gathers its own gradient.
#include "common/epilogue.cuh"
#include "reduce.cuh"

namespace tenon {

// An item is one chunk of one input row.
template <class T>
TENON_DEVICE void pool_gradient(const SpreadParams& p) {
  constexpr int N = kChunkElements<T>;
  const uint32_t chunks = (p.channels + N - 1) / N;
  for_each_item(int64_t{p.rows} * chunks, [&](int64_t row) {
    const uint32_t column = take(row, chunks) * N;
    const int columns = p.channels - column;
    const auto chunk_of = [&](const AnyFloats& t, int64_t at) {
      return widen_chunk<T>(
          gather_chunk(static_cast<const T*>(t.data) + offset_in(t, at, column), t.strides[1], columns));
    };
    Sum<T> sums[N] = {};
    for (uint32_t first = 0; first < p.reversed.taps; first += 32) {
      const int32_t* entries = p.reversed.table + row * p.reversed.taps + first;
      for (uint32_t present = taps_present(p.reversed, entries, first); present != 0; present &= present - 1) {
        const uint32_t bit = __ffs(present) - 1, output = entries[bit];
        auto incoming = chunk_of(p.incoming, output), own = incoming, largest = incoming;
        if (p.features.data) own = chunk_of(p.features, row), largest = chunk_of(p.output, output);
        const Sum<T> inputs = p.tallies ? p.tallies[output] : 1;
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const bool lost =
              p.winners.data
                  ? i >= columns || *element<int32_t>(p.winners, output * p.winners.strides[0] +
                                                                     (column + i) * p.winners.strides[1]) != first + bit
                  : p.features.data && own.at[i] != largest.at[i];
          sums[i] += lost ? 0 : p.tallies ? incoming.at[i] / inputs : incoming.at[i];
        }
      }
    }
    store_run(p.result, row, column, columns, narrow_all<T, N>(sums, 1));
  });
}

// At least p.outputs if the row has none.
TENON_DEVICE uint32_t owner_of(const SpreadParams& p, int64_t row) {
  return row < clamped_count(p.count, p.rows) ? *element<int32_t>(p.owners, row * p.owners.strides[0]) : -1;
}

// Atomics on one address take turns, so the lanes that count the same one add once.
TENON_DEVICE void count_one(uint32_t* counter) {
#if __CUDA_ARCH__ >= 700
  const uint32_t lanes = __match_any_sync(__activemask(), reinterpret_cast<uintptr_t>(counter));
  if (threadIdx.x % 32 == __ffs(lanes) - 1) atomicAdd(counter, __popc(lanes));
#else
  atomicAdd(counter, 1);
#endif
}

}  // namespace tenon

using namespace tenon;

// The reversed table starts as all -1. An input and a tap name at most one output, so no entry is written twice.
TENON_KERNEL(sparse_map_reverse, ReverseParams) {
  const uint32_t count = clamped_count(p.map.count, p.map.rows);
  if (blockIdx.x == 0 && threadIdx.x == 0) *p.reversed.count = p.reversed.rows;
  for_each_item(int64_t{count} * p.map.taps, [&](int64_t item) {
    const uint32_t input = p.map.table[item], tap = take(item, p.map.taps);
    if (input < p.map.input_rows) p.reversed.table[size_t{input} * p.map.taps + tap] = item;
  });
  for_each_item(p.input_counts ? count : 0, [&](int64_t row) {
    uint32_t inputs = 0;
    for (uint32_t first = 0; first < p.map.taps; first += 32)
      inputs += __popc(taps_present(p.map, p.map.table + row * p.map.taps + first, first));
    p.input_counts[row] = inputs;
  });
}

#define TENON_POOL_GRADIENT(T) \
  TENON_KERNEL(sparse_pool_gradient_##T, SpreadParams) { pool_gradient<T>(p); }
TENON_FOR_EACH_FLOAT(TENON_POOL_GRADIENT)

// Whole numbers add up, and have a minimum, whatever their order.
TENON_KERNEL(sparse_reduce_tally, SpreadParams) {
  const uint32_t each = p.reduction == REDUCE_MAX ? p.channels : 1;
  for_each_item(int64_t{p.rows} * each, [&](int64_t row) {
    const uint32_t channel = take(row, each), owner = owner_of(p, row);
    if (owner >= p.outputs) return;
    uint32_t* const tally = p.tallies + size_t{owner} * each + channel;
    if (p.reduction == REDUCE_MEAN) return count_one(tally);
    // Looking first spares a crowded owner most of its atomics.
    if (load_any(p.features, offset_in(p.features, row, channel)) ==
            load_any(p.output, offset_in(p.output, owner, channel)) &&
        row < __ldcg(tally))
      atomicMin(tally, row);
  });
}

TENON_KERNEL(sparse_reduce_gradient, SpreadParams) {
  for_each_item(int64_t{p.rows} * p.channels, [&](int64_t row) {
    const uint32_t channel = take(row, p.channels), owner = owner_of(p, row);
    const bool gets =
        owner < p.outputs && (p.reduction != REDUCE_MAX || p.tallies[size_t{owner} * p.channels + channel] == row);
    const double value = gets ? load_any(p.incoming, offset_in(p.incoming, owner, channel)) : 0;
    store_any(p.result, offset_in(p.result, row, channel),
              gets && p.reduction == REDUCE_MEAN ? value / p.tallies[owner] : value);
  });
}
