// What comes before and after the spreading of a piece; see backward.cu. The jobs of a launch are independent. Each is
// short, and the lists wait on latency while the turns wait on bandwidth, so they run side by side.
#include "cell_lists.cuh"

namespace tenon {

template <class T>
struct TurnTile {
  T values[TURN_SIDE][TURN_SIDE + (sizeof(T) == 2 ? 2 : 1)];
  T* starts[TURN_SIDE];

  // One for all the jobs of a kernel.
  static TENON_DEVICE TurnTile& shared() {
    __shared__ TurnTile tile;
    return tile;
  }
};

// Moves each channel of `count` pixels between `tensor` and rows with the channels last. `in_rows(pixel, channel, run)`
// stores or loads N channels there. Lanes run along what is adjacent.
template <class T, int N, bool kToRows, class InRows>
TENON_DEVICE void turn(Blocks blocks, const Strided& tensor, const int64_t (&size)[2], int64_t first, int64_t count,
                       uint32_t channels, InRows in_rows) {
  constexpr int kStep = BLOCK_THREADS / TURN_SIDE, kEach = TURN_SIDE / kStep;
  auto& tile = TurnTile<T>::shared().values;
  auto& starts = TurnTile<T>::shared().starts;
  const uint32_t across = (channels + TURN_SIDE - 1) / TURN_SIDE, fast = threadIdx.x % TURN_SIDE,
                 slow = threadIdx.x / TURN_SIDE;
  for (int64_t index = blocks.index; index < (count + TURN_SIDE - 1) / TURN_SIDE * across; index += blocks.count) {
    int64_t first_pixel = index;
    const uint32_t first_channel = take(first_pixel, across) * TURN_SIDE;
    first_pixel *= TURN_SIDE;
    const uint32_t pixels = min(count - first_pixel, int64_t{TURN_SIDE}),
                   width = min(channels - first_channel, TURN_SIDE);
    __syncthreads();
    if (slow == 0)
      starts[fast] = element<T>(tensor, Position(size, first + first_pixel + fast).in(tensor, first_channel));
    __syncthreads();

    // `place(i)` is this thread's i-th cell of the tile and its element; it has those with slow + i * kStep below
    // `end`.
    const auto copy = [&](uint32_t end, auto place) {
      T values[kEach];
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (slow + i * kStep < end) values[i] = *place(i, !kToRows);
      }
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (slow + i * kStep < end) *place(i, kToRows) = values[i];
      }
    };
    const auto in_tensor = [&] {
      const int64_t stride = tensor.strides[1];
      T* const start = starts[fast] + slow * stride;
      if (stride == 1) {
        copy(fast < width ? pixels : 0,
             [&](int i, bool cell) { return cell ? &tile[slow + i * kStep][fast] : starts[slow + i * kStep] + fast; });
      } else {
        copy(fast < pixels ? width : 0,
             [&](int i, bool cell) { return cell ? &tile[fast][slow + i * kStep] : start + i * kStep * stride; });
      }
    };
    if constexpr (kToRows) in_tensor(), __syncthreads();
    const uint32_t c = threadIdx.x % (TURN_SIDE / N) * N;
#pragma unroll 4
    for (uint32_t i = 0; i < kEach / N; ++i) {
      const uint32_t pixel = threadIdx.x / (TURN_SIDE / N) + i * kStep * N;
      if (pixel >= pixels || c >= width) continue;
      Vector<T, N> run;
#pragma unroll
      for (int e = 0; e < N && kToRows; ++e) run.at[e] = tile[pixel][c + e];
      in_rows(first_pixel + pixel, first_channel + c, run);
#pragma unroll
      for (int e = 0; e < N && !kToRows; ++e) tile[pixel][c + e] = run.at[e];
    }
    if constexpr (!kToRows) __syncthreads(), in_tensor();
  }
}

template <class T, int N>
TENON_DEVICE Vector<T, N>& run_at(void* values, int64_t offset) {
  return *reinterpret_cast<Vector<T, N>*>(static_cast<T*>(values) + offset);
}

template <class T, int N>
TENON_DEVICE void turn_images(const BackwardParams& p, Blocks blocks) {
  const int64_t count = p.images * image_pixels(p);
  turn<T, N, true>(blocks, p.conv.input, p.conv.input_size, p.first_image * image_pixels(p), count, p.channels,
                   [&](int64_t pixel, uint32_t channel, const Vector<T, N>& run) {
                     const int64_t at = row_of(p, pixel, channel) + channel % p.spread.plane_channels;
                     run_at<T, N>(p.image_rows, at) = run;
                     if (p.sums) run_at<Sum<T>, N>(p.sums, at) = {};
                   });
}

template <class T, int N>
TENON_DEVICE void turn_incoming(const BackwardParams& p, Blocks blocks) {
  turn<T, N, true>(blocks, p.incoming, p.conv.output_size, p.conv.first_pixel, p.conv.pixels, p.conv.output_channels,
                   [&](int64_t pixel, uint32_t channel, const Vector<T, N>& run) {
                     run_at<T, N>(p.incoming_rows, pixel * p.conv.output_channels + channel) = run;
                   });
}

// Runs of several channels are only for sums that are not interleaved.
template <class T, int N>
TENON_DEVICE void finish_images(const BackwardParams& p, Blocks blocks) {
  const int64_t count = p.images * image_pixels(p);
  const float undo_samples = sample_scale<T>(p).undo;
  turn<T, N, false>(blocks, p.grad_input, p.conv.input_size, p.first_image * image_pixels(p), count, p.channels,
                    [&](int64_t pixel, uint32_t channel, Vector<T, N>& run) {
                      const int64_t at = row_of(p, pixel, channel) + place_of(p, channel % p.spread.plane_channels);
                      auto sums = run_at<Sum<T>, N>(p.sums, at);
                      if constexpr (kScalesColumns<T>) {
                        const int64_t image = p.first_image + quotient(pixel, image_pixels(p));
                        const float undo = gradient_scale<T>(p, image).undo * undo_samples;
#pragma unroll
                        for (float& sum : sums.at) sum *= undo;
                      }
                      run = narrow_all<T, N>(sums.at, 1);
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
