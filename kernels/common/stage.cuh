// One stage of a product whose operands both pass through shared memory.
//
// A block of STAGED_THREADS threads computes TILE_ROWS rows by kWidth columns. A stage holds kStageChunks chunks of the
// reduction, as a line of 128 bytes for each row and then one for each column. Within line i, chunk c lies at c ^ i %
// 8, so that eight lines' chunks c cover all the banks. Hopper's tensor cores read that layout by themselves.
//
// The columns are permuted as in tile.cuh, so that a lane's sums are runs of adjacent channels.
#pragma once

#include "tile.cuh"

namespace tenon {

constexpr uint32_t kLineBytes = kStageChunks * CHUNK_BYTES;
constexpr uint32_t kStrips = TILE_ROWS / STRIP_ROWS, kStripBytes = STRIP_ROWS * kLineBytes;
// Where a stage's columns start.
constexpr uint32_t kRowsBytes = TILE_ROWS * kLineBytes;
static_assert(kLineBytes == 128);

template <int kWidth>
constexpr uint32_t kStageBytes = kRowsBytes + kWidth * kLineBytes;

TENON_DEVICE uint32_t place_in_stage(uint32_t line, uint32_t chunk) {
  return line * kLineBytes + (chunk ^ line % 8) * CHUNK_BYTES;
}

// The dynamic shared memory. Hopper takes a line's number from its address.
TENON_DEVICE uint32_t first_stage_address() {
  extern __shared__ __align__(8 * kLineBytes) unsigned char stages[];
  return shared_address(stages);
}

struct Stage {
  uint32_t address;
  // A bit for each strip of rows that is not all zeros.
  uint32_t strips;
};

// A thread copies the same chunk of every kLinesAtOnce-th line.
constexpr uint32_t kLinesAtOnce = STAGED_THREADS / kStageChunks;
TENON_DEVICE uint32_t copied_line() { return threadIdx.x / kStageChunks; }
TENON_DEVICE uint32_t copied_chunk() { return threadIdx.x % kStageChunks; }

// A ring of stages, all but one of which are on their way. `Source` knows its `stages()`, starts this thread's copies
// of the next one in `fill(their first address)`, and has the `strips(age)` of the one that it filled `age` fills ago.
template <int kWidth, int kSlots, class Source>
class StageRing {
 public:
  TENON_DEVICE explicit StageRing(const Source& source) : source_(source) {
#pragma unroll(Source::kUnrolledFills)
    for (int slot = 0; slot + 1 < kSlots; ++slot) fill(slot);
  }

  TENON_DEVICE uint32_t stages() const { return source_.stages(); }

  // Returns once the next stage has arrived, and every warp is done reading the one before.
  // `publish` makes this thread's copies visible to whatever reads them besides threads.
  template <class Publish>
  TENON_DEVICE Stage next(Publish publish) {
    wait_for_copies<kSlots - 2>();
    publish();
    __syncthreads();
    free_ = current_, current_ = current_ + 1 == kSlots ? 0 : current_ + 1;
    return {slot_address(current_), source_.strips(kSlots - 2) & ((1 << kStrips) - 1)};
  }

  TENON_DEVICE Stage next() {
    return next([] {});
  }

  // Starts to overwrite that earlier stage.
  TENON_DEVICE void refill() { fill(free_); }

 private:
  static TENON_DEVICE uint32_t slot_address(uint32_t slot) {
    return first_stage_address() + slot * kStageBytes<kWidth>;
  }

  TENON_DEVICE void fill(uint32_t slot) {
    source_.fill(slot_address(slot) + place_in_stage(copied_line(), copied_chunk()));
    commit_copies();
  }

  Source source_;
  uint32_t current_ = kSlots - 1, free_;
};

// The sums that one warp holds: kColumns adjacent columns of every kWarpsDown-th strip. Taking turns at the strips
// shares the ones that are skipped evenly.
template <int kWidth, int kWarpsAcross>
struct WarpSums {
  static constexpr int kWarpsDown = STAGED_THREADS / 32 / kWarpsAcross, kOwnStrips = kStrips / kWarpsDown;
  static constexpr int kColumns = kWidth / kWarpsAcross, kStripSums = kColumns / 2, kSums = kOwnStrips * kStripSums;
  static_assert(kColumns % PATCH_COLUMNS == 0);

  // In each strip, sum 4j + 2r + e is that of row lane / 4 + 8r and column 8j + 2 * quad_lane() + e.
  float at[kSums];

  TENON_DEVICE WarpSums() {
#pragma unroll
    for (int i = 0; i < kSums; ++i) at[i] = 0;
  }

  static TENON_DEVICE uint32_t strip(int own) { return own * kWarpsDown + threadIdx.x / 32 / kWarpsAcross; }
  static TENON_DEVICE uint32_t first_column() { return threadIdx.x / 32 % kWarpsAcross * kColumns; }
  static TENON_DEVICE uint32_t row(int own, int r) { return strip(own) * STRIP_ROWS + 8 * r + threadIdx.x % 32 / 4; }
};

}  // namespace tenon
