// Copies both sides into the type of the computation, padded with zeros. Cosine rows get unit length, and Hamming
// bytes go four to a word. A block takes PACK_ROWS rows: a warp reads along rows, and shared memory turns them.
//
// For the tensor cores, the same pass also makes the row-major copy, the weights and the rows' squared lengths.
#include "batch.cuh"
#include "common/weight_pack.cuh"

namespace tenon {

constexpr int kPackColumns = 128, kWarpRows = PACK_ROWS / (BLOCK_THREADS / 32);

__device__ __noinline__ double row_length(const PackParams& p, const AnyFloats& source, int64_t start) {
  double largest = 0, squares = 0;
  const auto at = [&](uint32_t column) { return load_real<double>(source, start + column * source.strides[1]); };
  for (uint32_t column = threadIdx.x % 32; column < p.source_width; column += 32)
    largest = larger(largest, fabs(at(column)));
  largest = across_warp(largest, [](double a, double b) { return larger(a, b); });
  if (largest == 0) return 0;
  for (uint32_t column = threadIdx.x % 32; column < p.source_width; column += 32)
    squares += at(column) / largest * (at(column) / largest);
  return largest * sqrt(warp_sum(squares));
}

// Out of line, so that the plain copy stays short.
template <class Real>
__device__ __noinline__ Real converted(const PackParams& p, const AnyFloats& source, int64_t start, uint32_t column,
                                       double length) {
  const int64_t stride = source.strides[1];
  if (p.metric == METRIC_HAMMING) {
    uint32_t bits = 0;
    for (uint32_t byte = 4 * column; byte < min(4 * column + 4, p.source_width); ++byte) {
      bits = bits << 8 | static_cast<const uint8_t*>(source.data)[start + byte * stride];
    }
    return __uint_as_float(bits);
  }
  const double value = load_real<double>(source, start + column * stride);
  return length == 0 ? value : value / length;
}

// The staged rows are one patch of a tile of weights; see common/tile.cuh.
template <class Math>
TENON_DEVICE void store_patch(const Side& side, size_t first_row, uint32_t first,
                              const float (&staged)[PACK_ROWS][kPackColumns + 1]) {
  static_assert(PACK_ROWS == PATCH_COLUMNS);
  constexpr uint32_t kStepWords = STEP_CHUNKS * 4;
  const uint32_t lane = threadIdx.x % 32;
  Chunk* tile = static_cast<Chunk*>(side.weights) +
                (first_row / PAIR_TILE * side.pitch + first) / kStepWords * kStepChunks<Math, PAIR_TILE> +
                first_row % PAIR_TILE + lane;
  for (uint32_t item = threadIdx.x / 32; item < min(kPackColumns, side.pitch - first) / 4; item += BLOCK_THREADS / 32) {
    const float* words = &staged[channel_of_column(lane)][item / 4 * kStepWords + item % 4];
    store_weights<Math>(tile + item / 4 * kStepChunks<Math, PAIR_TILE> + item % 4 * PAIR_TILE, STEP_CHUNKS * PAIR_TILE,
                        bit_cast<Chunk>(Four<float>{{words[0], words[4], words[8], words[12]}}));
  }
}

// NaN where a product could leave float32's range, which sends every pair of the row to the direct computation.
TENON_DEVICE float trusted_square(const PackParams& p, double square) {
  if (square != 0 && !(square > 0x1p-60 && square < 0x1p100)) return NAN;
  return p.metric == METRIC_COSINE ? 1 : square;
}

template <class Real>
TENON_DEVICE void pack_rows(const PackParams& p, int which, int64_t block) {
  __shared__ Real staged[PACK_ROWS][kPackColumns + 1];
  const Side& side = p.sides[which];
  const AnyFloats& source = p.sources[which].values;
  int64_t entry = block;
  const uint32_t first_row = take(entry, side.padded_rows / PACK_ROWS) * PACK_ROWS, count = rows_of(side, entry);
  const uint32_t warp = threadIdx.x / 32, lane = threadIdx.x % 32, own_row = first_row + warp * kWarpRows;
  const int64_t start = Offsets(p.sources[which].axes, entry).at[0] + own_row * source.strides[0];
  Real* packed = static_cast<Real*>(side.packed) + entry * side.padded_rows * side.width;

  double lengths[kWarpRows] = {};
#pragma unroll
  for (int r = 0; r < kWarpRows && p.metric == METRIC_COSINE; ++r) {
    if (own_row + r < count) lengths[r] = row_length(p, source, start + r * source.strides[0]);
    if (lane == 0) side.lengths[entry * side.padded_rows + own_row + r] = lengths[r];
  }

  const bool as_is = source.bytes == sizeof(Real) && p.metric != METRIC_COSINE;
  const size_t all_rows_before = entry * side.padded_rows;
  double squares[kWarpRows] = {};
  bool extreme = false;
  for (uint32_t first = 0; first < side.width; first += kPackColumns) {
    const uint32_t columns = min(kPackColumns, side.width - first);
    Real values[kWarpRows][kPackColumns / 32] = {};
#pragma unroll
    for (int i = 0; i < kWarpRows * kPackColumns / 32; ++i) {
      const uint32_t r = i % kWarpRows, c = i / kWarpRows, column = first + 32 * c + lane;
      if (own_row + r >= count || 32 * c + lane >= columns || column >= p.source_width) continue;
      const int64_t row = start + r * source.strides[0];
      values[r][c] = as_is ? static_cast<const Real*>(source.data)[row + column * source.strides[1]]
                           : converted<Real>(p, source, row, column, lengths[r]);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kWarpRows * kPackColumns / 32; ++i) {
      const int r = i % kWarpRows, column = i / kWarpRows * 32 + lane;
      if (column - lane >= columns) break;
      const Real value = values[r][i / kWarpRows];
      extreme |= value != 0 && !(fabs(value) >= Real(0x1p-38) && fabs(value) < Real(0x1p46));
      staged[warp * kWarpRows + r][column] = value;
      if (side.squares) squares[r] += double(value) * value;
      if (side.straight) side.straight[(all_rows_before + own_row + r) * side.pitch + first + column] = value;
      if (p.row_major && first + column < side.width) packed[size_t{own_row + r} * side.width + first + column] = value;
    }
    __syncthreads();
    for (uint32_t column = warp; !p.row_major && column < columns; column += BLOCK_THREADS / 32) {
      packed[size_t{first + column} * side.padded_rows + first_row + lane] = staged[lane][column];
    }
    if constexpr (kSame<Real, float>) {
      if (side.weights && p.split_weights) store_patch<f32>(side, all_rows_before + first_row, first, staged);
      else if (side.weights) store_patch<tf32>(side, all_rows_before + first_row, first, staged);
    }
  }
#pragma unroll
  for (int r = 0; r < kWarpRows && side.squares; ++r) {
    const float square = trusted_square(p, warp_sum(squares[r]));
    if (lane == 0) side.squares[all_rows_before + own_row + r] = own_row + r < count ? square : INFINITY;
  }
  extreme = __syncthreads_or(extreme);
  if (threadIdx.x == 0) side.extreme[block] = extreme;
}

template <class Real>
TENON_DEVICE void pack(const PackParams& p) {
  const auto blocks = [&](int which) { return p.sources[which].axes.count * (p.sides[which].padded_rows / PACK_ROWS); };
  for (int64_t block = blockIdx.x; block < blocks(0) + blocks(1); block += gridDim.x) {
    pack_rows<Real>(p, block >= blocks(0), block >= blocks(0) ? block - blocks(0) : block);
  }
}

}  // namespace tenon

#define TENON_PACK(Real) \
  TENON_KERNEL(distance_pack_##Real, PackParams) { tenon::pack<Real>(p); }
TENON_PACK(f32)
TENON_PACK(f64)
