// A linear layer of many rows, from sm_80 on. A block owns TILE_ROWS rows by kWidth outputs, and both operands pass
// through a ring of the stages of common/stage.cuh.
#include "common/staged_product.cuh"
#include "finish.cuh"

namespace tenon {

// A thread copies the same chunk of every sixteenth line.
template <class T, int kWidth>
class LinearPipe {
 public:
  TENON_DEVICE LinearPipe(const LayerParams& p, uint32_t first_row, int rows, uint32_t first_output)
      : chunks_(p.tap_chunks.value),
        row_bytes_(p.input.pitch * sizeof(T)),
        rows_(reinterpret_cast<const Chunk*>(row_of<T>(p.input, first_row + line()))),
        weights_(static_cast<const Chunk*>(p.weights) + size_t{first_output + output_of(line())} * chunks_),
        rows_left_(rows - line()),
        outputs_left_(p.outputs - first_output - output_of(line())) {
#pragma unroll 1
    for (int slot = 0; slot + 1 < kSlots; ++slot) fill(slot);
  }

  TENON_DEVICE uint32_t stages() const { return (chunks_ + kStageChunks - 1) / kStageChunks; }

  template <class Publish>
  TENON_DEVICE Stage next(Publish publish) {
    wait_for_copies<kSlots - 2>();
    publish();
    __syncthreads();
    free_ = current_, current_ = current_ + 1 == kSlots ? 0 : current_ + 1;
    return {slot_address(current_), (1 << kStrips) - 1};
  }

  TENON_DEVICE Stage next() {
    return next([] {});
  }

  TENON_DEVICE void refill() { fill(free_); }

 private:
  static constexpr int kSlots = LINEAR_RING_BYTES / kStageBytes<kWidth>, kLinesAtOnce = STAGED_THREADS / kStageChunks;

  static TENON_DEVICE uint32_t line() { return threadIdx.x / kStageChunks; }
  static TENON_DEVICE uint32_t own_chunk() { return threadIdx.x % kStageChunks; }
  // It adds up: that of a thread's first line, and that of a multiple of kLinesAtOnce.
  static TENON_DEVICE uint32_t output_of(uint32_t column) { return channel_of_column(column, kRunOf<kWidth>); }
  static TENON_DEVICE uint32_t slot_address(uint32_t slot) {
    return first_stage_address() + slot * kStageBytes<kWidth>;
  }

  TENON_DEVICE void fill(uint32_t slot) {
    const uint32_t target = slot_address(slot) + place_in_stage(line(), own_chunk()), chunk = position_ + own_chunk();
    if (position_ < chunks_) {
      const int rows = chunk < chunks_ ? rows_left_ : 0, outputs = chunk < chunks_ ? outputs_left_ : 0;
#pragma unroll
      for (int row = 0; row < TILE_ROWS; row += kLinesAtOnce)
        copy_chunk_if(row < rows, target + row * kLineBytes, advanced(rows_ + chunk, row, row_bytes_));
#pragma unroll
      for (int column = 0; column < kWidth; column += kLinesAtOnce)
        copy_chunk_if(int(output_of(column)) < outputs, target + kRowsBytes + column * kLineBytes,
                      advanced(weights_ + chunk, output_of(column), chunks_ * CHUNK_BYTES));
    }
    commit_copies();
    position_ += kStageChunks;
  }

  const uint32_t chunks_, row_bytes_;
  const Chunk *const rows_, *const weights_;
  // From this thread's first on.
  const int rows_left_, outputs_left_;
  uint32_t position_ = 0, current_ = kSlots - 1, free_;
};

template <class Math, int kWidth>
TENON_DEVICE void linear_layer(const LayerParams& p) {
  using T = Element<Math>;
  const uint32_t first_row = blockIdx.x * TILE_ROWS, first_output = blockIdx.y * kWidth;
  const int rows = rows_from(p.input, first_row);
  if (rows <= 0) return;
  LinearPipe<T, kWidth> pipe(p, first_row, rows, first_output);
  auto product = staged_product<Math, kWidth>();
  using Sums = typename decltype(product)::Sums;
  Sums sums;
  product.add_all(pipe, sums);
  finish_layer<T, Sums::kOwnStrips, Sums::kColumns>(p, sums.at, first_output + Sums::first_column(), first_row + rows,
                                                    [&](int own, int r) { return first_row + Sums::row(own, r); });
}

}  // namespace tenon

#define TENON_LINEAR(Math, width)                                                    \
  TENON_BOUNDED_KERNEL(dense_linear_##Math##_##width, LayerParams, STAGED_THREADS) { \
    if constexpr (__CUDA_ARCH__ >= 800) tenon::linear_layer<Math, width>(p);         \
  }
TENON_LINEAR(f16, 64)
TENON_LINEAR(f16, 128)
TENON_LINEAR(f32, 64)
TENON_LINEAR(fma32, 64)
