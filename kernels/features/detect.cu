// ALIKED's detector, as in `aliked/cpu/detect.rs`. A block finds the maxima of a tile in shared memory; the other
// kernels have a thread for each pixel, and at the end a warp for each keypoint.
//
// The maxima are counted, and then all pixels are sorted: the chosen ones first, and among them the best first where
// the rule or the limit asks for that. The sort is stable, so ties stay in row-major order.
#include "totals.cuh"

namespace tenon {

constexpr int kRadius = DETECTOR_RADIUS, kSide = 2 * kRadius + 1;
// Less than any score.
constexpr float kNothing = -1;
constexpr uint32_t kOutside = ~0u;

struct Pixel {
  uint32_t at;
  int y, x;
};

TENON_DEVICE uint32_t pixels_of(const DetectParams& p) { return p.frame.size[0] * p.frame.size[1]; }

TENON_DEVICE Pixel pixel_at(const DetectParams& p, uint32_t at) {
  return {at, int(at / p.frame.size[1]), int(at % p.frame.size[1])};
}

// Whether its whole window is in the picture.
TENON_DEVICE bool is_inner(const DetectParams& p, const Pixel& pixel) {
  return min(pixel.y, pixel.x) >= kRadius && pixel.y + kRadius < p.frame.size[0] && pixel.x + kRadius < p.frame.size[1];
}

// Five windows in a row decide a maximum, so a tile needs that much margin.
constexpr int kMargin = 5 * kRadius, kMapSide = MAXIMA_TILE + 2 * kMargin;
using TileMap = float[kMapSide][kMapSide];

// Calls `visit(row, column, the top of its window)` up to kOwnMargin around the tile. A thread takes a few rows at
// once, whose windows overlap.
template <int kOwnMargin, class Visit>
TENON_DEVICE void for_each_window(const TileMap& map, Visit visit) {
  constexpr int kRows = 4, kOwnSide = MAXIMA_TILE + 2 * kOwnMargin, kFirst = kMargin - kOwnMargin;
  static_assert(kOwnSide % kRows == 0);
  __syncthreads();
  for (uint32_t item = threadIdx.x; item < kOwnSide * kOwnSide / kRows; item += BLOCK_THREADS) {
    const uint32_t row = kFirst + item / kOwnSide * kRows, column = kFirst + item % kOwnSide;
    float of_row[kRows + 2 * kRadius];
#pragma unroll
    for (int i = 0; i < (kRows + 2 * kRadius) * kSide; ++i) {
      const float value = map[row - kRadius + i / kSide][column - kRadius + i % kSide];
      of_row[i / kSide] = i % kSide == 0 ? value : fmaxf(of_row[i / kSide], value);
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float top = of_row[r];
#pragma unroll
      for (int i = 1; i < kSide; ++i) top = fmaxf(top, of_row[r + i]);
      visit(row + r, column, top);
    }
  }
}

TENON_DEVICE bool is_chosen(const DetectParams& p, const Pixel& pixel) {
  const Detection& state = *p.detection;
  const bool keeps_threshold = state.rule.is_top_k || (state.rule.threshold >= 0 && state.has_one_above);
  const float threshold =
      keeps_threshold ? state.rule.threshold : state.total_score / float(SCORE_UNITS) / pixels_of(p);
  return is_inner(p, pixel) && p.maxima[pixel.at] > threshold && p.allowed[pixel.at];
}

// Moves a maximum to the soft maximum of its window, and reads the score there. A lane takes a pixel of the window.
TENON_DEVICE void refine(const DetectParams& p, uint32_t keypoint) {
  constexpr float kTemperature = 0.1f;
  static_assert(kSide * kSide <= 32);
  const Pixel pixel = pixel_at(p, p.order[keypoint]);
  const int lane = threadIdx.x % 32, dy = lane / kSide - kRadius, dx = lane % kSide - kRadius;
  const float value = dy <= kRadius ? p.scores[(pixel.y + dy) * p.frame.size[1] + pixel.x + dx] : 0;
  const float top = across_warp(value, [](float a, float b) { return fmaxf(a, b); });
  const float weight = dy <= kRadius ? expf((value - top) / kTemperature) : 0, total = warp_sum(weight);
  const float down = warp_sum(weight * dy) / total, right = warp_sum(weight * dx) / total;
  const float score = warp_sum(value * fmaxf(1 - fabsf(dx - right), 0) * fmaxf(1 - fabsf(dy - down), 0));
  if (lane > 0) return;
  p.keypoints[2 * keypoint] = pixel.x + right, p.keypoints[2 * keypoint + 1] = pixel.y + down;
  p.keypoint_scores[keypoint] = score;
}

}  // namespace tenon

