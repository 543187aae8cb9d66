// The partial sums of weight_gradient.cu on warpgroups, for float32 rows of whole chunks without a table, and tiles of
// TILE_ROWS a side. It is the product of tile.cuh turned round: the input's channels are its rows, and the outputs its
// columns. Word w of lane t in a step is that step's row 4w + t.
#include <type_traits>

#include "product.cuh"
#include "weight_pack.cuh"

// The plan chooses these only on Hopper.
#if __CUDA_ARCH__ == 900
namespace tenon {

constexpr uint32_t kSide = TILE_ROWS, kStageRows = STAGE_STEPS * 16;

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

  // Not through the read-only path, whose loads the compiler would move in front of a fence.
  TENON_DEVICE Vector<uint32_t, N> load(int row) const {
    using Words = typename std::conditional<N == 4, uint4, uint2>::type;
    if (row >= left_) return {};
    return bit_cast<Vector<uint32_t, N>>(__ldcg(reinterpret_cast<const Words*>(at(row))));
  }

  TENON_DEVICE void prefetch(int row) const {
    if (row < left_) prefetch_to_l2(at(row));
  }

  TENON_DEVICE void next_stage() { next_ = at(kStageRows), left_ -= kStageRows; }

 private:
  TENON_DEVICE const float* at(uint32_t row) const {
    return reinterpret_cast<const float*>(reinterpret_cast<const char*>(next_) + uint64_t{row} * row_bytes_);
  }
  const uint32_t row_bytes_;
  const float* next_;
  int left_;
};

// The stages' outputs in shared memory. Every warp writes its part of a stage before it multiplies the one before, so
// the warpgroups may drift a stage apart, and a slot is free by the time that its turn comes again.
template <int kChunks>
struct OutputRing {
  static constexpr uint32_t kSlots = HOPPER_PIPE_SLOTS;
  static_assert(kSlots >= 4);

  static TENON_DEVICE void start() {
    if (threadIdx.x < kSlots) barrier_init(filled(threadIdx.x), BLOCK_THREADS / 32);
    __syncthreads();
  }

  static TENON_DEVICE Chunk* slot(uint32_t stage) {
    return dynamic_shared() + PIPE_HEADER_BYTES / CHUNK_BYTES + stage % kSlots * kChunks;
  }

  // The fence also waits for this thread's loads, so none should be on its way.
  static TENON_DEVICE void publish(uint32_t stage) {
    fence_async_proxy();
    __syncwarp();
    barrier_arrive(filled(stage));
  }

  static TENON_DEVICE const Chunk* acquire(uint32_t stage) {
    barrier_wait(filled(stage), stage / kSlots % 2);
    return slot(stage);
  }

  static TENON_DEVICE uint32_t filled(uint32_t stage) { return shared_address(dynamic_shared()) + stage % kSlots * 8; }
};

// Only the first kOutputs of a tile's outputs exist.
template <class Math, int kOutputs>
TENON_DEVICE void wide_weight_gradient(const OuterParams& p) {
  constexpr int kChunks = kStepChunks<Math, kOutputs>, kLaneOutputs = kOutputs / 32;
  // Float32 with all the outputs has one block to a multiprocessor, so no other covers its waits for memory.
  constexpr bool kAlone = kSame<Math, f32> && kOutputs == kSide;
  using Ring = OutputRing<STAGE_STEPS * kChunks>;
  int64_t split = blockIdx.x;
  const uint32_t across = take(split, p.sides[1].tiles), down = take(split, p.sides[0].tiles),
                 band = take(split, p.bands);
  const uint32_t first = p.sides[0].rows * split / p.splits, end = p.sides[0].rows * (split + 1) / p.splits;
  const uint32_t warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  SideReader<2> inputs(p.sides[1], band, across * kSide + first_tile_row(), first + quad_lane(), end);
  SideReader<kLaneOutputs> outputs(p.sides[0], band, down * kSide + kLaneOutputs * lane, first + 4 * warp, end);

  Chunk next_inputs[STAGE_STEPS][2];
  Vector<uint32_t, kLaneOutputs> next_outputs[4];
  const auto fetch_inputs = [&] {
#pragma unroll
    for (int i = 0; i < 4 * STAGE_STEPS; ++i) {
      const auto pair = inputs.load(4 * i);
      next_inputs[i / 4][0].at[i % 4] = pair.at[0], next_inputs[i / 4][1].at[i % 4] = pair.at[1];
    }
    if (kAlone) inputs.prefetch(3 * kStageRows + lane / 4 * 4);
    inputs.next_stage();
  };
  const auto fetch_outputs = [&] {
#pragma unroll
    for (int t = 0; t < 4; ++t) next_outputs[t] = outputs.load(t);
    if (kAlone) outputs.prefetch(2 * kStageRows + lane % 4);
    outputs.next_stage();
  };
  // A warp stages one word of one step. Lane i's output e goes to column 32e + i.
  const auto stage_outputs = [&](uint32_t stage) {
#pragma unroll
    for (int e = 0; e < kLaneOutputs; ++e) {
      const Chunk words{{next_outputs[0].at[e], next_outputs[1].at[e], next_outputs[2].at[e], next_outputs[3].at[e]}};
      store_weights<Math>(Ring::slot(stage) + warp / 4 * kChunks + warp % 4 * kOutputs + 32 * e + lane,
                          STEP_CHUNKS * kOutputs, words);
    }
    Ring::publish(stage);
    fetch_outputs();
  };

  Product<Math, kOutputs, STAGE_STEPS> product;
  fetch_outputs(), fetch_inputs();
  Ring::start();
  stage_outputs(0);
#pragma unroll 1
  for (uint32_t stage = 0; stage * kStageRows < end - first; ++stage) {
    product.take(next_inputs);
    stage_outputs(stage + 1), fetch_inputs();
    product.start(Ring::acquire(stage));
    product.wait();
  }

  auto& sums = product.totals();
  float* const tile = static_cast<float*>(p.partial) + size_t{blockIdx.x} * kSide * kSide + first_tile_row();
  const auto each = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kOutputs / 4; ++i) {
      const uint32_t column = i / 2 * 8 + i % 2, output = (column % 32 + 2 * quad_lane()) * kLaneOutputs + column / 32;
      visit(*reinterpret_cast<float2*>(tile + output * kSide), sums[sum_index(0, i)], sums[sum_index(1, i)]);
    }
  };
  if (p.accumulate) each([](float2 before, float& x, float& y) { x += before.x, y += before.y; });
  each([](float2& target, float x, float y) { target = {x, y}; });
}

}  // namespace tenon
#define TENON_WIDE_BODY(Math, outputs) tenon::wide_weight_gradient<Math, outputs>(p);
#else
#define TENON_WIDE_BODY(Math, outputs)
#endif

#define TENON_WIDE(Math, outputs, blocks) \
  TENON_RESIDENT_KERNEL(wide_weight_gradient_##Math##_##outputs, OuterParams, blocks) { TENON_WIDE_BODY(Math, outputs) }
TENON_WIDE(tf32, 128, 2)
TENON_WIDE(f32, 64, 2)
TENON_WIDE(f32, 128, 1)
