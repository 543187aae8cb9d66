// ALIKED's score head after each level's share of its first layer: their sum, three convolutions of 3 x 3, a sigmoid.
//
// A block owns a tile of scores. The layers' values stay in shared memory, as planes of four channels whose margin
// shrinks by a pixel a layer. The weights are parameters, which an instruction reads without a load.
#include "common/fast_math.cuh"
#include "pyramid.cuh"
#include "totals.cuh"

namespace tenon {

template <int kMargin>
struct Plane {
  static constexpr int kWidth = SCORE_TILE_WIDTH + 2 * kMargin, kHeight = SCORE_TILE_HEIGHT + 2 * kMargin;
  Four at[kHeight][kWidth];

  // Calls `body(row, column, y, x)` for each of its pixels; y and x are those of the padded picture.
  template <class Body>
  static TENON_DEVICE void for_each_pixel(const FrameParams& frame, Body body) {
    const uint32_t top = frame.origin[0] + blockIdx.y * SCORE_TILE_HEIGHT - kMargin,
                   left = frame.origin[1] + blockIdx.x * SCORE_TILE_WIDTH - kMargin;
#pragma unroll 1
    for (uint32_t item = threadIdx.x; item < kHeight * kWidth; item += BLOCK_THREADS)
      body(item / kWidth, item % kWidth, top + item / kWidth, left + item % kWidth);
    __syncthreads();
  }
};

TENON_DEVICE bool is_padded_pixel(const FrameParams& frame, uint32_t y, uint32_t x) {
  return y < frame.padded[0] && x < frame.padded[1];
}

TENON_DEVICE Four selu(Four values) {
  apply_selu<4>(values.at);
  return values;
}

// The first layer's channels from 4 * `half` on.
TENON_DEVICE Four sum_of_shares(const PyramidParams& p, uint32_t y, uint32_t x, int half) {
  Four sums = {};
#pragma unroll
  for (int level = 0; level < LEVELS; ++level) {
    const Four share = enlarged<float>(p, level, y, x, 4 * half);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums.at[i] += share.at[i];
  }
  return sums;
}

// The weights are [output][input][tap].
template <int kOutputs, int kPlanes, int kMargin>
TENON_DEVICE Vector<float, kOutputs> convolved(const Plane<kMargin> (&planes)[kPlanes], const float* weights,
                                               uint32_t row, uint32_t column) {
  Vector<float, kOutputs> sums = {};
#pragma unroll
  for (int step = 0; step < 9 * kPlanes; ++step) {
    const int plane = step / 9, tap = step % 9;
    const Four inputs = planes[plane].at[row + tap / 3][column + tap % 3];
#pragma unroll
    for (int i = 0; i < 4 * kOutputs; ++i)
      sums.at[i / 4] += weights[((i / 4 * kPlanes + plane) * 4 + i % 4) * 9 + tap] * inputs.at[i % 4];
  }
  return sums;
}

}  // namespace tenon

TENON_RESIDENT_KERNEL(features_scores, ScoreParams, __CUDA_ARCH__ >= 800 ? 5 : 4) {
  using namespace tenon;
  __shared__ Plane<3> first[2];
  __shared__ Plane<2> second[1];
  auto& third = reinterpret_cast<Plane<1>(&)[1]>(first);
  const FrameParams& frame = p.shares.frame;

  // 1. The hidden layers, which are zero outside the padded picture.
  Plane<3>::for_each_pixel(frame, [&](uint32_t row, uint32_t column, uint32_t y, uint32_t x) {
    if (!is_padded_pixel(frame, y, x)) {
      first[0].at[row][column] = first[1].at[row][column] = {};
      return;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) first[half].at[row][column] = selu(sum_of_shares(p.shares, y, x, half));
  });
  Plane<2>::for_each_pixel(frame, [&](uint32_t row, uint32_t column, uint32_t y, uint32_t x) {
    second[0].at[row][column] = is_padded_pixel(frame, y, x) ? selu(convolved<4>(first, p.first, row, column)) : Four{};
  });
  Plane<1>::for_each_pixel(frame, [&](uint32_t row, uint32_t column, uint32_t y, uint32_t x) {
    third[0].at[row][column] =
        is_padded_pixel(frame, y, x) ? selu(convolved<4>(second, p.second, row, column)) : Four{};
  });

  // 2. The scores of the picture itself, and their sum.
  unsigned long long total = 0;
  Plane<0>::for_each_pixel(frame, [&](uint32_t row, uint32_t column, uint32_t y, uint32_t x) {
    y -= frame.origin[0], x -= frame.origin[1];
    if (y >= frame.size[0] || x >= frame.size[1]) return;
    const float logit = convolved<1>(third, p.last, row, column).at[0];
    if (!isfinite(logit)) p.detection->has_overflowed = 1;
    const float score = p.scores[y * frame.size[1] + x] = isfinite(logit) ? 1 / (1 + expf(-logit)) : 0;
    total += uint32_t(score * SCORE_UNITS + 0.5f);
  });
  add_from_block(reinterpret_cast<unsigned long long*>(&p.detection->total_score), total);
}
