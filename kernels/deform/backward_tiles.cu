// Spreads the samples' gradient tile by tile, for offset groups that one team of lanes covers, each with four channels.
// A cell is the square between four pixels. A block sorts the samples of a tile of output pixels by cell, and each team
// takes a run of them. It adds to the corners only when it leaves a cell, and keeps the two that the next cell shares.
// In that order, the corners that a warp loads also lie in few lines of L1.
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

  TENON_DEVICE bool has(int corner) const { return code & 1 << corner; }

  TENON_DEVICE bool follows(Cell left) const {
    return code >> 4 == (left.code >> 4) + 1 && !((code ^ left.code >> 1) & 5);
  }

  // With only its left corners.
  TENON_DEVICE Cell right() const { return {(code & ~15u) + 16 + (code >> 1 & 5)}; }

  // `origin` is a row and a pixel in front of the plane.
  template <int kPitch, class T>
  TENON_DEVICE Vector<T*, 4> corners(const BackwardParams& p, T* origin) const {
    T* const upper = advanced(origin, code >> 4, kPitch * sizeof(T));
    T* const lower = advanced(upper, p.conv.input_size[1], kPitch * sizeof(T));
    return {{upper, upper + kPitch, lower, lower + kPitch}};
  }
};

struct alignas(16) TileSample {
  Cell cell;
  float down, across, mask;
};

// Samples are numbered by tap and then by pixel. Their gradients, and later their values, are [pixel][tap][lane],
// with a pixel's as close as in the columns.
template <class T>
struct TileSamples {
  TileSample samples[kMostSamples];
  uint16_t order[kMostSamples];
  // Once the samples are sorted, warps pass sums through these.
  Vector<uint32_t, kBuckets / BLOCK_THREADS> counts[BLOCK_THREADS];
  Cell passed_cells[kWarps][8];
  Four<T> columns[SPREAD_TAPS * BLOCK_THREADS];

  TENON_DEVICE uint32_t& count(uint32_t bucket) { return reinterpret_cast<uint32_t*>(counts)[bucket]; }

  // Turns each count into its bucket's start, and returns their sum.
  TENON_DEVICE uint32_t scan_counts() {
    auto own = counts[threadIdx.x];
    uint32_t sum = 0;
#pragma unroll
    for (uint32_t& count : own.at) sum += count, count = sum - count;
    const Scanned scanned = block_scan(sum);
#pragma unroll
    for (uint32_t& start : own.at) start += scanned.before;
    counts[threadIdx.x] = own;
    return scanned.total;
  }
};

// A NaN offset stays at its tap, so that it shows in the input's gradient as on the other routes.
TENON_DEVICE int whole_part(float offset, float& fraction) {
  const int whole = split_offset(offset, fraction);
  return offset == offset ? whole : 0;
}

template <class T, uint32_t kTeam>
class SpreadTile {
 public:
  TENON_DEVICE explicit SpreadTile(const BackwardParams& p) : p_(p) {
    const SpreadItem item(p.spread, gridDim.x - 1 - blockIdx.x);
    group_ = item.group, first_tap_ = item.part * SPREAD_TAPS, taps_ = min(p.weight.taps - first_tap_, SPREAD_TAPS);
    left_ = item.column * kWidth, top_ = item.row * (kPixels / kWidth);
  }

  TENON_DEVICE void run() const {
    // 1. Start the loads of the offsets and of the gradients.
    const Shifts shifts = load_shifts();
    shared().counts[threadIdx.x] = {};
    for_each_column([&](Four<T>* own, Four<T>* column) { copy_if(p_.has_column_gradient, own, column); });
    commit_copies();
    __syncthreads();

    // 2. Sort the samples.
    const uint32_t total = sort(shifts);
    wait_for_copies<0>();
    __syncthreads();

    // 3. Take them in that order, and store the results in their own.
    take_sorted(total);
    __syncthreads();
    store_slopes();
    if (p_.keeps_samples) for_each_column([&](Four<T>* own, Four<T>* column) { *column = *own; });
  }

 private:
  static constexpr uint32_t kPixels = BLOCK_THREADS / kTeam, kWidth = kTeam == 2 ? 16 : 8;
  static constexpr uint32_t kPixelFours = SPREAD_TAPS * kTeam, kPitch = 4 * kTeam;
  static constexpr uint32_t kOwnTaps = (SPREAD_TAPS + kTeam - 1) / kTeam;

