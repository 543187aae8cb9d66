// Streams a tile's packed weights through a ring of slots in shared memory, a stage at a time.
//
// Every thread calls `acquire` and then `release` once for each of the `stages` stages. `source(i)` is the
// address of the i-th stage's weights, and is called for each i in turn.
#pragma once

#include "tile.cuh"

namespace tenon {

TENON_DEVICE Chunk* weight_slots() { return dynamic_shared() + PIPE_HEADER_BYTES / CHUNK_BYTES; }

#ifdef TENON_HOPPER

// One thread feeds the copy engine. Barriers for each slot, rather than one for the block, let the two
// warpgroups drift apart, so that one gathers while the other multiplies.
template <int kChunks, class Source>
class WeightPipe {
 public:
  TENON_DEVICE WeightPipe(const TileParams& p, uint32_t stages, Source source)
      : source_(source), slots_(p.slots), stages_(stages) {
    static_assert(2 * PIPE_MAX_SLOTS * sizeof(uint64_t) <= PIPE_HEADER_BYTES && kLag < PIPE_MIN_SLOTS);
    if (threadIdx.x == 0) {
#pragma unroll 1
      for (uint32_t slot = 0; slot < slots_; ++slot) {
        barrier_init(filled(slot), 1);
        barrier_init(drained(slot), BLOCK_THREADS / 32);
      }
      fence_async_proxy();
#pragma unroll 1
      for (uint32_t stage = 0; stage < min(slots_, stages_); ++stage) fill(stage, stage);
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
    if (threadIdx.x == 0 && stage_ >= kLag && stage_ - kLag + slots_ < stages_) {
      const bool wrapped = slot_ < kLag;
      const uint32_t slot = slot_ - kLag + (wrapped ? slots_ : 0);
      barrier_wait(drained(slot), parity_ ^ wrapped);
      fill(slot, stage_ - kLag + slots_);
    }
    __syncwarp();
    ++stage_;
    if (++slot_ == slots_) slot_ = 0, parity_ ^= 1;
  }

 private:
  // A slot is refilled this many stages after its use, by when the slower warpgroup has mostly left it.
  static constexpr uint32_t kLag = 1;

  static TENON_DEVICE uint32_t filled(uint32_t slot) { return shared_address(dynamic_shared()) + 8 * slot; }
  static TENON_DEVICE uint32_t drained(uint32_t slot) { return filled(PIPE_MAX_SLOTS + slot); }

  TENON_DEVICE void fill(uint32_t slot, uint32_t stage) {
    bulk_copy(shared_address(weight_slots() + slot * kChunks), source_(stage), kChunks * CHUNK_BYTES, filled(slot));
  }

  Source source_;
  const uint32_t slots_, stages_;
  uint32_t stage_ = 0, slot_ = 0, parity_ = 0;
};

#else

// All threads copy, two stages ahead, and meet once a stage.
template <int kChunks, class Source>
class WeightPipe {
 public:
  TENON_DEVICE WeightPipe(const TileParams&, uint32_t stages, Source source) : source_(source), stages_(stages) {
    for (uint32_t stage = 0; stage + 1 < PIPE_MIN_SLOTS; ++stage) fill(stage);
  }

  TENON_DEVICE const Chunk* acquire() {
    wait_for_copies<PIPE_MIN_SLOTS - 2>();
    __syncthreads();
    fill(stage_ + PIPE_MIN_SLOTS - 1);
    return slot(stage_);
  }

  TENON_DEVICE void release() { ++stage_; }

 private:
  static TENON_DEVICE Chunk* slot(uint32_t stage) { return weight_slots() + stage % PIPE_MIN_SLOTS * kChunks; }

  TENON_DEVICE void fill(uint32_t stage) {
    if (stage < stages_) {
      const Chunk* source = source_(stage);
#pragma unroll
      for (uint32_t i = 0; i < kChunks; i += BLOCK_THREADS) {
        if (i + threadIdx.x < kChunks) copy_chunk(slot(stage) + i + threadIdx.x, source + i + threadIdx.x);
      }
    }
    commit_copies();
  }

  Source source_;
  const uint32_t stages_;
  uint32_t stage_ = 0;
};

#endif

}  // namespace tenon
