// A warp's samples, in the order of the fused reduction.
//
// Locating a sample costs more than blending it, and several lanes and steps need the same one. So the warp
// locates a few units of its pixels at a time, each sample in one lane, and shares them through a table
// in shared memory. The offsets for the next table are meanwhile on their way.
#pragma once

#include "sampler.cuh"

namespace tenon {

constexpr uint32_t kTableUnits = 4;

struct alignas(16) ListedUnit {
  TapPlace tap;
  uint32_t next_shift;  // of the same place in the next table
};

// What a unit's samples have in common takes four divisions, as much as half of locating one. So a warp works it out
// for several tables at once, a unit in each lane.
template <uint32_t kWarps>
class UnitList {
 public:
  TENON_DEVICE UnitList(const ConvParams& p, const Tile& tile, uint32_t first)
      : first_run_(tile.group * p.runs), unit_(first) {}

  // Offset group * taps + tap, of the unit that is `further` on.
  TENON_DEVICE uint32_t shift_of(const ConvParams& p, uint32_t further) const {
    const uint32_t unit = unit_ + further;
    return run_of(p, unit) / p.offset_group_runs * p.window.taps.value + unit % p.window.taps;
  }

  // The entries of the next table. The warp must meet between two calls.
  TENON_DEVICE const ListedUnit* next_table(const ConvParams& p) {
    __shared__ ListedUnit lists[kWarps][kListed];
    ListedUnit* const list = lists[threadIdx.x / 32];
    if (taken_ == kListed) {
      if (threadIdx.x % 32 < kListed) list[threadIdx.x % 32] = entry(p, threadIdx.x % 32);
      unit_ += kListed, taken_ = 0;
      __syncwarp();
    }
    taken_ += kTableUnits;
    return list + taken_ - kTableUnits;
  }

 private:
  static constexpr uint32_t kListed = 16;

  // Units past the end stay on the last run, so that their loads are in bounds.
  TENON_DEVICE uint32_t run_of(const ConvParams& p, uint32_t unit) const {
    return first_run_ + min(unit / p.window.taps, p.runs - 1);
  }

  TENON_DEVICE ListedUnit entry(const ConvParams& p, uint32_t further) const {
    constexpr uint32_t kBelowAnyImage = 1 << 30;
    const uint32_t unit = unit_ + further;
    TapPlace tap = TapPlace::of(p, run_of(p, unit) * p.repeat.value, unit % p.window.taps);
    if (unit / p.window.taps >= p.runs) tap.down = kBelowAnyImage;
    return {tap, shift_of(p, further + kTableUnits)};
  }

  const uint32_t first_run_;
  uint32_t unit_, taken_ = kListed;
};

// The warp has kStrips adjacent strips of sixteen pixels, and so a quad has 2 * kStrips rows.
template <class T, uint32_t kStrips = 1>
class SampleStream {
 public:
  // The stream starts at step `first * repeat`, once `start` has been called.
  TENON_DEVICE SampleStream(const ConvParams& p, const Tile& tile, uint32_t first)
      : sampler_(p, Pixel(p.window, tile.row_tile * TILE_ROWS + (first_strip() + located_strip()) * STRIP_ROWS +
                                        located_quad() * 2 + located_row())),
        units_(p, tile, first * STEP_CHUNKS >> p.planes.slab_shift),
        planes_(static_cast<const Chunk*>(p.planes.data) + (quad_lane() & ((1 << p.planes.slab_shift) - 1))),
        entry_(table(0) + (quad_lane() >> p.planes.slab_shift) * kUnitChunks + threadIdx.x % 32 / 4) {
#pragma unroll
    for (uint32_t i = 0; i < kEach; ++i)
      shifts_[i] = sampler_.template load_shift<true, Reuse::none>(p, units_.shift_of(p, located_unit(i)));
  }

  TENON_DEVICE void start(const ConvParams& p) { fill_table<true>(p); }

