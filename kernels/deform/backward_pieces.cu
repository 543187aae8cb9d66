// What comes before and after the spreading of a piece; see backward.cu. The jobs of a launch are independent. Each is
// short, and the lists wait on latency while the turns wait on bandwidth, so they run side by side.
#include "cell_lists.cuh"
#include "turn.cuh"

namespace tenon {

template <class T, int N>
TENON_DEVICE Vector<T, N>* runs_of(void* values, int64_t offset) {
  return reinterpret_cast<Vector<T, N>*>(static_cast<T*>(values) + offset);
}

// Moves some pixels of `tensor` to rows that are `pitch` apart. `first_row(channel)` has that channel of the first.
template <class T, int N, class FirstRow>
TENON_DEVICE void turn_to_rows(Blocks blocks, const Turned& what, uint32_t pitch, FirstRow first_row) {
  for_each_turn<T>(
      blocks, what, [](const Position&) {},
      [&](const TurnTile<T>& tile) {
        tile.template copy_tensor<true>();
        __syncthreads();
        Vector<T, N>* const first = first_row(tile.template run_channel<N>());
        tile.template for_each_run<N>([&](int, int64_t pixel, T* values) {
          Vector<T, N> run;
#pragma unroll
          for (int e = 0; e < N; ++e) run.at[e] = values[e];
          first[pixel * (pitch / N)] = run;
        });
      });
}

TENON_DEVICE Turned piece_images(const BackwardParams& p, const Strided& tensor) {
  return {tensor, p.conv.input_size, p.first_image * image_pixels(p), p.images * image_pixels(p), p.channels};
}

template <class T, int N>
TENON_DEVICE void turn_images(const BackwardParams& p, Blocks blocks) {
  turn_to_rows<T, N>(blocks, piece_images(p, p.conv.input), p.spread.plane_pitch, [&](uint32_t channel) {
    return runs_of<T, N>(p.image_rows, row_of(p, 0, channel) + channel % p.spread.plane_channels);
  });
  const int64_t sums = p.sums ? p.channels / p.spread.plane_channels * plane_values(p) : 0;
  for_each_item(blocks, sums / N, [&](int64_t run) { runs_of<Sum<T>, N>(p.sums, 0)[run] = {}; });
}

template <class T, int N>
TENON_DEVICE void turn_incoming(const BackwardParams& p, Blocks blocks) {
  const uint32_t channels = p.conv.output_channels;
  turn_to_rows<T, N>(blocks, {p.incoming, p.conv.output_size, p.conv.first_pixel, p.conv.pixels, channels}, channels,
                     [&](uint32_t channel) { return runs_of<T, N>(p.incoming_rows, channel); });
}

// Runs of several channels are only for sums that are not interleaved.
template <class T, int N>
TENON_DEVICE void finish_images(const BackwardParams& p, Blocks blocks) {
  __shared__ float factors[TURN_SIDE];
  const auto note_factor = [&](const Position& at) {
    if (kScalesColumns<T>) factors[threadIdx.x] = gradient_scale<T>(p, at.image).undo * sample_scale<T>(p).undo;
  };
  for_each_turn<T>(blocks, piece_images(p, p.grad_input), note_factor, [&](const TurnTile<T>& tile) {
    const uint32_t channel = tile.template run_channel<N>();
    const auto* const first =
        runs_of<Sum<T>, N>(p.sums, row_of(p, 0, channel) + place_of(p, channel % p.spread.plane_channels));
    Vector<Sum<T>, N> sums[TurnTile<T>::kEach / N];
    tile.template for_each_run<N>(
        [&](int i, int64_t pixel, T*) { sums[i] = first[pixel * (p.spread.plane_pitch / N)]; });
    tile.template for_each_run<N>([&](int i, int64_t pixel, T* values) {
#pragma unroll
      for (int e = 0; e < N; ++e)
        values[e] = narrow<T>(kScalesColumns<T> ? sums[i].at[e] * factors[pixel % TURN_SIDE] : sums[i].at[e]);
    });
    __syncthreads();
    tile.template copy_tensor<false>();
  });
}

template <class T>
TENON_DEVICE void open_piece(const BackwardParams& p) {
  Blocks blocks;
  if constexpr (kHasCells<T>) {
    if (blocks.split_off(p.list_blocks)) return link_samples<T>(p, blocks);
  }
  if constexpr (kScalesColumns<T>) {
    if (blocks.split_off(p.search_blocks)) return find_largest(p, blocks);
  }
  if (blocks.split_off(p.image_blocks))
    p.channels_in_fours ? turn_images<T, 4>(p, blocks) : turn_images<T, 1>(p, blocks);
  else p.conv.output_channels % 4 == 0 ? turn_incoming<T, 4>(p, blocks) : turn_incoming<T, 1>(p, blocks);
}

template <class T>
TENON_DEVICE void close_piece(const BackwardParams& p) {
  if (kScalesColumns<T> && blockIdx.x == 0 && threadIdx.x == 0) p.scales->weight_factor = sample_scale<T>(p).undo;
  Blocks blocks;
  if constexpr (kHasCells<T>) {
    if (blocks.split_off(p.list_blocks)) return unlink_samples<T>(p, blocks);
  }
  if (p.image_blocks == 0) return;
  if (p.channels_in_fours && !p.spread.interleaved) finish_images<T, 4>(p, blocks);
  else finish_images<T, 1>(p, blocks);
}

}  // namespace tenon

#define TENON_PIECE(T)                                                                                               \
  TENON_RESIDENT_KERNEL(deform_open_piece_##T, BackwardParams, (sizeof(T) < 8 ? 4 : 2)) { tenon::open_piece<T>(p); } \
  TENON_RESIDENT_KERNEL(deform_close_piece_##T, BackwardParams, (sizeof(T) < 8 ? 4 : 2)) { tenon::close_piece<T>(p); }
TENON_FOR_EACH_FLOAT(TENON_PIECE)
