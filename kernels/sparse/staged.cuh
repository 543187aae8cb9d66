// Sparse convolution of many rows, from sm_80 on: out[row] = sum over taps of in[table[row][tap]] * weight[tap].
//
// A block owns a tile of TILE_ROWS rows and kWidth channels, and writes it once, without atomics. Its reduction runs
// over the channels of the taps that the tile lists (tile_lists.cuh), one tap after another without gaps. So no width
// is padded, and a stage may hold the end of one tap and the start of the next.
//
// Rows and weights are both gathered with cp.async into a ring of stages (stage.cuh). The weights are read where they
// lie, as [output channel][tap][channel], so a layer takes one launch. An absent neighbour is a zero-filled copy.
#pragma once

#include "common/staged_output.cuh"
#include "common/staged_product.cuh"
#include "tile_lists.cuh"
#include "warp_rows.cuh"

#if __CUDA_ARCH__ >= 800
namespace tenon {

// A thread copies from one row in each strip, and from as many channels.
static_assert(kLinesAtOnce == STRIP_ROWS);

// The map's bytes are the caller's, so every count, tap and row that comes from them is checked.
template <class T, int kWidth>
class GatherSource {
 public:
  static constexpr int kUnrolledFills = 2;

  TENON_DEVICE GatherSource(const ConvParams& p, const Tile& tile)
      : p_(p),
        taps_(taps_of_tile(p.map, tile.row_tile) + 1),
        rows_(rows_of_tile(p.map, tile.row_tile) + copied_line() * kStrips),
        features_(static_cast<const Chunk*>(p.features.data) + tile.group * p.group_chunks.value),
        weights_(advanced(static_cast<const Chunk*>(p.tiles.weights), tile.first_channel + channel_of(copied_line()),
                          channel_bytes())),
        channels_(tile.channels - channel_of(copied_line())),
        chunks_(uniform(min(__ldg(taps_ - 1), p.map.taps)) * p.group_chunks.value) {
    next_ = look_up(position_);
  }

  TENON_DEVICE uint32_t stages() const { return (chunks_ + kStageChunks - 1) / kStageChunks; }
  TENON_DEVICE uint32_t strips(int age) const { return strips_ >> age * kStrips; }

  TENON_DEVICE void fill(uint32_t target) {
    const Origin origin = next_;
    // Loads return in order, so behind this stage's copies the next one's origins would arrive a stage late.
    next_ = look_up(position_ + kStageChunks);
    if (position_ - copied_chunk() < chunks_) copy(origin, target);
    strips_ = strips_ << kStrips | __reduce_or_sync(kAllLanes, origin.tap.strips());
    position_ += kStageChunks;
  }

 private:
  // It adds up: that of a thread's first line, and that of a multiple of kLinesAtOnce.
  static TENON_DEVICE uint32_t channel_of(uint32_t column) { return channel_of_column(column, kChunkElements<T>); }
  TENON_DEVICE uint32_t channel_bytes() const { return p_.map.taps * p_.group_chunks.value * CHUNK_BYTES; }

  // Where this thread's chunk of one stage comes from. Past the last tap it has no strips.
  struct Origin {
    ListedTap tap{0};
    uint32_t chunk;
    Chunk inputs[2] = {};
  };

  TENON_DEVICE Origin look_up(uint32_t position) const {
    const uint32_t listed = position / p_.group_chunks;
    const uint32_t* const inputs = advanced(rows_, listed, TILE_ROWS * sizeof(uint32_t));
    Origin origin;
    origin.chunk = position - listed * p_.group_chunks.value;
    if (position >= chunks_) return origin;
    origin.tap = {__ldg(taps_ + listed)};
    origin.inputs[0] = load_chunk(inputs), origin.inputs[1] = load_chunk(inputs + 4);
    return origin;
  }

  TENON_DEVICE void copy(const Origin& origin, uint32_t first_line) const {
    const bool present = origin.tap.strips() != 0 && origin.tap.tap() < p_.map.taps;
    const uint32_t rows = present ? p_.map.input_rows : 0;
    const Chunk* const features = features_ + origin.chunk;
#pragma unroll
    for (uint32_t strip = 0; strip < kStrips; ++strip) {
      const uint32_t input = origin.inputs[strip / 4].at[strip % 4];
      copy_chunk_if(input < rows, first_line + strip * kStripBytes, advanced(features, input, p_.row_bytes));
    }
    const int channels = present ? channels_ : 0;
    const Chunk* const weights = weights_ + (origin.tap.tap() * p_.group_chunks.value + origin.chunk);
#pragma unroll
    for (uint32_t column = 0; column < kWidth; column += kLinesAtOnce) {
      const int channel = channel_of(column);
      copy_chunk_if(channel < channels, first_line + kRowsBytes + column * kLineBytes,
                    advanced(weights, channel, channel_bytes()));
    }
  }

  const ConvParams& p_;
  const uint32_t *const taps_, *const rows_;
  const Chunk *const features_, *const weights_;
  // The tile's channels from this thread's first on, and the chunks of its reduction.
  const int channels_;
  const uint32_t chunks_;

  // This thread's chunk of the next stage to fill, counted along the reduction.
  uint32_t position_ = copied_chunk();
  Origin next_;

  // Of the stages on their way, the latest lowest.
  uint32_t strips_ = 0;
};

// A third slot pays only where wgmma empties the ring faster than L2 fills it, and costs no resident block.
template <int kWidth>
constexpr int kStagedSlots = __CUDA_ARCH__ == 900 && kWidth > 64 ? 3 : 2;

template <class Math, int kWidth>
TENON_DEVICE void staged_layer(const ConvParams& p) {
  using T = Element<Math>;
  static_assert(STAGED_THREADS == TILE_ROWS);
  __shared__ uint32_t output_rows[TILE_ROWS];
  const Tile tile(p.tiles, blockIdx.x);

  // 1. Fill the ring, and note where the tile's rows go.
  const MarkedRow own_row(p.map, tile.row_tile * TILE_ROWS + threadIdx.x);
  StageRing<kWidth, kStagedSlots<kWidth>, GatherSource<T, kWidth>> pipe({p, tile});
  output_rows[threadIdx.x] = own_row.word;

  // 2. Multiply each stage while the next ones arrive.
  auto product = staged_product<Math, kWidth>();
  typename decltype(product)::Sums sums;
  product.add_all(pipe, sums);
  wait_for_copies<0>();
  __syncthreads();

  // 3. Apply the epilogue, and write each row once.
  const auto row_of = [&](int own, int r) { return MarkedRow(output_rows[sums.row(own, r)]).output(p); };
  if (p.writes_chunks) finish_by_chunks<T>(p.epilogue, tile, sums, row_of);
  else finish_by_patches<T>(p.epilogue, tile, sums, row_of);
}

}  // namespace tenon
#endif

// The plan does not choose these before sm_80. The numbers of blocks are what the registers allow without spills.
#if __CUDA_ARCH__ >= 800
#define TENON_STAGED_BODY(Math, width) tenon::staged_layer<Math, width>(p);
#else
#define TENON_STAGED_BODY(Math, width)
#endif
#define TENON_STAGED(Math, width, blocks)                                                    \
  TENON_BOUNDED_KERNEL(sparse_staged_##Math##_##width, ConvParams, STAGED_THREADS, blocks) { \
    TENON_STAGED_BODY(Math, width)                                                           \
  }
