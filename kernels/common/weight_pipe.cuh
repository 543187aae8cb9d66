// Streams a tile's packed weights through a ring of slots in shared memory, a step at a time.
//
// Every thread calls `acquire` and then `release` once for each of the `steps` steps. `source(i)` is the
// address of the i-th step's weights, and is called for each i in turn.
#pragma once

#include "tile.cuh"

namespace tenon {

TENON_DEVICE Chunk* dynamic_shared() {
  extern __shared__ __align__(128) unsigned char bytes[];
  return reinterpret_cast<Chunk*>(bytes);
}

TENON_DEVICE Chunk* weight_slots() { return dynamic_shared() + PIPE_HEADER_BYTES / CHUNK_BYTES; }

#ifdef TENON_HOPPER

// One thread feeds the copy engine. Barriers for each slot, rather than one for the block, let the two
// warpgroups drift apart, so that one gathers while the other multiplies.
template <int kChunks, class Source>
class WeightPipe {
 public:
  TENON_DEVICE WeightPipe(const TileParams& p, uint32_t steps, Source source) : source_(source), slots_(p.slots), steps_(steps) {
    static_assert(2 * PIPE_MAX_SLOTS * sizeof(uint64_t) <= PIPE_HEADER_BYTES && kLag < PIPE_MIN_SLOTS);
    if (threadIdx.x == 0) {
      for (uint32_t slot = 0; slot < slots_; ++slot) {
        barrier_init(filled(slot), 1);
        barrier_init(drained(slot), BLOCK_THREADS / 32);
      }
      fence_async_proxy();
      for (uint32_t step = 0; step < min(slots_, steps_); ++step) fill(step, step);
    }
    __syncthreads();
  }

  TENON_DEVICE const Chunk* acquire() {
    barrier_wait(filled(slot_), parity_);
    return weight_slots() + slot_ * kChunks;
  }

  TENON_DEVICE void release() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier_arrive(drained(slot_));
    if (threadIdx.x == 0 && step_ >= kLag && step_ - kLag + slots_ < steps_) {
      const bool wrapped = slot_ < kLag;
      const uint32_t slot = slot_ - kLag + (wrapped ? slots_ : 0);
      barrier_wait(drained(slot), parity_ ^ wrapped);
      fill(slot, step_ - kLag + slots_);
    }
    __syncwarp();
    ++step_;
    if (++slot_ == slots_) slot_ = 0, parity_ ^= 1;
  }

 private:
  // A slot is refilled this many steps after its use, by when the slower warpgroup has mostly left it.
  static constexpr uint32_t kLag = 2;

  static TENON_DEVICE uint32_t filled(uint32_t slot) { return shared_address(dynamic_shared()) + 8 * slot; }
  static TENON_DEVICE uint32_t drained(uint32_t slot) { return filled(PIPE_MAX_SLOTS + slot); }

  TENON_DEVICE void fill(uint32_t slot, uint32_t step) {
    bulk_copy(shared_address(weight_slots() + slot * kChunks), source_(step), kChunks * CHUNK_BYTES, filled(slot));
  }

  Source source_;
  const uint32_t slots_, steps_;
  uint32_t step_ = 0, slot_ = 0, parity_ = 0;
};

#else

// All threads copy, two steps ahead, and meet once a step.
template <int kChunks, class Source>
class WeightPipe {
 public:
  TENON_DEVICE WeightPipe(const TileParams&, uint32_t steps, Source source) : source_(source), steps_(steps) {
    for (uint32_t step = 0; step + 1 < PIPE_MIN_SLOTS; ++step) fill(step);
  }

  TENON_DEVICE const Chunk* acquire() {
    wait_for_copies<PIPE_MIN_SLOTS - 2>();
    __syncthreads();
    fill(step_ + PIPE_MIN_SLOTS - 1);
    return slot(step_);
  }

  TENON_DEVICE void release() { ++step_; }

 private:
  static TENON_DEVICE Chunk* slot(uint32_t step) { return weight_slots() + step % PIPE_MIN_SLOTS * kChunks; }

  TENON_DEVICE void fill(uint32_t step) {
    if (step < steps_) {
      const Chunk* source = source_(step);
#pragma unroll
      for (uint32_t i = 0; i < kChunks; i += BLOCK_THREADS) {
        if (i + threadIdx.x < kChunks) copy_chunk(slot(step) + i + threadIdx.x, source + i + threadIdx.x);
      }
    }
    commit_copies();
  }

  Source source_;
  const uint32_t steps_;
  uint32_t step_ = 0;
};

#endif

}  // namespace tenon