  static TENON_DEVICE TileSamples<T>& shared() {
    static_assert(sizeof(TileSamples<T>) == SPREAD_FIXED_BYTES + sizeof(TileSamples<T>::columns));
    return *reinterpret_cast<TileSamples<T>*>(dynamic_shared());
  }

  static TENON_DEVICE uint32_t lane() { return threadIdx.x % kTeam; }

  TENON_DEVICE uint32_t fours() const { return p_.spread.run_channels.value / 4; }

  // The first of some pixels in one row of the tile, counted from the piece's first, and those of them that exist.
  struct Run {
    int first, begin, end;

    TENON_DEVICE bool has(int pixel) const { return pixel >= begin && pixel < end; }
  };

  TENON_DEVICE Run run_from(uint32_t within) const {
    const int width = p_.conv.output_size[1], x = left_ + within % kWidth;
    const int first = (top_ + within / kWidth) * width + x - p_.spread.first_column;
    return {first, -first, min(width - x, int(p_.conv.pixels) - first)};
  }

  // For the offsets and masks, lanes run along the pixels: a thread has every kTeam-th tap of one.
  static TENON_DEVICE uint32_t own_tap(uint32_t i) { return threadIdx.x / kPixels + i * kTeam; }
  TENON_DEVICE uint32_t own_shift() const { return group_ * p_.weight.taps + first_tap_ + own_tap(0); }
  TENON_DEVICE bool has_own(uint32_t i) const { return run_from(threadIdx.x % kPixels).has(0) && own_tap(i) < taps_; }

  TENON_DEVICE Position own_pixel() const {
    const uint32_t row = p_.spread.first_row + top_ + threadIdx.x % kPixels / kWidth;
    return {p_.first_image + row / p_.spread.image_rows, row % p_.spread.image_rows, left_ + threadIdx.x % kWidth};
  }

  // Calls visit(its place in shared memory, its place in the columns) for each of the columns of this warp's pixels.
  template <class Visit>
  TENON_DEVICE void for_each_column(Visit visit) const {
    constexpr uint32_t kWarpPixels = 32 / kTeam;
    const uint32_t first = threadIdx.x / 32 * kWarpPixels, pitch = p_.channels / 4 * p_.weight.taps;
    const Run run = run_from(first);
#pragma unroll
    for (uint32_t round = 0; round < kPixelFours; round += 32) {
      const uint32_t place = round + threadIdx.x % 32;
      if (place >= taps_ * fours()) break;
      Four<T>* column =
          &four_columns<T>(p_, 0, first_tap_, group_ * 4 * fours()) + (int64_t{run.first} * pitch + place);
#pragma unroll
      for (int pixel = 0; pixel < kWarpPixels; ++pixel, column += pitch) {
        if (run.has(pixel)) visit(shared().columns + (first + pixel) * kPixelFours + place, column);
      }
    }
  }

  struct Shifts {
    Shift of_tap[kOwnTaps];
  };

  TENON_DEVICE Shifts load_shifts() const {
    PixelShifts<T> source(p_.conv.offset, p_.conv.mask, own_pixel(), own_shift());
    Shifts shifts;
#pragma unroll
    for (uint32_t i = 0; i < kOwnTaps && has_own(i); ++i) shifts.of_tap[i] = source.load(0), source.skip(kTeam);
    return shifts;
  }