using namespace tenon;

// Each pixel's score if it is a maximum, and otherwise kNothing.
TENON_KERNEL(features_maxima, DetectParams) {
  __shared__ TileMap scores, maxima, unhidden;
  const auto pixel_of = [&](int row, int column) {
    const uint32_t y = blockIdx.y * MAXIMA_TILE + row - kMargin, x = blockIdx.x * MAXIMA_TILE + column - kMargin;
    return Pixel{y < p.frame.size[0] && x < p.frame.size[1] ? y * p.frame.size[1] + x : kOutside, int(y), int(x)};
  };
#pragma unroll 4
  for (uint32_t item = threadIdx.x; item < kMapSide * kMapSide; item += BLOCK_THREADS) {
    const uint32_t at = pixel_of(item / kMapSide, item % kMapSide).at;
    scores[item / kMapSide][item % kMapSide] = at == kOutside ? kNothing : p.scores[at];
  }

  // 1. Find the maxima, and twice add those among the pixels that none so far hides.
  const auto unhide = [&](int y, int x, float top) { unhidden[y][x] = top == kNothing ? scores[y][x] : kNothing; };
  const auto add = [&](int y, int x, float top) {
    if (unhidden[y][x] == top) maxima[y][x] = fmaxf(maxima[y][x], top);
  };
  for_each_window<4 * kRadius>(scores,
                               [&](int y, int x, float top) { maxima[y][x] = scores[y][x] == top ? top : kNothing; });
  for_each_window<3 * kRadius>(maxima, unhide);
  for_each_window<2 * kRadius>(unhidden, add);
  for_each_window<kRadius>(maxima, unhide);

  // 2. Store the last round.
  const float threshold = p.detection->rule.threshold;
  bool has_one_above = false;
  for_each_window<0>(unhidden, [&](int y, int x, float top) {
    const Pixel pixel = pixel_of(y, x);
    if (pixel.at == kOutside) return;
    add(y, x, top);
    p.maxima[pixel.at] = maxima[y][x];
    has_one_above |= is_inner(p, pixel) && maxima[y][x] > threshold;
  });
  if (__syncthreads_count(has_one_above) > 0 && threadIdx.x == 0) p.detection->has_one_above = 1;
}

TENON_KERNEL(features_count_chosen, DetectParams) {
  uint32_t found = 0;
  for_each_item(pixels_of(p), [&](int64_t at) { found += is_chosen(p, pixel_at(p, at)); });
  add_from_block(&p.detection->found, found);
}

TENON_KERNEL(features_rank_keys, DetectParams) {
  const bool best_first = p.detection->rule.is_top_k || p.detection->found > p.detection->rule.most;
  for_each_item(pixels_of(p), [&](int64_t at) {
    const uint32_t rank = best_first ? __float_as_uint(1) - __float_as_uint(p.scores[at]) : 0;
    p.keys[at] = is_chosen(p, pixel_at(p, at)) ? rank : (1u << RANK_BITS) - 1;
  });
}

TENON_KERNEL(features_refine, DetectParams) {
  const uint32_t count = min(min(p.detection->found, p.detection->rule.most), p.capacity);
  if (blockIdx.x == 0 && threadIdx.x == 0) p.detection->count = count;
  for_each_item(int64_t{32} * count, [&](int64_t item) { refine(p, item / 32); });
}
