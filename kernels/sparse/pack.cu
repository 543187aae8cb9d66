// Packs a layer's weights and, in the blocks after `weight_blocks`, features whose chunks are not whole.
#include "common/weight_pack.cuh"
#include "geometry.cuh"

namespace tenon {

template <class T>
TENON_DEVICE const T* weight_at(const WeightParams& w, uint32_t group, uint32_t output, uint32_t tap,
                                uint32_t channel) {
  return static_cast<const T*>(w.values.data) + weight_offset(w, group, output, tap) + channel * w.values.strides[2];
}

// To [row][group][chunk].
template <class T>
TENON_DEVICE void copy_features(const PackParams& p, Blocks blocks) {
  const ConvParams& conv = p.conv;
  const uint32_t row_chunks = conv.tiles.groups * conv.group_chunks.value;
  const int64_t* strides = p.loose_features.strides;
  for_each_item(blocks, int64_t{conv.map.input_rows} * row_chunks, [&](int64_t item) {
    int64_t row = item;
    const uint32_t chunk = take(row, row_chunks);
    const uint32_t group = chunk / conv.group_chunks, channel = chunk % conv.group_chunks * kChunkElements<T>;
    const T* first =
        element<T>(p.loose_features, row * strides[0] + (group * p.weight.group_channels + channel) * strides[1]);
    static_cast<Chunk*>(conv.features.data)[item] = gather_chunk(first, strides[1], p.weight.group_channels - channel);
  });
}

// The weights of an output channel that meet the chunk which this lane of a quad gathers in this step.
template <class T>
TENON_DEVICE Chunk weight_chunk(const PackParams& p, uint32_t group, uint32_t output, uint32_t step, uint32_t lane) {
  const uint32_t chunk = step * STEP_CHUNKS + lane, tap = chunk / p.conv.group_chunks;
  const uint32_t channel = chunk % p.conv.group_chunks * kChunkElements<T>;
  return gather_chunk(weight_at<T>(p.weight, group, output - group * p.weight.group_outputs, tap, channel),
                      p.weight.values.strides[2], tap < p.conv.map.taps ? p.weight.group_channels - channel : 0);
}

template <class Math>
TENON_DEVICE void pack_for_tiled(const PackParams& p) {
  using T = Element<Math>;
  if (Blocks blocks; !blocks.split_off(p.weight_blocks)) return copy_features<T>(p, blocks);
  pack_weights<Math>(p.conv.tiles, blockIdx.x, [&](auto... place) { return weight_chunk<T>(p, place...); });
}

// To [column tile][step][pass][column][lane].
template <class Math>
TENON_DEVICE void pack_for_narrow(const PackParams& p) {
  using T = Element<Math>;
  if (Blocks blocks; !blocks.split_off(p.weight_blocks)) return copy_features<T>(p, blocks);
  const TileParams& tiles = p.conv.tiles;
  const uint32_t pass_chunks = STEP_CHUNKS * tiles.width, item = blockIdx.x * BLOCK_THREADS + threadIdx.x;
  const uint32_t within = item & (pass_chunks - 1), stride = item >> (__ffs(pass_chunks) - 1);
  const Tile tile(tiles, stride / tiles.steps);
  if (tile.row_tile > 0) return;
  const uint32_t channel = channel_of_column(within / STEP_CHUNKS, min(tiles.width / 4, kChunkElements<T>));
  const Chunk chunk = channel < tile.channels ? weight_chunk<T>(p, tile.group, tile.first_channel + channel,
                                                                stride % tiles.steps, within % STEP_CHUNKS)
                                              : Chunk{};
  store_weights<Math>(static_cast<Chunk*>(tiles.weights) + size_t{stride} * kPasses<Math> * pass_chunks + within,
                      pass_chunks, chunk);
}

// To [output channel][tap][chunk], for weights that do not lie so already. Threads run along what is adjacent in them.
template <class T>
TENON_DEVICE void pack_for_staged(const PackParams& p) {
  Blocks blocks;
  if (!blocks.split_off(p.weight_blocks)) return copy_features<T>(p, blocks);
  const WeightParams& w = p.weight;
  const uint32_t chunks = p.conv.group_chunks.value;
  const bool outputs_first = w.values.strides[1] == 1;
  for_each_item(blocks, int64_t{w.groups} * w.taps * w.group_outputs * chunks, [&](int64_t group) {
    const uint32_t fast = take(group, outputs_first ? w.group_outputs : chunks),
                   slow = take(group, outputs_first ? chunks : w.group_outputs);
    const uint32_t output = outputs_first ? fast : slow, chunk = outputs_first ? slow : fast, tap = take(group, w.taps);
    const uint32_t channel = chunk * kChunkElements<T>;
    static_cast<Chunk*>(p.conv.tiles.weights)[((group * w.group_outputs + output) * w.taps + tap) * chunks + chunk] =
        gather_chunk(weight_at<T>(w, group, output, tap, channel), w.values.strides[2], w.group_channels - channel);
  });
}

// To [tap][input channel of the group][group][chunk of output channels].
template <class T>
TENON_DEVICE void pack_for_direct(const PackParams& p) {
  const ConvParams& conv = p.conv;
  const uint32_t row_chunks = conv.tiles.groups * conv.group_chunks.value;
  for_each_item(int64_t{conv.map.taps} * conv.group_channels * row_chunks, [&](int64_t item) {
    int64_t tap = item;
    const uint32_t chunk = take(tap, row_chunks), channel = take(tap, conv.group_channels);
    const uint32_t column = chunk % conv.group_chunks * kChunkElements<T>;
    const T* first = weight_at<T>(p.weight, chunk / conv.group_chunks, column, tap, channel);
    static_cast<Chunk*>(conv.tiles.weights)[item] =
        gather_chunk(first, p.weight.values.strides[1], conv.tiles.group_columns - column);
  });
}

}  // namespace tenon

#define TENON_PACK(route, Math) \
  TENON_KERNEL(sparse_pack_##route##_##Math, PackParams) { tenon::pack_for_##route<Math>(p); }
TENON_PACK(tiled, f16)
TENON_PACK(tiled, bf16)
TENON_PACK(tiled, tf32)
TENON_PACK(tiled, f32)
TENON_PACK(narrow, f16)
TENON_PACK(narrow, bf16)
TENON_PACK(narrow, tf32)
TENON_PACK(narrow, f32)
TENON_PACK(staged, f16)
TENON_PACK(staged, bf16)
TENON_PACK(staged, f32)
TENON_PACK(direct, f16)
TENON_PACK(direct, bf16)
TENON_PACK(direct, f32)
TENON_PACK(direct, f64)
