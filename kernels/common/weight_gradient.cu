// The gradients of a convolution's weight and bias: sums over the rows, in a fixed order and without atomics.
//
// A band is one group, or several small ones, of whose products only the diagonal blocks are kept. A block owns a
// square tile of one band at one tap, for one split of the rows. In each round it lists the rows that have that tap,
// and stages them through shared memory. Warps that share a part of the tile take different rows of a stage.
#include "outer_product.cuh"

namespace tenon {

// Before Volta, the list and the stages have only 48 KiB between them.
#if __CUDA_ARCH__ >= 700
constexpr uint32_t kRoundRows = 2048;
#else
constexpr uint32_t kRoundRows = 1024;
#endif
constexpr uint32_t kFlushRounds = 16, kBlockWarps = BLOCK_THREADS / 32;
#if __CUDA_ARCH__ >= 800
constexpr uint32_t kSlots = OUTER_SLOTS;
#else
constexpr uint32_t kSlots = OLD_OUTER_SLOTS;
#endif

struct PairList {
  uint32_t inputs[kRoundRows];
  uint16_t outputs[kRoundRows];  // from the round's first
  uint32_t of_warp[kBlockWarps];

  // Returns how many of the rows have the tap. The table is the caller's, so every entry is checked.
  TENON_DEVICE uint32_t build(const OuterParams& p, uint32_t tap, uint32_t first, uint32_t rows) {
    constexpr uint32_t kEach = kRoundRows / BLOCK_THREADS;
    const uint32_t warp = threadIdx.x / 32, lane = threadIdx.x % 32, own = warp * 32 * kEach + lane;
    uint32_t entries[kEach], count = 0, place = 0;
#pragma unroll
    for (uint32_t i = 0; i < kEach; ++i)
      entries[i] = own + 32 * i < rows ? __ldg(p.table + size_t{first + own + 32 * i} * p.table_taps + tap) : ~0u;
#pragma unroll
    for (uint32_t i = 0; i < kEach; ++i) count += __popc(__ballot_sync(kAllLanes, entries[i] < p.sides[1].rows));
    if (lane == 0) of_warp[warp] = count;
    __syncthreads();
    count = 0;
#pragma unroll
    for (uint32_t w = 0; w < kBlockWarps; ++w) place += w < warp ? of_warp[w] : 0, count += of_warp[w];
#pragma unroll
    for (uint32_t i = 0; i < kEach; ++i) {
      const uint32_t lanes = __ballot_sync(kAllLanes, entries[i] < p.sides[1].rows),
                     at = place + __popc(lanes & ((1u << lane) - 1));
      if (lanes >> lane & 1) inputs[at] = entries[i], outputs[at] = own + 32 * i;
      place += __popc(lanes);
    }
    __syncthreads();
    return count;
  }
};

template <class Math, int kSide>
TENON_DEVICE void weight_gradient(const OuterParams& p) {
  using T = Element<Math>;
  constexpr int N = kChunkElements<T>, kRows = OUTER_STAGE_BYTES / sizeof(T) / kSide, kPitch = kSide + OUTER_PADDING;
  constexpr int kColumns = kSide == 128 ? 64 : 32, kAcross = kSide / kColumns, kParts = kAcross * kSide / 32,
                kSlices = kBlockWarps / kParts;
  using Outer = OuterProduct<Math, kColumns, kPitch>;
  __shared__ PairList list;
  // The middle tap has the most rows, so its blocks start first. The others go split by split, to share rows in L2.
  int64_t split = blockIdx.x;
  const uint32_t across = take(split, p.sides[1].tiles), down = take(split, p.sides[0].tiles),
                 band = take(split, p.bands);
  uint32_t tap = p.table_taps / 2;
  if (split >= p.splits) {
    const uint32_t other = take(split -= p.splits, p.table_taps - 1);
    tap = other + (other >= tap);
  }
  const size_t tile_index =
      (((split * p.table_taps + tap) * p.bands + band) * p.sides[0].tiles + down) * p.sides[1].tiles + across;
  const uint32_t part = threadIdx.x / 32 % kParts, slice = threadIdx.x / 32 / kParts;
  const uint32_t first_output = part / kAcross * 32, first_channel = part % kAcross * kColumns;
  const auto staged = [](uint32_t stage, int side) {
    return reinterpret_cast<T*>(dynamic_shared()) + (stage % kSlots * 2 + side) * kRows * kPitch;
  };
  Outer product;

  bool flushed = p.accumulate;
  const auto flush = [&] {
    Sum<T>* passed = reinterpret_cast<Sum<T>*>(dynamic_shared()) + part * Outer::kSums * 32 + threadIdx.x % 32;
    for (int turn = kSlices - 1; turn > 0; --turn) {
#pragma unroll
      for (int i = 0; i < Outer::kSums && slice == turn; ++i)
        passed[32 * i] = product.take_sum(i) + (turn + 1 < kSlices ? passed[32 * i] : 0);
      __syncthreads();
    }
    Sum<T>* tile = static_cast<Sum<T>*>(p.partial) + (tile_index * kSide + first_output) * kSide + first_channel;
    // A few loads at a time: one by one they would each wait, and there are no registers for all.
    constexpr int kAtOnce = 8;
    using Pair = Vector<Sum<T>, 2>;
    const auto target = [&](int i) {
      return reinterpret_cast<Pair*>(tile + Outer::output_of(i) * kSide + Outer::channel_of(i));
    };
#pragma unroll
    for (int first = 0; first < Outer::kSums && slice == 0; first += 2 * kAtOnce) {
      Pair pairs[kAtOnce] = {};
      if (flushed) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) pairs[i] = *target(first + 2 * i);
      }
#pragma unroll
      for (int i = 0; i < 2 * kAtOnce; ++i) {
        pairs[i / 2].at[i % 2] += product.take_sum(first + i) + (kSlices > 1 ? passed[32 * (first + i)] : 0);
        if (i % 2) *target(first + i - 1) = pairs[i / 2];
      }
    }
    flushed = true;
    __syncthreads();
  };

  // This thread stages the same columns of a few rows of each side.
  constexpr int kRowStep = BLOCK_THREADS / (kSide / N), kEach = kRows / kRowStep;
  const uint32_t own_row = threadIdx.x / (kSide / N), column = threadIdx.x % (kSide / N) * N;
  const bool whole_chunks = p.sides[0].whole_chunks && p.sides[1].whole_chunks;
  const T* columns[2];
  int counts[2];
