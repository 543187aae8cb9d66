// Turns pixels between a tensor's own layout and rows with the channels last, through square tiles in shared memory.
// On either side, lanes run along what is adjacent.
#pragma once

#include "positions.cuh"

namespace tenon {

// `count` pixels of a tensor whose images have `size`, from the `first` on.
struct Turned {
  const Strided& tensor;
  const int64_t (&size)[2];
  int64_t first, count;
  uint32_t channels;
};

template <class T>
class TurnTile {
 public:
  static constexpr int kStep = BLOCK_THREADS / TURN_SIDE, kEach = TURN_SIDE / kStep;

  // The first TURN_SIDE threads call `visit(a pixel's position)`. The block must meet before the tile is used.
  template <class Visit>
  TENON_DEVICE TurnTile(const Turned& what, int64_t index, uint32_t across, Visit visit)
      : tensor_(element<T>(what.tensor, 0)),
        stride_(what.tensor.strides[1]),
        first_channel_(take(index, across) * TURN_SIDE),
        first_pixel_(index * TURN_SIDE),
        pixels_(min(what.count - first_pixel_, int64_t{TURN_SIDE})),
        channels_(min(what.channels - first_channel_, TURN_SIDE)) {
    if (threadIdx.x >= TURN_SIDE) return;
    const Position at(what.size, what.first + first_pixel_ + threadIdx.x);
    shared().starts[threadIdx.x] = at.in(what.tensor, first_channel_);
    visit(at);
  }

  template <bool kToTile>
  TENON_DEVICE void copy_tensor() const {
    const uint32_t fast = threadIdx.x % TURN_SIDE, slow = threadIdx.x / TURN_SIDE;
    if (stride_ == 1) {
      copy<kToTile>(fast < channels_ ? pixels_ - slow : 0, &shared().values[slow][fast], kStep * kPitch,
                    [&](int i) { return tensor_ + shared().starts[slow + i * kStep] + fast; });
    } else {
      T* next = tensor_ + shared().starts[fast] + slow * stride_;
      copy<kToTile>(fast < pixels_ ? channels_ - slow : 0, &shared().values[fast][slow], kStep, [&](int) {
        T* const current = next;
        return next += kStep * stride_, current;
      });
    }
  }

  // In the rows, a thread has N channels from this one on, of a few pixels.
  template <int N>
  TENON_DEVICE uint32_t run_channel() const {
    return first_channel_ + threadIdx.x % (TURN_SIDE / N) * N;
  }

  // Calls visit(the run's number, its pixel, its place in the tile) for each of those.
  template <int N, class Visit>
  TENON_DEVICE void for_each_run(Visit visit) const {
    const uint32_t channel = run_channel<N>() - first_channel_, first = threadIdx.x / (TURN_SIDE / N);
    const int left = channel < channels_ ? pixels_ - first : 0;
#pragma unroll
    for (int i = 0; i < kEach / N; ++i) {
      if (i * kStep * N < left)
        visit(i, first_pixel_ + first + i * kStep * N, &shared().values[first + i * kStep * N][channel]);
    }
  }

 private:
  // An odd number of words keeps a column's banks apart.
  static constexpr int kPitch = TURN_SIDE + (sizeof(T) == 2 ? 2 : 1);

  struct Shared {
    T values[TURN_SIDE][kPitch];
    int64_t starts[TURN_SIDE];
  };

  // One for all the jobs of a kernel.
  static TENON_DEVICE Shared& shared() {
    __shared__ Shared tile;
    return tile;
  }

  // This thread's i-th element is at `cell[i * step]` and at `in_tensor(i)`, which is asked in order.
  template <bool kToTile, class InTensor>
  static TENON_DEVICE void copy(int left, T* cell, int step, InTensor in_tensor) {
    T values[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const T* const source = kToTile ? in_tensor(i) : cell + i * step;
      if (i * kStep < left) values[i] = *source;
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      T* const target = kToTile ? cell + i * step : in_tensor(i);
      if (i * kStep < left) *target = values[i];
    }
  }

  T* const tensor_;
  const int64_t stride_;
  const uint32_t first_channel_;
  const int64_t first_pixel_;
  const uint32_t pixels_, channels_;
};

// Calls `body(tile)` for this block's tiles, after `visit` as in the tile's constructor.
template <class T, class Visit, class Body>
TENON_DEVICE void for_each_turn(Blocks blocks, const Turned& what, Visit visit, Body body) {
  const uint32_t across = (what.channels + TURN_SIDE - 1) / TURN_SIDE;
  for (int64_t index = blocks.index; index < (what.count + TURN_SIDE - 1) / TURN_SIDE * across; index += blocks.count) {
    const TurnTile<T> tile(what, index, across, visit);
    __syncthreads();
    body(tile);
    __syncthreads();
  }
}

}  // namespace tenon
