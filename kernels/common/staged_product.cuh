// Three ways to multiply the stages of stage.cuh. Each takes them from a pipe, which is a `StageRing`.
#pragma once

#include "stage.cuh"

// Names float32 arithmetic without tensor cores.
struct fma32 {};

namespace tenon {

template <>
struct ElementOf<fma32> {
  using type = float;
};

// Two warps side by side read the least from shared memory, where whole patches allow it.
template <int kWidth>
using SquareSums = WarpSums<kWidth, kWidth % (2 * PATCH_COLUMNS) == 0 ? 2 : 1>;

// With mma.sync. A slice is the two chunks of the reduction that one instruction takes.
template <class Math, int kWidth>
class WarpProduct {
 public:
  using Sums = SquareSums<kWidth>;

  template <class Pipe>
  TENON_DEVICE void add_all(Pipe& pipe, Sums& sums) {
    Stage stage = pipe.next();
    pipe.refill();
    load(stage, 0);
#pragma unroll 1
    for (uint32_t done = 1; done <= pipe.stages(); ++done) {
      // Skipping saves a quarter of a scan's products, which is what binds a GeForce card. Most stages have every
      // strip, though, and without branches their loads are scheduled among the products. All warps choose alike, since
      // they must meet at the same barrier.
      if (stage.strips == kAllStrips) add_stage(pipe, stage, kAllStrips, sums);
      else add_stage(pipe, stage, stage.strips >> Sums::strip(0), sums);
      if (kCarries && done % kCarryStages == 0) {
#pragma unroll
        for (int i = 0; i < Sums::kSums; ++i) carried_[i] += sums.at[i], sums.at[i] = 0;
      }
    }
#pragma unroll
    for (int i = 0; i < Sums::kSums && kCarries; ++i) sums.at[i] += carried_[i];
  }

 private:
  static constexpr int kSlices = kStageChunks / 2;
  static constexpr uint32_t kAllStrips = (1 << kStrips) - 1;
  // Tensor cores truncate as they add, so float32 moves its sums out of them every 128 terms.
  static constexpr bool kCarries = kSame<Math, f32>;
  static constexpr uint32_t kCarryStages = 4;

  // Each slice is loaded while the one before is multiplied, so the block meets before a stage's last product.
  template <class Pipe>
  TENON_DEVICE void add_stage(Pipe& pipe, Stage& stage, uint32_t strips, Sums& sums) {
#pragma unroll
    for (int slice = 0; slice + 1 < kSlices; ++slice) load(stage, slice + 1), multiply(slice, strips, sums);
    stage = pipe.next();
    load(stage, 0);
    multiply(kSlices - 1, strips, sums);
    pipe.refill();
  }

  TENON_DEVICE void load(const Stage& stage, int slice) {
    const uint32_t lane = threadIdx.x % 32;
    const uint32_t rows =
        stage.address + place_in_stage(Sums::strip(0) * STRIP_ROWS + lane % 16, 2 * slice + lane / 16);
    const uint32_t columns = stage.address + kRowsBytes +
                             place_in_stage(Sums::first_column() + lane / 16 * 8 + lane % 8, 2 * slice + lane / 8 % 2);
#pragma unroll
    for (int j = 0; j < Sums::kColumns / 16; ++j) columns_[slice % 2][j] = load_matrices(columns + 16 * j * kLineBytes);
#pragma unroll
    for (int own = 0; own < Sums::kOwnStrips; ++own)
      rows_[slice % 2][own] = load_matrices(rows + own * Sums::kWarpsDown * kStripBytes);
  }

  // Only float32 has a `rest`; see product.cuh.
  struct Operand {
    uint32_t main[4], rest[4];
  };

  template <Factor kFactor>
  static TENON_DEVICE Operand operand_of(const Chunk& words) {
    Operand operand;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const OperandWord word = operand_word<Math, kUnpacked<Math, kFactor>>(words.at[i]);
      operand.main[i] = word.main, operand.rest[i] = word.rest;
    }
    return operand;
  }

  TENON_DEVICE void multiply(int slice, uint32_t strips, Sums& sums) {
    Operand b[Sums::kColumns / 16];
#pragma unroll
    for (int j = 0; j < Sums::kColumns / 16; ++j) b[j] = operand_of<Factor::weights>(columns_[slice % 2][j]);
#pragma unroll
    for (int own = 0; own < Sums::kOwnStrips; ++own) {
      if (!(strips >> own * Sums::kWarpsDown & 1)) continue;
      const Operand a = operand_of<Factor::rows>(rows_[slice % 2][own]);
      float* const target = sums.at + own * Sums::kStripSums;
#pragma unroll
      for (int j = 0; j < Sums::kColumns / 8 && kCarries; ++j)
        mma<bf16>(target + 4 * j, a.rest, b[j / 2].rest[j % 2 * 2], b[j / 2].rest[j % 2 * 2 + 1]);
#pragma unroll
      for (int j = 0; j < Sums::kColumns / 8; ++j)
        mma<Math>(target + 4 * j, a.main, b[j / 2].main[j % 2 * 2], b[j / 2].main[j % 2 * 2 + 1]);
    }
  }

