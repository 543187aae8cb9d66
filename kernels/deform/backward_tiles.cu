// Spreads the samples' gradient tile by tile, for offset groups that one team of lanes covers. A cell is the square
// between four pixels. A block sorts the samples of a tile of output pixels by cell, and each team takes a run of them.
// It adds to the corners only when it leaves a cell, and keeps the two that the next cell shares.
#include "backward.cuh"
#include "common/instructions.cuh"
#include "common/scan.cuh"

namespace tenon {

// Cells are sorted by the low bits of their row and column, so distant ones may mix. That costs only more additions.
constexpr uint32_t kBucketSide = 32, kBuckets = kBucketSide * kBucketSide;

// A team has at least two lanes.
constexpr uint32_t kMostSamples = SPREAD_TAPS * BLOCK_THREADS / 2;

// The lower right corner's number among the pixels, above a bit for each corner that is inside.
struct Cell {
  uint32_t code;

  TENON_DEVICE bool has(int corner) const { return code >> corner & 1; }

  TENON_DEVICE bool follows(Cell left) const {
    return code >> 4 == (left.code >> 4) + 1 && !((code ^ left.code >> 1) & 5);
  }

  // Within a plane.
  TENON_DEVICE uint32_t offset(const BackwardParams& p, int corner) const {
    return ((code >> 4) + (corner / 2 - 1) * uint32_t(p.conv.input_size[1]) + corner % 2 - 1) *
           p.spread.plane_channels.value;
  }
};

struct alignas(16) TileSample {
  Cell cell;
  float down, across, mask;
};

// Samples are numbered by tap and then by pixel. Their gradients, and later their values, are [pixel][tap][lane].
template <class T>
struct TileSamples {
  TileSample samples[kMostSamples];
  uint16_t buckets[kMostSamples], order[kMostSamples];
  Vector<uint32_t, kBuckets / BLOCK_THREADS> counts[BLOCK_THREADS];
  Vector<T, 4> columns[SPREAD_TAPS * BLOCK_THREADS];

  TENON_DEVICE uint32_t count_in(uint32_t bucket) { return atomicAdd(reinterpret_cast<uint32_t*>(counts) + bucket, 1); }

  TENON_DEVICE Vector<T, 4>& column(const BackwardParams& p, uint32_t pixel, uint32_t tap, uint32_t lane) {
    return columns[(pixel * SPREAD_TAPS + tap) * p.spread.team + lane];
  }

  // After the samples have been counted. Returns how many there are; the order is ready once the block has met.
  TENON_DEVICE uint32_t sort(bool present, uint32_t numbers) {
    auto own = counts[threadIdx.x];
    uint32_t sum = 0;
#pragma unroll
    for (uint32_t& count : own.at) sum += count, count = sum - count;
    const Scanned scanned = block_scan(sum);
#pragma unroll
    for (uint32_t& start : own.at) start += scanned.before;
    counts[threadIdx.x] = own;
    __syncthreads();
    for (uint32_t id = threadIdx.x; present && id < numbers; id += BLOCK_THREADS) order[count_in(buckets[id])] = id;
    return scanned.total;
  }
};

struct TilePixel {
  bool present;
  Position at;
};

// Rows count across the images, from the one that the first pixel is in.
struct SpreadTile {
  uint32_t group, first_tap, taps, top, left, team_shift;

  TENON_DEVICE explicit SpreadTile(const BackwardParams& p) : team_shift(__ffs(p.spread.team) - 1) {
    // Backwards, since the product's last columns are still in L2.
    int64_t row = gridDim.x - 1 - blockIdx.x;
    group = take(row, p.conv.offset_groups);
    first_tap = take(row, (p.weight.taps + SPREAD_TAPS - 1) / SPREAD_TAPS) * SPREAD_TAPS;
    taps = min(p.weight.taps - first_tap, SPREAD_TAPS);
    left = take(row, (uint32_t(p.conv.output_size[1]) + p.spread.tile_width.value - 1) / p.spread.tile_width) *
           p.spread.tile_width.value;
    top = uint32_t(row) * (pixels() / p.spread.tile_width);
  }

