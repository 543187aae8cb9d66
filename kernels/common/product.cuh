// A warp's sums, and some steps of the product into them, in the layout that tile.cuh describes.
//
// Float32 splits each operand x into its TF32 part and a remainder r. One TF32 product takes the two TF32
// parts, and one bfloat16 product adds ra·b + a·rb. That leaves about 2^-20 of each term, for two tensor-core
// passes where the usual split takes three.
#pragma once

#include "tile.cuh"

// The images that multiply with mma.sync and have no clusters.
#define TENON_AMPERE_CLASS (__CUDA_ARCH__ >= 800 && __CUDA_ARCH__ != 900)

namespace tenon {

// With mma.sync, a warp's loads of the weights take as much of L1's data path as its rows do, or more. So where the
// registers allow, it may take two adjacent strips of sixteen rows for each load, in a block of half the warps.
template <class Math, int kWidth>
constexpr int kWarpStrips = TENON_AMPERE_CLASS && kPasses<Math> * kWidth <= 128 ? 2 : 1;

// The thread that would have this one's rows of a strip, if each warp took one.
template <int kStrips>
TENON_DEVICE uint32_t thread_of_strip(int strip) {
  return threadIdx.x + (threadIdx.x / 32 * (kStrips - 1) + strip) * 32;
}

// Turns a step's rows into the operands of two instructions: words 0 and 1 of each chunk, then words 2 and 3. Only
// float32 has a `rest`.
template <class Math>
TENON_DEVICE void arrange(const Chunk (&rows)[2], uint32_t (*main)[4], uint32_t (*rest)[4]) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const OperandWord word = operand_word<Math, Factor::rows>(rows[i % 2].at[i / 2]);
    main[i / 4][i % 4] = word.main;
    if constexpr (kPasses<Math> == 2) rest[i / 4][i % 4] = word.rest;
  }
}

constexpr uint32_t kUsualCarrySteps = 8;

template <class Math, int kWidth, int kSteps, uint32_t kCarrySteps = kUsualCarrySteps, int kStrips = 1>
class Product {
 public:
  // In each strip, sum 4j + 2r + e is that of row r and column 8j + 2 * quad_lane() + e.
  static constexpr int kStripSums = kWidth / 2, kSums = kStrips * kStripSums;

  // Takes a strip's rows of kSteps steps, which are then free to be fetched anew.
  TENON_DEVICE void take(const Chunk (&rows)[kSteps][2], int strip = 0) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if constexpr (kTensorCores)
        arrange<Math>(rows[step], operands_[0][strip] + 2 * step, operands_[kPasses<Math> - 1][strip] + 2 * step);
      else plain_rows_[step][0] = rows[step][0], plain_rows_[step][1] = rows[step][1];
    }
  }

  // Starts to add those rows times `weights`. Shared memory is in use until `wait` returns.
  TENON_DEVICE void start(const Chunk* weights) {
    if constexpr (kTensorCores) {
      multiply_on_tensor_cores(weights);
    } else {
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        multiply_plainly(plain_rows_[step], weights + step * kStepChunks<Math, kWidth>);
    }
  }

  TENON_DEVICE void start(const Chunk (&rows)[kSteps][2], const Chunk* weights) { take(rows), start(weights); }

  TENON_DEVICE void wait() {
#ifdef TENON_HOPPER
    wgmma_wait();
    pin_registers();
#endif
    // Tensor cores truncate as they add, so float32 moves its sums out of them before the bias matters.
    if (kCarries && (steps_ += kSteps) % kCarrySteps == 0) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) carried_[i] += sums_[i], sums_[i] = 0;
    }
  }

  // Adds to a sum by other means, also while a product runs.
  TENON_DEVICE void add(int index, float value) {
    static_assert(kCarries);
    carried_[index] += value;
  }

  // After the last step.
  TENON_DEVICE float (&totals())[kSums] {
    if constexpr (kCarries) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums_[i] += carried_[i];
    }
    return sums_;
  }

 private:
  static constexpr bool kTensorCores = kOnTensorCores<Math>;
  static_assert(kStrips == 1 || kTensorCores);
  static constexpr bool kCarries = kSame<Math, f32>;

  static constexpr int kPassChunks = STEP_CHUNKS * kWidth;

  TENON_DEVICE void multiply_on_tensor_cores(const Chunk* weights) {
#ifdef TENON_HOPPER
    pin_registers();
#endif
    if constexpr (kPasses<Math> == 2) {
      pass<bf16>(operands_[1], weights + kPassChunks);
      pass<tf32>(operands_[0], weights);
    } else {
      pass<Math>(operands_[0], weights);
    }
#ifdef TENON_HOPPER
    wgmma_commit();
#endif
  }