  // Returns how many samples there are. The order is ready once the block has met.
  TENON_DEVICE uint32_t sort(const Shifts& shifts) const {
    const ColumnParams& conv = p_.conv;
    const Position at = own_pixel();
    const uint32_t height = conv.input_size[0], width = conv.input_size[1],
                   image_top = (at.image - p_.first_image) * height;
    const uint32_t top = at.y * conv.stride[0] - conv.pad[0] + 1, left = at.x * conv.stride[1] - conv.pad[1] + 1;
    const float sample_factor = sample_scale<T>(p_).apply;
    uint32_t buckets[kOwnTaps], ranks[kOwnTaps];
#pragma unroll
    for (uint32_t i = 0; i < kOwnTaps && has_own(i); ++i) {
      const uint32_t tap = first_tap_ + own_tap(i);
      const auto [dy, dx, mask] = shifts.of_tap[i];
      float down, across;
      const uint32_t y = top + tap / p_.weight.kernel[3] * uint32_t(conv.dilation[0]) +
                         whole_part(decode<T>(conv.offset, dy), down),
                     x = left + tap % p_.weight.kernel[3] * uint32_t(conv.dilation[1]) +
                         whole_part(decode<T>(conv.offset, dx), across);
      const uint32_t inside =
          ((y - 1 < height ? 3 : 0) | (y < height ? 12 : 0)) & ((x - 1 < width ? 5 : 0) | (x < width ? 10 : 0));
      shared().samples[i * BLOCK_THREADS + threadIdx.x] = {
          {inside ? ((image_top + y) * width + x) << 4 | inside : 0},
          down,
          across,
          (conv.mask.data ? decode<T>(conv.mask, mask) : 1) * sample_factor};
      buckets[i] = (image_top + y) % kBucketSide * kBucketSide + (x + kBucketSide / 4 - left_) % kBucketSide;
      ranks[i] = atomicAdd(&shared().count(buckets[i]), 1);
    }
    __syncthreads();
    const uint32_t total = shared().scan_counts();
    __syncthreads();
#pragma unroll
    for (uint32_t i = 0; i < kOwnTaps && has_own(i); ++i)
      shared().order[shared().count(buckets[i]) + ranks[i]] = i * BLOCK_THREADS + threadIdx.x;
    return total;
  }

  // Adds a team's `sums` to the corners of `cell` that the next one does not share. `origin` is as for `Cell::corners`.
  TENON_DEVICE void move_on(float* origin, Cell cell, Cell next, float (&sums)[4][4]) const {
    const bool leaves = next.code != cell.code, adjacent = next.follows(cell);
#ifdef TENON_ADDS_FOURS
    if (!leaves) return;
    const auto corners = cell.corners<kPitch>(p_, origin + 4 * lane());
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if (Cell{cell.code & (adjacent ? 5 : 15)}.has(k)) add_four(corners.at[k], sums[k]);
    }
#else
    add_side_by_side(origin, cell, {leaves, leaves && !adjacent}, sums);
    if (!leaves) return;
#endif
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float(&right)[4] = sums[i / 4 * 2 + 1];
      sums[i / 4 * 2][i % 4] = adjacent ? right[i % 4] : 0, right[i % 4] = 0;
    }
  }

  // The warp passes the left and the right sides of its teams' cells that are `finished` through shared memory, so that
  // adjacent lanes add adjacent floats. A side is two corners, and is passed as the left of a cell.
  TENON_DEVICE void add_side_by_side(float* origin, Cell cell, const bool (&finished)[2],
                                     const float (&sums)[4][4]) const {
    constexpr uint32_t kSides = 16 / kTeam, kLeaders = kAllLanes / ((1 << kTeam) - 1);
    Floats* const passed = reinterpret_cast<Floats*>(shared().counts + threadIdx.x / 32 * 32);
    Cell* const cells = shared().passed_cells[threadIdx.x / 32];
    uint32_t places[2], count = 0;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const uint32_t teams = __ballot_sync(kAllLanes, finished[side]) & kLeaders;
      places[side] = finished[side] ? count + __popc(teams & ((1u << threadIdx.x % 32 / kTeam * kTeam) - 1)) : kEnd;
      count += __popc(teams);
    }
#pragma unroll 1
    for (uint32_t first = 0; first < count; first += kSides) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const uint32_t place = places[side] - first;
        if (place >= kSides) continue;
        passed[2 * place * kTeam + lane()] = bit_cast<Floats>(sums[side]);
        passed[(2 * place + 1) * kTeam + lane()] = bit_cast<Floats>(sums[2 + side]);
        if (lane() == 0) cells[place] = side == 0 ? cell : cell.right();
      }
      __syncwarp();