  TENON_DEVICE uint32_t pixels() const { return BLOCK_THREADS >> team_shift; }

  // Counted from the first pixel; at least `conv.pixels` if it is absent.
  TENON_DEVICE uint32_t index_of(const BackwardParams& p, uint32_t within) const {
    const uint32_t width = p.conv.output_size[1], x = left + within % p.spread.tile_width;
    return x < width ? (top + within / p.spread.tile_width) * width + x - p.spread.first_column : ~0u;
  }

  TENON_DEVICE TilePixel pixel(const BackwardParams& p, uint32_t within) const {
    const uint32_t index = index_of(p, within);
    const bool present = index < uint32_t(p.conv.pixels);
    return {present, Position(p.conv, present ? index : 0)};
  }
};

// Calls visit(whether it is present, its place in shared memory, its place in the columns) for each of the columns of
// this warp's pixels, with lanes along what is adjacent.
template <class T, class Visit>
TENON_DEVICE void for_each_column(const BackwardParams& p, const SpreadTile& tile, TileSamples<T>& shared,
                                  Visit visit) {
  const uint32_t fours = p.spread.run_channels.value / 4, lane = threadIdx.x & (p.spread.team - 1);
  Vector<T, 4>* const first = &four_columns<T>(p, 0, tile.first_tap, tile.group * p.spread.run_channels.value);
#pragma unroll
  for (uint32_t i = 0; i < SPREAD_TAPS; ++i) {
    const uint32_t place = (threadIdx.x / 32 * SPREAD_TAPS + i) * 32 + threadIdx.x % 32,
                   sample = place >> tile.team_shift;
    const uint32_t index = tile.index_of(p, sample / SPREAD_TAPS), tap = sample % SPREAD_TAPS;
    const bool present = index < uint32_t(p.conv.pixels) && tap < tile.taps && lane < fours;
    visit(present, shared.columns + place,
          first + (present ? index * (p.channels / 4 * p.weight.taps) + tap * fours + lane : 0));
  }
}

// A NaN offset stays at its tap, so that it shows in the input's gradient as on the other routes.
TENON_DEVICE int whole_part(float offset, float& fraction) {
  const int whole = split_offset(offset, fraction);
  return offset == offset ? whole : 0;
}

// Calls `meanwhile` when the offsets are on their way. Returns whether this thread's pixel is present.
template <class T, class Meanwhile>
TENON_DEVICE bool locate_samples(const BackwardParams& p, const SpreadTile& tile, TileSamples<T>& shared,
                                 Meanwhile meanwhile) {
  constexpr int kEach = (kMostSamples + BLOCK_THREADS - 1) / BLOCK_THREADS;
  const ColumnParams& conv = p.conv;
  const auto [present, at] = tile.pixel(p, threadIdx.x & (tile.pixels() - 1));
  const uint32_t first = threadIdx.x << tile.team_shift >> 8, height = conv.input_size[0], width = conv.input_size[1];
  const int64_t offsets = at.in(conv.offset, 0), masks = at.in(conv.mask, 0);
  float dy[kEach], dx[kEach], mask[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (first + i * p.spread.team >= tile.taps) break;
    const uint32_t shift = tile.group * p.weight.taps + tile.first_tap + first + i * p.spread.team;
    const int64_t along = offsets + 2 * shift * conv.offset.strides[1];
    dy[i] = load_mixed<T>(conv.offset, along), dx[i] = load_mixed<T>(conv.offset, along + conv.offset.strides[1]);
    mask[i] = conv.mask.data ? load_mixed<T>(conv.mask, masks + shift * conv.mask.strides[1]) : 1;
  }
  const float sample_factor = sample_scale<T>(p).apply;
  meanwhile();
  const uint32_t top = at.y * conv.stride[0] - conv.pad[0] + 1, left = at.x * conv.stride[1] - conv.pad[1] + 1,
                 image_top = (at.image - p.first_image) * height;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (first + i * p.spread.team >= tile.taps) break;
    const uint32_t tap = tile.first_tap + first + i * p.spread.team, id = i * BLOCK_THREADS + threadIdx.x;
    float down, across;
    const uint32_t y = top + tap / p.weight.kernel[3] * uint32_t(conv.dilation[0]) + whole_part(dy[i], down),
                   x = left + tap % p.weight.kernel[3] * uint32_t(conv.dilation[1]) + whole_part(dx[i], across);
    const uint32_t inside =
        ((y - 1 < height ? 3 : 0) | (y < height ? 12 : 0)) & ((x - 1 < width ? 5 : 0) | (x < width ? 10 : 0));
    shared.samples[id] = {
        {present && inside ? ((image_top + y) * width + x) << 4 | inside : 0}, down, across, mask[i] * sample_factor};
    const uint32_t bucket =
        (image_top + y) % kBucketSide * kBucketSide + (x + kBucketSide / 4 - tile.left) % kBucketSide;
    shared.buckets[id] = bucket;
    if (present) shared.count_in(bucket);
  }
  return present;
}