#pragma unroll
  for (int s = 0; s < 2; ++s) {
    const uint32_t within = (s ? across : down) * kSide + column, channel = band * p.sides[s].span + within;
    counts[s] = within < p.sides[s].span ? int(p.sides[s].channels - channel) : 0;
    columns[s] = element<T>(p.sides[s].values, counts[s] > 0 ? channel * p.sides[s].values.strides[1] : 0);
  }

  const int64_t all_rows = clamped_count(p.count, p.sides[0].rows), end = all_rows * (split + 1) / p.splits;
  uint32_t round = 0;
  for (int64_t first = all_rows * split / p.splits; first < end; first += kRoundRows) {
    const uint32_t rows = min(end - first, int64_t{kRoundRows}),
                   pairs = p.table ? list.build(p, tap, first, rows) : rows;
    const auto fill = [&](uint32_t stage) {
      const auto each = [&](auto copy) {
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          const uint32_t wanted = stage * kRows + own_row + i * kRowStep, pair = min(wanted, pairs - 1);
          const uint32_t output = uint32_t(first) + (p.table ? list.outputs[pair] : pair),
                         input = p.table ? list.inputs[pair] : output;
#pragma unroll
          for (int s = 0; s < 2; ++s)
            copy(reinterpret_cast<Chunk*>(staged(stage, s) + (own_row + i * kRowStep) * kPitch + column), s,
                 s ? input : output, wanted < pairs ? counts[s] : 0);
        }
      };
      if (stage * kRows < pairs && whole_chunks) {
        each([&](Chunk* target, int s, uint32_t row, int count) {
          copy_if(count > 0, target, columns[s] + uint64_t{row} * uint32_t(p.sides[s].values.strides[0]));
        });
      } else if (stage * kRows < pairs) {
        each([&](Chunk* target, int s, uint32_t row, int count) {
          *target = gather_chunk(columns[s] + row * p.sides[s].values.strides[0], p.sides[s].values.strides[1], count);
        });
      }
      commit_copies();
    };
    for (uint32_t stage = 0; stage + 1 < kSlots; ++stage) fill(stage);
#pragma unroll 1
    for (uint32_t stage = 0; stage * kRows < pairs; ++stage) {
      wait_for_copies<kSlots - 2>();
      __syncthreads();
      fill(stage + kSlots - 1);
#pragma unroll
      for (int k = 0; k < kRows / kSlices; k += Outer::kDepth) {
        const uint32_t start = (slice * (kRows / kSlices) + k) * kPitch;
        product.add(staged(stage, 0) + start + first_output, staged(stage, 1) + start + first_channel);
      }
      if (stage % 8 == 7) product.carry();
    }
    product.carry();
    __syncthreads();
    if (++round % kFlushRounds == 0 && first + kRoundRows < end) flush();
  }
  flush();
}

