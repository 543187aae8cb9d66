// A warp's samples, in the order of the fused reduction.
//
// Locating a sample costs more than blending it, and several lanes and steps need the same one. So the warp
// locates a few units of its sixteen pixels at a time, each sample in one lane, and shares them through a table
// in shared memory. The offsets for the next table are meanwhile on their way.
#pragma once

#include "sampler.cuh"

namespace tenon {

template <class T>
class SampleStream {
 public:
  // The stream starts at step `first * repeat`, once `start` has been called.
  TENON_DEVICE SampleStream(const ConvParams& p, const Tile& tile, uint32_t first)
      : sampler_(
            p, Pixel(p.window, tile.row_tile * TILE_ROWS + threadIdx.x / 32 * 16 + located_quad() * 2 + located_row())),
        planes_(static_cast<const Chunk*>(p.planes.data) + (quad_lane() & ((1 << p.planes.slab_shift) - 1))),
        first_run_(tile.group * p.runs),
        unit_((first * STEP_CHUNKS >> p.planes.slab_shift) + located_unit()),
        entry_(table() + (quad_lane() >> p.planes.slab_shift) * kUnitChunks + threadIdx.x % 32 / 4) {
    load_shifts<true>(p);
  }

  TENON_DEVICE void start(const ConvParams& p) { fill_table<true>(p); }

  // This lane's chunk of row `r` in the current step, which is the `step`-th of its stage.
  TENON_DEVICE Corners fetch(const ConvParams& p, int step, int r) const {
    return fetch_corners(p.planes, planes_ + (step == 0 ? 0 : p.repeat_chunks), entry_[r * kQuads]);
  }

  TENON_DEVICE CornerWeights<T> weights(int r) const { return *weights_of(entry_, r); }

  // From the `step`-th step of a stage. Unless the next step is `needed`, it may repeat an earlier one.
  TENON_DEVICE void advance(const ConvParams& p, int step, bool needed) {
    entry_ += p.step_units[step] * kUnitChunks;
    if (--steps_left_ != 0) return;
    entry_ -= kUnits * kUnitChunks;
    if (!needed) steps_left_ = p.table_steps;
    else if (sizeof(T) == 2 && p.mixed_types) fill_table<true>(p);
    else fill_table<false>(p);
  }

 private:
  static constexpr uint32_t kQuads = 8, kUnits = 4, kEach = kUnits / 2;
  // A unit is its corners as [row][quad], then its weights. The padding puts the units that a quad reads in different
  // banks.
  static constexpr uint32_t kUnitChunks = (2 + sizeof(T) / 2) * kQuads + 2;

  // The sample that this lane locates, and the same of every second unit after it.
  static TENON_DEVICE uint32_t located_quad() { return threadIdx.x % kQuads; }
  static TENON_DEVICE uint32_t located_row() { return threadIdx.x / kQuads % 2; }
  static TENON_DEVICE uint32_t located_unit() { return threadIdx.x / 16 % 2; }

  static TENON_DEVICE Chunk* table() {
    __shared__ Chunk tables[BLOCK_THREADS / 32][kUnits * kUnitChunks];
    return tables[threadIdx.x / 32];
  }

  // A half type has both rows' weights in one chunk.
  static TENON_DEVICE CornerWeights<T>* weights_of(Chunk* entry, int r) {
    return reinterpret_cast<CornerWeights<T>*>(entry + 2 * kQuads) + r * (sizeof(T) == 2 ? 1 : kQuads);
  }

  // Units past the end stay on the last run, so that their loads are in bounds.
  TENON_DEVICE uint32_t run_of(const ConvParams& p, uint32_t unit) const {
    return first_run_ + min(unit / p.window.taps, p.runs - 1);
  }

  template <bool kMixed>
  TENON_DEVICE void load_shifts(const ConvParams& p) {
#pragma unroll
    for (uint32_t i = 0; i < kEach; ++i) {
      const uint32_t unit = unit_ + 2 * i;
      shifts_[i] = sampler_.template load_shift<kMixed>(
          p, run_of(p, unit) / p.offset_group_runs * p.window.taps.value + unit % p.window.taps);
    }
  }

  template <bool kMixed>
  TENON_DEVICE void fill_table(const ConvParams& p) {
    __syncwarp();
#pragma unroll
    for (uint32_t i = 0; i < kEach; ++i) {
      const uint32_t unit = unit_ + 2 * i;
      const Sample<T> sample =
          sampler_.template locate<kMixed>(p, shifts_[i], run_of(p, unit) * p.repeat.value, unit % p.window.taps,
                                           located_unit() * 2 + located_quad() % 2, unit / p.window.taps < p.runs);
      Chunk* const entry = table() + (located_unit() + 2 * i) * kUnitChunks + located_quad();
      entry[located_row() * kQuads] = sample.pixels;
      *weights_of(entry, located_row()) = sample.weights;
    }
    unit_ += kUnits, steps_left_ = p.table_steps;
    load_shifts<kMixed>(p);
    __syncwarp();
  }

  const Sampler<T> sampler_;
  const Chunk* const planes_;  // at this lane's chunk
  const uint32_t first_run_;
  uint32_t unit_;  // the first that this lane locates for the next table
  Chunk* entry_;
  uint32_t steps_left_;
  Shift shifts_[kEach];
};

}  // namespace tenon