// Adds the sorted samples' gradient to their corners' `sums`.
template <class T>
TENON_DEVICE void add_sorted(const BackwardParams& p, const SpreadTile& tile, TileSamples<T>& shared, uint32_t total,
                             float* plane) {
  const uint32_t lane = threadIdx.x & (p.spread.team - 1), first = (threadIdx.x >> tile.team_shift) * tile.taps;
  Cell current{0};
  float sums[4][4] = {};
  const auto move_to = [&](Cell cell) {
    const bool adjacent = cell.follows(current);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if (current.has(k) && !(adjacent && k % 2)) add_four(p, plane + current.offset(p, k), 4 * lane, sums[k]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float(&right)[4] = sums[i / 4 * 2 + 1];
      sums[i / 4 * 2][i % 4] = adjacent ? right[i % 4] : 0, right[i % 4] = 0;
    }
    current = cell;
  };
#pragma unroll 1
  for (uint32_t index = first; index < min(first + tile.taps, total); ++index) {
    const uint32_t id = shared.order[index];
    const TileSample sample = shared.samples[id];
    const Vector<T, 4> gradient = shared.column(p, id & (tile.pixels() - 1), id << tile.team_shift >> 8, lane);
    if (sample.cell.code != current.code) move_to(sample.cell);
    add_to_corners(sums, gradient, corner_weights(sample.down, sample.across, sample.mask));
  }
  move_to({0});
}

// Replaces each sample's gradient by its value, and its fractions and mask by the gradients of its offset and mask.
template <class T>
TENON_DEVICE void blend_samples(const BackwardParams& p, const SpreadTile& tile, TileSamples<T>& shared,
                                const T* plane) {
  // Float32 has fewer blocks to cover its loads. The batches are written out because nvcc 13, told to unroll by 3,
  // drops the remainder.
  constexpr uint32_t kAtOnce = sizeof(T) == 4 ? 3 : 1;
  const uint32_t lane = threadIdx.x & (p.spread.team - 1);
  const bool has_channels = 4 * lane < p.spread.plane_channels.value;
  const auto sample_at = [&](uint32_t tap) -> TileSample& {
    return shared.samples[(tap * BLOCK_THREADS + threadIdx.x) >> tile.team_shift];
  };
#pragma unroll 1
  for (uint32_t first = 0; first < tile.taps; first += kAtOnce) {
    Vector<T, 4> corners[kAtOnce][4] = {};
#pragma unroll
    for (uint32_t i = 0; i < kAtOnce; ++i) {
      const Cell cell = first + i < tile.taps && has_channels ? sample_at(first + i).cell : Cell{0};
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        if (cell.has(k)) corners[i][k] = load_four(plane + 4 * lane + cell.offset(p, k));
      }
    }
#pragma unroll
    for (uint32_t i = 0; i < kAtOnce; ++i) {
      if (first + i >= tile.taps) break;
      const auto [cell, down, across, mask] = sample_at(first + i);
      Vector<T, 4>& column = shared.column(p, threadIdx.x >> tile.team_shift, first + i, lane);
      const auto slopes = across_team(p, slopes_of(corner_products(corners[i], column), down, across));
      column = blend_four(corners[i], corner_weights(down, across, mask));
      __syncwarp();
      if (lane == 0) sample_at(first + i) = {cell, mask * slopes.at[0], mask * slopes.at[1], slopes.at[2]};
    }
  }
}