#ifdef TENON_HOPPER
  template <class Operand>
  TENON_DEVICE void pass(const uint32_t (&a)[kStrips][2 * kSteps][4], const Chunk* weights) {
    static_assert(kStrips == 1);
    constexpr int kColumns = kWidth < 128 ? kWidth : 128;
    const uint32_t descriptor = wgmma_descriptor(weights, kWidth * CHUNK_BYTES);
    wgmma_fence();
#pragma unroll
    for (int half = 0; half < 2 * kSteps; ++half) {
#pragma unroll
      for (int column = 0; column < kWidth; column += kColumns) {
        wgmma<Operand, kColumns>(
            sums_ + column / 2, a[0][half],
            whole_descriptor(descriptor + half / 2 * kStepChunks<Math, kWidth> + half % 2 * 2 * kWidth + column));
      }
    }
  }

  TENON_DEVICE void pin_registers() { pin(sums_), pin(operands_); }
#else
  template <class Operand>
  TENON_DEVICE void pass(const uint32_t (&a)[kStrips][2 * kSteps][4], const Chunk* weights) {
    const Chunk* row = weights + threadIdx.x % 32 / 8 * kWidth + threadIdx.x % 8;
#pragma unroll
    for (int i = 0; i < kSteps * kWidth; i += 8) {
      const int step = i / kWidth, column = i % kWidth;
      const Chunk b = load_matrices(row + step * kStepChunks<Math, kWidth> + column);
#pragma unroll
      for (int j = 0; j < 2 * kStrips; ++j) {
        const int strip = j % kStrips, half = j / kStrips;
        mma<Operand>(sums_ + strip * kStripSums + column / 2, a[strip][2 * step + half], b.at[2 * half],
                     b.at[2 * half + 1]);
      }
    }
  }
#endif

  // Without tensor cores for the type, the lanes of a quad swap their words and multiply them themselves.
  TENON_DEVICE void multiply_plainly(const Chunk (&rows)[2], const Chunk* weights) {
    Chunk left[2] = {rows[0], rows[1]};
#pragma unroll 1
    for (int word = 0; word < 4; ++word) {
      Vector<float, kChunkElements<Element<Math>>> a[2];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        Chunk across;
#pragma unroll
        for (int t = 0; t < 4; ++t) across.at[t] = __shfl_sync(kAllLanes, left[r].at[0], t, 4);
        a[r] = widen_chunk<Element<Math>>(across);
        left[r] = {{left[r].at[1], left[r].at[2], left[r].at[3], 0}};
      }
#pragma unroll
      for (int i = 0; i < kSums / 2; ++i) {
        const auto b = widen_chunk<Element<Math>>(weights[word * kWidth + i / 2 * 8 + 2 * quad_lane() + i % 2]);
#pragma unroll
        for (int k = 0; k < 2 * kChunkElements<Element<Math>>; ++k) {
          sums_[i / 2 * 4 + k % 2 * 2 + i % 2] += a[k % 2].at[k / 2] * b.at[k / 2];
        }
      }
    }
  }

  float sums_[kSums] = {};
  float carried_[kSums] = {};
  uint32_t operands_[kPasses<Math>][kStrips][2 * kSteps][4];
  Chunk plain_rows_[kSteps][2];
  uint32_t steps_ = 0;
};

}  // namespace tenon