  // This lane's chunk of row `r` in the current step, which is the `step`-th of its stage.
  TENON_DEVICE Corners fetch(const ConvParams& p, int step, int r) const {
    return fetch_corners(p.planes, planes_ + (step == 0 ? 0 : p.repeat_chunks),
                         entry_[r / 2 * kTableChunks + r % 2 * kQuads]);
  }

  TENON_DEVICE CornerWeights<T> weights(int r) const { return *weights_of(entry_ + r / 2 * kTableChunks, r % 2); }

  // From the `step`-th step of a stage. Unless the next step is `needed`, it may repeat an earlier one.
  TENON_DEVICE void advance(const ConvParams& p, int step, bool needed) {
    entry_ += p.step_units[step] * kUnitChunks;
    if (--steps_left_ != 0) return;
    entry_ -= kTableChunks;
    if (!needed) steps_left_ = p.table_steps;
    else if (sizeof(T) == 2 && p.mixed_types) fill_table<true>(p);
    else fill_table<false>(p);
  }

 private:
  static constexpr uint32_t kQuads = 8, kEach = kTableUnits * kStrips / 2;
  // A unit is its corners as [row][quad], then its weights. The padding puts the units that a quad reads in different
  // banks.
  static constexpr uint32_t kUnitChunks = (2 + sizeof(T) / 2) * kQuads + 2, kTableChunks = kTableUnits * kUnitChunks;

  static TENON_DEVICE uint32_t first_strip() { return threadIdx.x / 32 * kStrips; }

  // The `i`-th sample that this lane locates. A warp's halves take different strips, or else different units.
  static TENON_DEVICE uint32_t located_quad() { return threadIdx.x % kQuads; }
  static TENON_DEVICE uint32_t located_row() { return threadIdx.x / kQuads % 2; }
  static TENON_DEVICE uint32_t located_strip() { return threadIdx.x / STRIP_ROWS % kStrips; }
  static TENON_DEVICE uint32_t located_unit(uint32_t i) {
    return kStrips == 2 ? i : 2 * i + threadIdx.x / STRIP_ROWS % 2;
  }

  static TENON_DEVICE Chunk* table(uint32_t strip) {
    __shared__ Chunk tables[TILE_ROWS / STRIP_ROWS][kTableChunks];
    return tables[first_strip() + strip];
  }

  // A half type has both rows' weights in one chunk.
  static TENON_DEVICE CornerWeights<T>* weights_of(Chunk* entry, int r) {
    return reinterpret_cast<CornerWeights<T>*>(entry + 2 * kQuads) + r * (sizeof(T) == 2 ? 1 : kQuads);
  }

  template <bool kMixed>
  TENON_DEVICE void fill_table(const ConvParams& p) {
    __syncwarp();
    const ListedUnit* const listed = units_.next_table(p);
    // These loads could not pass the table's stores, so they come first, and the samples overlap.
    ListedUnit units[kEach];
#pragma unroll
    for (uint32_t i = 0; i < kEach; ++i) units[i] = listed[located_unit(i)];
#pragma unroll
    for (uint32_t i = 0; i < kEach; ++i) {
      const Sample<T> sample =
          sampler_.template locate<kMixed>(p, shifts_[i], units[i].tap, located_unit(i) % 2 * 2 + located_quad() % 2);
      Chunk* const entry = table(located_strip()) + located_unit(i) * kUnitChunks + located_quad();
      entry[located_row() * kQuads] = sample.pixels;
      *weights_of(entry, located_row()) = sample.weights;
    }
#pragma unroll
    for (uint32_t i = 0; i < kEach; ++i)
      shifts_[i] = sampler_.template load_shift<kMixed, Reuse::none>(p, units[i].next_shift);
    steps_left_ = p.table_steps;
    __syncwarp();
  }

  const Sampler<T> sampler_;
  UnitList<BLOCK_THREADS / 32 / kStrips> units_;
  const Chunk* const planes_;  // at this lane's chunk
  Chunk* entry_;
  uint32_t steps_left_;
  Shift shifts_[kEach];
};

}  // namespace tenon