// With lanes along the pixels, as the offsets were loaded.
template <class T>
TENON_DEVICE void store_tile_slopes(const BackwardParams& p, const SpreadTile& tile, const TileSamples<T>& shared) {
  const auto [present, at] = tile.pixel(p, threadIdx.x & (tile.pixels() - 1));
  const uint32_t first = threadIdx.x << tile.team_shift >> 8,
                 shift = tile.group * p.weight.taps + tile.first_tap + first;
  int64_t offset = at.in(p.grad_offset, 2 * shift), mask = at.in(p.grad_mask, shift);
  const float undo = gradient_scale<T>(p, at.image).undo, undo_masked = undo * sample_scale<T>(p).undo;
#pragma unroll 1
  for (uint32_t tap = first, id = threadIdx.x; present && tap < tile.taps; tap += p.spread.team, id += BLOCK_THREADS) {
    const TileSample slopes = shared.samples[id];
    if (p.grad_offset.data) {
      store_mixed<T>(p.grad_offset, offset, undo_masked * slopes.down);
      store_mixed<T>(p.grad_offset, offset + p.grad_offset.strides[1], undo_masked * slopes.across);
    }
    if (p.grad_mask.data) store_mixed<T>(p.grad_mask, mask, undo * slopes.mask);
    offset += 2 * p.spread.team * p.grad_offset.strides[1], mask += p.spread.team * p.grad_mask.strides[1];
  }
}

template <class T>
TENON_DEVICE void spread_tile(const BackwardParams& p) {
  using Four = Vector<T, 4>;
  static_assert(sizeof(TileSamples<T>) == SPREAD_FIXED_BYTES + SPREAD_TAPS * BLOCK_THREADS * sizeof(Four) &&
                BLOCK_THREADS == 1 << 8);
  TileSamples<T>& shared = *reinterpret_cast<TileSamples<T>*>(dynamic_shared());
  const SpreadTile tile(p);
  const uint32_t lane = threadIdx.x & (p.spread.team - 1), channels = p.spread.plane_channels.value;
  const bool has_channels = 4 * lane < channels;
  const int64_t plane = tile.group * plane_values(p);

  shared.counts[threadIdx.x] = {};
  const bool located = locate_samples(p, tile, shared, [&] {
    for_each_column(p, tile, shared, [&](bool present, Four* own, Four* column) {
      copy_if(present && p.has_column_gradient, own, column);
    });
    commit_copies();
    __syncthreads();
  });
  __syncthreads();
  const uint32_t total = p.sums ? shared.sort(located, tile.taps * tile.pixels()) : 0;
  wait_for_copies<0>();
  __syncthreads();

  if (p.sums && has_channels) add_sorted(p, tile, shared, total, static_cast<float*>(p.sums) + plane);
  __syncthreads();
  blend_samples(p, tile, shared, static_cast<const T*>(p.image_rows) + plane);
  __syncthreads();
  store_tile_slopes(p, tile, shared);
  for_each_column(p, tile, shared, [&](bool present, Four* own, Four* column) {
    if (present && p.keeps_samples) *column = *own;
  });
}

}  // namespace tenon

#define TENON_TILES(T) \
  TENON_RESIDENT_KERNEL(deform_spread_tile_##T, BackwardParams, (sizeof(T) == 2 ? 4 : 3)) { tenon::spread_tile<T>(p); }
TENON_TILES(f16)
TENON_TILES(bf16)
TENON_TILES(f32)
