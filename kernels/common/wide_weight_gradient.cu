// The partial sums of weight_gradient.cu on warpgroups, for float32 rows of whole chunks without a table, and tiles of
// TILE_ROWS a side. It is the product of tile.cuh turned round: the input's channels are its rows, and the outputs its
// columns. Word w of lane t in a step is that step's row 4w + t.
#include "product.cuh"
#include "weight_pack.cuh"

namespace tenon {

enum : uint32_t { kSide = TILE_ROWS, kStageRows = STAGE_STEPS * 16 };

// N adjacent channels of one side, in the rows of one split.
template <int N>
class SideReader {
 public:
  TENON_DEVICE SideReader(const OuterSide& side, uint32_t band, uint32_t within, uint32_t first_row, uint32_t end_row)
      : row_bytes_(side.values.strides[0] * sizeof(float)) {
    const uint32_t channel = band * side.span + within;
    next_ = advanced(element<float>(side.values, channel), first_row, row_bytes_);
    left_ = within < side.span && channel < side.channels ? int(end_row - first_row) : 0;
  }

  TENON_DEVICE Vector<uint32_t, N> load(int row) const {
    if (row >= left_) return {};
    if constexpr (N == 4) return load_chunk(advanced(next_, row, row_bytes_));
    else return bit_cast<Vector<uint32_t, 2>>(__ldg(reinterpret_cast<const uint2*>(advanced(next_, row, row_bytes_))));
  }

  TENON_DEVICE void next_stage() { next_ = advanced(next_, kStageRows, row_bytes_), left_ -= kStageRows; }

 private:
  const uint32_t row_bytes_;
  const float* next_;
  int left_;
};

template <class Math>
TENON_DEVICE void wide_weight_gradient(const OuterParams& p) {
  constexpr int kChunks = kStepChunks<Math, kSide>;
  int64_t split = blockIdx.x;
  const uint32_t across = take(split, p.sides[1].tiles), down = take(split, p.sides[0].tiles),
                 band = take(split, p.bands);
  const uint32_t first = p.sides[0].rows * split / p.splits, end = p.sides[0].rows * (split + 1) / p.splits;
  const uint32_t warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  SideReader<2> inputs(p.sides[1], band, across * kSide + first_tile_row(), first + quad_lane(), end);
  SideReader<4> outputs(p.sides[0], band, down * kSide + 4 * lane, first + 4 * warp, end);

  Chunk next_inputs[STAGE_STEPS][2], next_outputs[4];
  const auto fetch_inputs = [&] {
#pragma unroll
    for (int i = 0; i < 4 * STAGE_STEPS; ++i) {
      const auto pair = inputs.load(4 * i);
      next_inputs[i / 4][0].at[i % 4] = pair.at[0], next_inputs[i / 4][1].at[i % 4] = pair.at[1];
    }
    inputs.next_stage();
  };
  const auto fetch_outputs = [&] {
#pragma unroll
    for (int t = 0; t < 4; ++t) next_outputs[t] = outputs.load(t);
    outputs.next_stage();
  };
  // A warp stages one word of one step. Output 4i + e goes to column 32e + i.
  const auto slot = [](uint32_t stage) { return dynamic_shared() + stage % 2 * STAGE_STEPS * kChunks; };
  const auto stage_outputs = [&](uint32_t stage) {
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const Chunk words{{next_outputs[0].at[e], next_outputs[1].at[e], next_outputs[2].at[e], next_outputs[3].at[e]}};
      store_weights<Math>(slot(stage) + warp / 4 * kChunks + warp % 4 * kSide + 32 * e + lane, STEP_CHUNKS * kSide,
                          words);
    }
#ifdef TENON_HOPPER
    fence_async_proxy();
#endif
    fetch_outputs();
  };

  // With one block to a multiprocessor, there are registers for both sides to be on their way.
  constexpr bool kRoomy = kSame<Math, f32>;
  Product<Math, kSide, STAGE_STEPS> product;
  fetch_outputs(), fetch_inputs();
  stage_outputs(0);
#pragma unroll 1
  for (uint32_t stage = 0; stage * kStageRows < end - first; ++stage) {
    product.take(next_inputs);
    if (kRoomy) fetch_inputs();
    __syncthreads();
    product.start(slot(stage));
    stage_outputs(stage + 1);
    if (!kRoomy) fetch_inputs();
    product.wait();
  }

  const auto& sums = product.totals();
  float* const tile = static_cast<float*>(p.partial) + size_t{blockIdx.x} * kSide * kSide + first_tile_row();
#pragma unroll
  for (int i = 0; i < kSide / 4; ++i) {
    const uint32_t column = i / 2 * 8 + i % 2, output = (column % 32 + 2 * quad_lane()) * 4 + column / 32;
    float2* const target = reinterpret_cast<float2*>(tile + output * kSide);
    const float2 before = p.accumulate ? *target : float2{};
    *target = {before.x + sums[sum_index(0, i)], before.y + sums[sum_index(1, i)]};
  }
}

}  // namespace tenon

// The plan does not choose these before sm_90.
#define TENON_WIDE(Math, blocks)                                              \
  TENON_RESIDENT_KERNEL(wide_weight_gradient_##Math, OuterParams, blocks) {   \
    if constexpr (__CUDA_ARCH__ >= 900) tenon::wide_weight_gradient<Math>(p); \
  }
TENON_WIDE(tf32, 2)
TENON_WIDE(f32, 1)