// An item is one weight of kOutputs adjacent outputs. Items run along the channels or the taps, as the weights do.
template <class Real, int kOutputs>
TENON_DEVICE void merge_weights(const OuterParams& p) {
  const WeightParams& w = p.weight;
  const size_t band_sums = size_t{p.sides[0].tiles} * p.sides[1].tiles * p.side * p.side,
               split_sums = band_sums * p.bands * p.table_taps;
  const uint32_t runs = w.group_outputs / kOutputs, shift = __ffs(p.side) - 1;
  const Real factor = p.weight_factor ? *p.weight_factor : 1;
  const bool taps_first = w.values.strides[2] != 1 && !p.table;
  for_each_item(int64_t{w.groups} * runs * w.taps * w.group_channels, [&](int64_t group) {
    const uint32_t fast = take(group, taps_first ? w.taps : w.group_channels),
                   slow = take(group, taps_first ? w.group_channels : w.taps);
    const uint32_t channel = taps_first ? slow : fast, tap = taps_first ? fast : slow,
                   output = take(group, runs) * kOutputs;
    int64_t band = group;
    const uint32_t in_band = take(band, p.band_groups), row = in_band * w.group_outputs + output;
    const uint32_t in_row = in_band * w.group_channels + channel,
                   column = p.table ? in_row : column_in_runs(p.run_channels, w.taps, tap, in_row);
    const size_t tile = size_t{row >> shift} * p.sides[1].tiles + (column >> shift);
    const Real* sums = static_cast<const Real*>(p.partial) + ((p.table ? tap : 0) * p.bands + band) * band_sums +
                       (tile * p.side + (row & (p.side - 1))) * p.side + (column & (p.side - 1));
    Real totals[kOutputs] = {};
#pragma unroll(8 / kOutputs)
    for (uint32_t split = 0; split < p.splits; ++split) {
#pragma unroll
      for (uint32_t i = 0; i < kOutputs; ++i) totals[i] += __ldg(sums + split * split_sums + i * p.side);
    }
    const int64_t first = weight_offset(w, group, output, tap) + channel * w.values.strides[2];
#pragma unroll
    for (uint32_t i = 0; i < kOutputs; ++i) store_any(w.values, first + i * w.values.strides[1], factor * totals[i]);
  });
}

// An item is one output's sum over every bias_parts-th row.
template <class T>
TENON_DEVICE void sum_bias_parts(const OuterParams& p) {
  const OuterSide& side = p.sides[0];
  const uint32_t count = clamped_count(p.count, side.rows);
  for_each_item(int64_t{p.bias_parts} * side.channels, [&](int64_t item) {
    int64_t row = item;
    const T* column = element<T>(side.values, take(row, side.channels) * side.values.strides[1]);
    double total = p.accumulate ? p.bias_partial[item] : 0;
    while (row < count) {
      Sum<T> run = 0;
#pragma unroll
      for (int i = 0; i < 16; ++i, row += p.bias_parts)
        run += row < count ? widen(column[row * side.values.strides[0]]) : 0;
      total += run;
    }
    p.bias_partial[item] = total;
  });
}

}  // namespace tenon

#define TENON_OUTER(Math, side, blocks) \
  TENON_RESIDENT_KERNEL(weight_gradient_##Math##_##side, OuterParams, blocks) { tenon::weight_gradient<Math, side>(p); }
#define TENON_ALL_SIDES(Math, blocks) \
  TENON_OUTER(Math, 32, blocks + 1) TENON_OUTER(Math, 64, blocks + 1) TENON_OUTER(Math, 128, blocks)
TENON_ALL_SIDES(f16, 2)
TENON_ALL_SIDES(bf16, 2)
TENON_ALL_SIDES(tf32, 2)
TENON_ALL_SIDES(f32, 1)
TENON_OUTER(f64, 32, 2)
TENON_OUTER(f64, 64, 2)

#define TENON_MERGE(Real, outputs) \
  TENON_KERNEL(weight_gradient_merge_##outputs##_##Real, OuterParams) { tenon::merge_weights<Real, outputs>(p); }
TENON_MERGE(f32, 1)
TENON_MERGE(f32, 4)
TENON_MERGE(f64, 1)
TENON_MERGE(f64, 4)

#define TENON_BIAS(T) \
  TENON_KERNEL(bias_gradient_##T, OuterParams) { tenon::sum_bias_parts<T>(p); }
TENON_FOR_EACH_FLOAT(TENON_BIAS)

// A warp for each output.
TENON_KERNEL(bias_gradient_merge, OuterParams) {
  tenon::for_each_item(int64_t{32} * p.sides[0].channels, [&](int64_t item) {
    double total = 0;
    for (size_t part = item % 32; part < p.bias_parts; part += 32)
      total += p.bias_partial[part * p.sides[0].channels + item / 32];
    total = tenon::warp_sum(total);
    if (item % 32 == 0) tenon::store_any(p.bias, item / 32 * p.bias.strides[0], total);
  });
}
