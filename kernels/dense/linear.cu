// A linear layer of many rows, from sm_80 on. A block owns TILE_ROWS rows by kWidth outputs, and both operands pass
// through a ring of the stages of common/stage.cuh.
#include "common/staged_product.cuh"
#include "finish.cuh"

namespace tenon {

template <class T, int kWidth>
class LinearSource {
 public:
  static constexpr int kUnrolledFills = 1;

  TENON_DEVICE LinearSource(const LayerParams& p, uint32_t first_row, int rows, uint32_t first_output)
      : chunks_(p.tap_chunks.value),
        row_bytes_(p.input.pitch * sizeof(T)),
        rows_(reinterpret_cast<const Chunk*>(row_of<T>(p.input, first_row + copied_line()))),
        weights_(static_cast<const Chunk*>(p.weights) + size_t{first_output + output_of(copied_line())} * chunks_),
        rows_left_(rows - copied_line()),
        outputs_left_(p.outputs - first_output - output_of(copied_line())) {}

  TENON_DEVICE uint32_t stages() const { return (chunks_ + kStageChunks - 1) / kStageChunks; }
  TENON_DEVICE uint32_t strips(int) const { return ~0u; }

  TENON_DEVICE void fill(uint32_t target) {
    const uint32_t chunk = position_ + copied_chunk();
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
    position_ += kStageChunks;
  }

 private:
  // It adds up: that of a thread's first line, and that of a multiple of kLinesAtOnce.
  static TENON_DEVICE uint32_t output_of(uint32_t column) { return channel_of_column(column, kRunOf<kWidth>); }

  const uint32_t chunks_, row_bytes_;
  const Chunk *const rows_, *const weights_;
  // From this thread's first on.
  const int rows_left_, outputs_left_;
  uint32_t position_ = 0;
};

template <class Math, int kWidth>
TENON_DEVICE void linear_layer(const LayerParams& p) {
  using T = Element<Math>;
  const uint32_t first_row = blockIdx.x * TILE_ROWS, first_output = blockIdx.y * kWidth;
  const int rows = rows_from(p.input, first_row);
  if (rows <= 0) return;
  StageRing<kWidth, LINEAR_RING_BYTES / kStageBytes<kWidth>, LinearSource<T, kWidth>> pipe(
      {p, first_row, rows, first_output});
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
