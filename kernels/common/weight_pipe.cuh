// Streams a tile's packed weights through a ring of slots in shared memory, a stage at a time.
//
// Each call of the source returns the next stage's weights, or null after the last. For each stage, every thread calls
// `acquire`, then `refill` while the product runs, and `release` once it has ended.
#pragma once

#include "tile.cuh"

namespace tenon {

template <int kChunks>
struct AdjacentStages {
  const Chunk* next;
  uint32_t left;

  TENON_DEVICE const Chunk* operator()() {
    if (left == 0) return nullptr;
    --left, next += kChunks;
    return next - kChunks;
  }
};

#ifdef TENON_HOPPER

// The first warp feeds the copy engine. Barriers for each slot, rather than one for the block, let the two
// warpgroups drift apart, so that one gathers while the other multiplies.
template <int kChunks, class Source = AdjacentStages<kChunks>, uint32_t kThreads = BLOCK_THREADS>
class WeightPipe {
 public:
  // The block must meet before the first `acquire`.
  TENON_DEVICE WeightPipe() : base_(uniform(shared_address(dynamic_shared()))), feeds_(uniform(threadIdx.x) == 0) {
    static_assert(2 * kSlots * sizeof(uint64_t) <= PIPE_HEADER_BYTES);
    if (threadIdx.x < 2 * kSlots) {
      barrier_init(filled(threadIdx.x), threadIdx.x < kSlots ? 1 : kThreads / 32);
      fence_async_proxy();
    }
    __syncwarp();
  }

  // Once any earlier source has run out, and the block has met since.
  TENON_DEVICE void start(const Source& source) {
    source_ = source;
#pragma unroll 1
    for (uint32_t stage = 0; stage + 1 < kSlots && feeds_; ++stage) refill();
  }

  TENON_DEVICE const Chunk* acquire() {
    barrier_wait(filled(read_ % kSlots), read_ / kSlots % 2);
    return static_cast<const Chunk*>(__cvta_shared_to_generic(weights(read_ % kSlots)));
  }

  // Into the slot of the stage before, which the slower warpgroup has mostly left by now.
  TENON_DEVICE void refill() {
    if (!feeds_) return;
    const Chunk* stage = source_();
    if (!stage) return;
    const uint32_t slot = written_ % kSlots, lap = written_++ / kSlots;
    if (lap > 0) barrier_wait(drained(slot), (lap - 1) % 2);
    bulk_copy(weights(slot), stage, kChunks * CHUNK_BYTES, filled(slot));
  }

  TENON_DEVICE void release() { barrier_arrive(drained(read_++ % kSlots)); }

 private:
  static constexpr uint32_t kSlots = HOPPER_PIPE_SLOTS;

  TENON_DEVICE uint32_t filled(uint32_t slot) const { return base_ + 8 * slot; }
  TENON_DEVICE uint32_t drained(uint32_t slot) const { return filled(kSlots + slot); }
  TENON_DEVICE uint32_t weights(uint32_t slot) const {
    return base_ + PIPE_HEADER_BYTES + slot * kChunks * CHUNK_BYTES;
  }

  Source source_;
  const uint32_t base_;
  const bool feeds_;
  uint32_t read_ = 0, written_ = 0;
};

#else

// All threads copy, two stages ahead, and meet once a stage.
template <int kChunks, class Source = AdjacentStages<kChunks>, uint32_t kThreads = BLOCK_THREADS>
class WeightPipe {
 public:
  TENON_DEVICE void start(const Source& source) {
    source_ = source;
    for (uint32_t stage = 0; stage + 1 < PIPE_SLOTS; ++stage) fill();
  }

  TENON_DEVICE const Chunk* acquire() {
    wait_for_copies<PIPE_SLOTS - 2>();
    __syncthreads();
    fill();
    return slot(read_);
  }

  TENON_DEVICE void refill() {}

  TENON_DEVICE void release() { read_ = after(read_); }

 private:
  // A slot goes by its first chunk.
  static TENON_DEVICE Chunk* slot(uint32_t first) { return dynamic_shared() + PIPE_HEADER_BYTES / CHUNK_BYTES + first; }
  static TENON_DEVICE uint32_t after(uint32_t first) {
    return first == (PIPE_SLOTS - 1) * kChunks ? 0 : first + kChunks;
  }

  TENON_DEVICE void fill() {
    if (const Chunk* source = source_()) {
      Chunk* const target = slot(written_) + threadIdx.x;
      written_ = after(written_), source += threadIdx.x;
#pragma unroll
      for (uint32_t i = 0; i < kChunks; i += kThreads) {
        if (i + kThreads <= kChunks || i + threadIdx.x < kChunks) copy_chunk(target + i, source + i);
      }
    }
    commit_copies();
  }

  Source source_;
  uint32_t read_ = 0, written_ = 0;
};

#endif

// A pipe that is ready for its first `acquire`.
template <int kChunks, uint32_t kThreads = BLOCK_THREADS, class Source>
TENON_DEVICE WeightPipe<kChunks, Source, kThreads> started_pipe(const Source& source) {
  WeightPipe<kChunks, Source, kThreads> pipe;
  pipe.start(source);
  __syncthreads();
  return pipe;
}

}  // namespace tenon