  Chunk rows_[2][Sums::kOwnStrips], columns_[2][Sums::kColumns / 16];
  float carried_[Sums::kSums] = {};
};

// With plain multiply-adds, for cards whose tensor cores take longer over float32's two passes. A lane holds the same
// sums as with them, eight rows by eight columns.
template <int kWidth>
class PlainProduct {
 public:
  using Sums = SquareSums<kWidth>;

  template <class Pipe>
  TENON_DEVICE void add_all(Pipe& pipe, Sums& sums) {
#pragma unroll 1
    for (uint32_t left = pipe.stages(); left > 0; --left) {
      const Stage stage = pipe.next();
      pipe.refill();
#pragma unroll 1
      for (uint32_t chunk = 0; chunk < kStageChunks; ++chunk) add_chunk(stage, chunk, sums);
    }
  }

 private:
  static constexpr int kTerms = kChunkElements<float>;
  using Terms = Vector<float, kTerms>;

  static TENON_DEVICE void add_chunk(const Stage& stage, uint32_t chunk, Sums& sums) {
    constexpr int kOwnColumns = Sums::kColumns / 4;
    const auto load = [&](uint32_t place) {
      return *static_cast<const Terms*>(__cvta_shared_to_generic(stage.address + place));
    };
    Terms b[kOwnColumns];
#pragma unroll
    for (int j = 0; j < kOwnColumns; ++j)
      b[j] = load(kRowsBytes + place_in_stage(Sums::first_column() + 2 * quad_lane() + j % 2, chunk) +
                  j / 2 * 8 * kLineBytes);
    const uint32_t rows = place_in_stage(Sums::row(0, 0), chunk), strips = stage.strips >> Sums::strip(0);
    Terms a[2 * Sums::kOwnStrips];
#pragma unroll
    for (int i = 0; i < 2 * Sums::kOwnStrips; ++i)
      a[i] = load(rows + i / 2 * Sums::kWarpsDown * kStripBytes + i % 2 * 8 * kLineBytes);
#pragma unroll
    for (int own = 0; own < Sums::kOwnStrips; ++own) {
      if (!(strips >> own * Sums::kWarpsDown & 1)) continue;
#pragma unroll
      for (int k = 0; k < kTerms; ++k) {
#pragma unroll
        for (int i = 0; i < 2 * kOwnColumns; ++i)
          sums.at[own * Sums::kStripSums + sum_index(i / kOwnColumns, i % kOwnColumns)] +=
              a[2 * own + i / kOwnColumns].at[k] * b[i % kOwnColumns].at[k];
      }
    }
  }
};

#ifdef TENON_HOPPER
// With wgmma, for half types. The block is one warpgroup, and an instruction takes four strips.
template <class Math, int kWidth>
class WarpgroupProduct {
 public:
  using Sums = WarpSums<kWidth, 1>;

  template <class Pipe>
  TENON_DEVICE void add_all(Pipe& pipe, Sums& sums) {
#pragma unroll 1
    for (uint32_t left = pipe.stages(); left > 0; --left) {
      const Stage stage = pipe.next(fence_async_proxy);
      const uint64_t rows = swizzled_descriptor(stage.address), columns = rows + kRowsBytes / CHUNK_BYTES;
#pragma unroll
      for (int own = 0; own < Sums::kOwnStrips; ++own) {
        if (!(stage.strips >> 4 * own & 15)) continue;
        wgmma_fence();
#pragma unroll
        for (int chunk = 0; chunk < kStageChunks; chunk += 2)
          wgmma_shared<Math, kWidth>(sums.at + own * Sums::kStripSums,
                                     rows + 4 * own * kStripBytes / CHUNK_BYTES + chunk, columns + chunk);
        wgmma_commit();
      }
      pipe.refill();
      wgmma_wait();
    }
#pragma unroll
    for (int i = 0; i < Sums::kSums; ++i) pin(sums.at[i]);
  }
};
#endif

template <class Math, int kWidth>
TENON_DEVICE auto staged_product() {
  if constexpr (kSame<Math, fma32>) return PlainProduct<kWidth>{};
#ifdef TENON_HOPPER
  else if constexpr (sizeof(Element<Math>) == 2) return WarpgroupProduct<Math, kWidth>{};
#endif
  else return WarpProduct<Math, kWidth>{};
}

}  // namespace tenon
