// A tile of a product with only a few thousand rows, which larger tiles would leave to a few multiprocessors.
//
// A block of STAGED_THREADS threads computes 64 rows by 64 columns, and each warp a quarter of that. Both
// operands pass through shared memory in the swizzled lines of stage.cuh. The columns are permuted as in tile.cuh, so
// that a lane's sums are a run of adjacent columns.
#pragma once

#include "fragment.cuh"
#include "stage.cuh"

namespace tenon {

// A chunk in global memory, or zeros.
struct Source {
  const Chunk* chunk;
  bool present;
};

template <class T>
class SmallTile {
 public:
  static constexpr int kWarpsAcross = 2, kRows = SMALL_TILE, kWidth = SMALL_TILE;
  static constexpr int kRun = kWidth / kWarpsAcross / 4;
  // A thread copies one chunk of every so many lines.
  static constexpr int kLineStep = STAGED_THREADS / kStageChunks, kCopiedRows = kRows / kLineStep;

  static TENON_DEVICE uint32_t copied_row(int i) { return threadIdx.x / kStageChunks + i * kLineStep; }

  // A lane has four rows, and in each kRun columns.
  static TENON_DEVICE uint32_t row(int r) { return warp_row() + 8 * r + threadIdx.x % 32 / 4; }
  static TENON_DEVICE uint32_t first_column() { return warp_column() + kRun * quad_lane(); }
  TENON_DEVICE float sum(int r, int column) const { return sums_[r / 2][sum_index(r % 2, column)]; }

  // `of_row(i, chunk)` is the source for `copied_row(i)`, and `of_column(column, chunk)` that for a column of the tile.
  template <class OfRow, class OfColumn>
  TENON_DEVICE SmallTile(uint32_t chunks, OfRow of_row, OfColumn of_column) {
    const uint32_t stages = (chunks + kStageChunks - 1) / kStageChunks;
    const auto fill = [&](uint32_t stage) {
      const uint32_t own = threadIdx.x % kStageChunks, chunk = stage * kStageChunks + own;
#pragma unroll
      for (int i = 0; i < kLines / kLineStep && stage < stages; ++i) {
        const Source source =
            i < kCopiedRows ? of_row(i, chunk) : of_column(channel_of_column(copied_row(i) - kRows, kRun), chunk);
        copy_if(source.present && chunk < chunks, place(stage, copied_row(i), own), source.chunk);
      }
      commit_copies();
    };

    // An earlier tile of this block may still be read.
    __syncthreads();
#pragma unroll
    for (int stage = 0; stage + 1 < kSlots; ++stage) fill(stage);
#pragma unroll 1
    for (uint32_t stage = 0; stage < stages; ++stage) {
      wait_for_copies<kSlots - 2>();
      __syncthreads();
      fill(stage + kSlots - 1);
      add_stage(stage);
    }
  }

 private:
  static constexpr int kLines = kRows + kWidth, kSlots = SMALL_TILE_BYTES / kLineBytes / kLines, kSums = 2 * kRun;
  static_assert(kSlots >= 2);

  static TENON_DEVICE uint32_t warp_row() { return threadIdx.x / 32 / kWarpsAcross * 32; }
  static TENON_DEVICE uint32_t warp_column() { return threadIdx.x / 32 % kWarpsAcross * 4 * kRun; }

  static TENON_DEVICE Chunk* place(uint32_t stage, uint32_t line, uint32_t chunk) {
    return dynamic_shared() + stage % kSlots * kLines * kStageChunks + place_in_stage(line, chunk) / CHUNK_BYTES;
  }

  TENON_DEVICE void add_stage(uint32_t stage) {
    const uint32_t lane = threadIdx.x % 32;
    // Tensor cores truncate as they add, so float32 moves its sums out of them after each stage.
    float fresh[2][kSums] = {};
    auto& target = kSame<T, f32> ? fresh : sums_;
#pragma unroll
    for (uint32_t chunk = 0; chunk < kStageChunks; chunk += 2) {
      const auto strip = [&](int s) {
        return RowFragment<T>(load_fragment(place(stage, warp_row() + 16 * s + lane % 16, chunk + lane / 16)));
      };
      const RowFragment<T> rows[2] = {strip(0), strip(1)};
#pragma unroll
      for (int j = 0; j < kSums / 8; ++j) {
        const uint32_t line = kRows + warp_column() + 16 * j + lane / 16 * 8 + lane % 8;
        const ColumnFragment<T> columns(load_fragment(place(stage, line, chunk + lane / 8 % 2)));
        add_product(target[0] + 8 * j, rows[0], columns), add_product(target[1] + 8 * j, rows[1], columns);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kSums && kSame<T, f32>; ++i) sums_[i / kSums][i % kSums] += fresh[i / kSums][i % kSums];
  }

  float sums_[2][kSums] = {};
};

}  // namespace tenon