#pragma unroll
      for (uint32_t round = 0; round < 4; ++round) {
        const uint32_t index = 32 * round + threadIdx.x % 32, place = index / (2 * kPitch), row = index / kPitch % 2;
        const Cell own = cells[place];
        const float sum = reinterpret_cast<const float*>(passed)[index];
        float* const target =
            origin + (int64_t{row} * p_.conv.input_size[1] * kPitch + index % kPitch) + size_t{own.code >> 4} * kPitch;
        if (first + place < count && own.has(2 * row)) atomicAdd(target, sum);
      }
      __syncwarp();
    }
  }

  // Adds the samples' gradient to their corners' sums. Replaces each one's gradient by its value, and its fractions
  // and mask by the gradients of its offset and mask.
  TENON_DEVICE void take_sorted(uint32_t total) const {
    const uint32_t first = threadIdx.x / kTeam * taps_, end = min(first + taps_, total);
    const bool has_channels = lane() < fours();
    const uint32_t loaded_corners = has_channels ? 15 : 0;
    const int64_t origin = group_ * plane_values(p_) - (p_.conv.input_size[1] + 1) * kPitch;
    const T* const values = static_cast<const T*>(p_.image_rows) + origin + 4 * lane();
    float* const all_sums = static_cast<float*>(p_.sums) + origin;

    uint32_t next_id = 0;
    TileSample next;
    Four<T> next_corners[4];
    const auto fetch = [&](uint32_t index) {
      next.cell = {0};
      if (index < end) next_id = shared().order[index], next = shared().samples[next_id];
      const auto corners = next.cell.corners<kPitch>(p_, values);
#pragma unroll
      for (int k = 0; k < 4; ++k)
        next_corners[k] =
            Cell{next.cell.code & loaded_corners}.has(k) ? load_four<T, Four<T>>(corners.at[k]) : Four<T>{};
    };
    float sums[4][4] = {};

    // A team that runs out repeats its last sample without a cell, and stores nothing.
    next = {};
    fetch(first);
#pragma unroll 1
    for (uint32_t index = first, left = taps_; left > 0; ++index, --left) {
      const uint32_t id = next_id;
      const auto [cell, down, across, mask] = next;
      Four<T>& column = shared().columns[id % kPixels * kPixelFours + id / kPixels * fours() + lane()];
      const Floats gradient = widen_four<T>(index < end && has_channels ? column : Four<T>{});
      const PerCorner weights = corner_weights(down, across, mask);
      Floats corners[4];
#pragma unroll
      for (int k = 0; k < 4; ++k) corners[k] = widen_four<T>(next_corners[k]);
      PerCorner products = {};
      add_corner_products(products, corners, gradient);
      const Four<T> sample = blend_four<T>(corners, weights);
      if (index < end && has_channels) column = sample;
      fetch(index + 1);

      add_to_corners(sums, gradient, weights);
      const auto slopes = across_team(kTeam, slopes_of(products, down, across));
      __syncwarp();
      if (index < end && lane() == 0)
        shared().samples[id] = {cell, mask * slopes.at[0], mask * slopes.at[1], slopes.at[2]};
      if (p_.sums) move_on(all_sums, cell, next.cell, sums);
    }
  }

  TENON_DEVICE void store_slopes() const {
    PixelShifts<T> gradients(p_.grad_offset, p_.grad_mask, own_pixel(), own_shift());
    const float undo = gradient_scale<T>(p_, own_pixel().image).undo, undo_masked = undo * sample_scale<T>(p_).undo;
#pragma unroll
    for (uint32_t i = 0; i < kOwnTaps && has_own(i); ++i) {
      const TileSample slopes = shared().samples[i * BLOCK_THREADS + threadIdx.x];
      gradients.store(0, undo_masked * slopes.down, undo_masked * slopes.across, undo * slopes.mask);
      gradients.skip(kTeam);
    }
  }

  const BackwardParams& p_;
  // Rows count across the images, from the one that the first pixel is in.
  uint32_t group_, first_tap_, taps_, top_, left_;
};

}  // namespace tenon

#define TENON_TILE(T, team)                                                                          \
  TENON_RESIDENT_KERNEL(deform_spread_tile_##T##_##team, BackwardParams, (sizeof(T) == 2 ? 4 : 3)) { \
    tenon::SpreadTile<T, team>(p).run();                                                             \
  }
#define TENON_TILES(T) TENON_TILE(T, 2) TENON_TILE(T, 4) TENON_TILE(T, 8)
TENON_TILES(f16)
TENON_TILES(bf16)
TENON_TILES(f32)
