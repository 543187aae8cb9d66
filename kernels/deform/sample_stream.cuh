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
  // The stream starts at step `first * repeat`.
  TENON_DEVICE SampleStream(const ConvParams& p, const Tile& tile, uint32_t first)
      : sampler_(p, Pixel(p.window, tile.row_tile * TILE_ROWS + threadIdx.x / 32 * kPixels + threadIdx.x % kPixels)),
        first_run_(tile.group * p.runs),
        unit_((first * STEP_CHUNKS >> p.planes.slab_shift) + threadIdx.x % 32 / kPixels),
        chunk_(quad_lane()) {
    load_shifts(p);
    fill_table(p);
  }

  // For this lane's chunk of row `r` in the current step.
  TENON_DEVICE Sample<T> sample(const ConvParams& p, int r) const {
    const uint32_t unit = chunk_ >> p.planes.slab_shift, entry = unit * kPitch + first_tile_row() % kPixels + r;
    const uint32_t beyond = repeated_ * p.planes.plane_chunks + chunk_ - (unit << p.planes.slab_shift);
    const uint2 corners = table().corners[entry];
    return {corners.x + beyond, corners.y + beyond, table().weights[entry]};
  }

  TENON_DEVICE void advance(const ConvParams& p) {
    if (++repeated_ < p.repeat.value) return;
    repeated_ = 0;
    chunk_ += STEP_CHUNKS;
    if (chunk_ >> p.planes.slab_shift < kUnits) return;
    chunk_ = quad_lane();
    fill_table(p);
  }

 private:
  static constexpr uint32_t kPixels = 16, kUnits = 4, kEach = kPixels * kUnits / 32;
  // The padding puts the units that one quad reads in different banks.
  static constexpr uint32_t kPitch = kPixels + 4;

  struct alignas(16) Table {
    uint2 corners[kUnits * kPitch];
    CornerWeights<T> weights[kUnits * kPitch];
  };

  static TENON_DEVICE Table& table() {
    __shared__ Table tables[BLOCK_THREADS / 32];
    return tables[threadIdx.x / 32];
  }

  // Units past the end stay on the last run, so that their loads are in bounds.
  TENON_DEVICE uint32_t run_of(const ConvParams& p, uint32_t unit) const {
    return first_run_ + min(unit / p.window.taps, p.runs - 1);
  }

  TENON_DEVICE void load_shifts(const ConvParams& p) {
#pragma unroll
    for (uint32_t i = 0; i < kEach; ++i) {
      const uint32_t unit = unit_ + 2 * i;
      shifts_[i] =
          sampler_.load_shift(p, run_of(p, unit) / p.offset_group_runs * p.window.taps.value + unit % p.window.taps);
    }
  }

  TENON_DEVICE void fill_table(const ConvParams& p) {
    __syncwarp();
#pragma unroll
    for (uint32_t i = 0; i < kEach; ++i) {
      const uint32_t unit = unit_ + 2 * i,
                     entry = (threadIdx.x % 32 / kPixels + 2 * i) * kPitch + threadIdx.x % kPixels;
      const Sample<T> sample = sampler_.locate(p, shifts_[i], run_of(p, unit) * p.repeat.value, unit % p.window.taps,
                                               threadIdx.x / 2, unit / p.window.taps < p.runs);
      table().corners[entry] = {sample.first, sample.second};
      table().weights[entry] = sample.weights;
    }
    unit_ += kUnits;
    load_shifts(p);
    __syncwarp();
  }

  const Sampler<T> sampler_;
  const uint32_t first_run_;
  uint32_t unit_;   // the first that this lane locates for the next table
  uint32_t chunk_;  // this lane's, counted from the start of the table
  uint32_t repeated_ = 0;
  Shift shifts_[kEach];
};

}  // namespace tenon
