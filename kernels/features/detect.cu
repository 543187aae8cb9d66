// ALIKED's detector, as in `aliked/cpu/detect.rs`, with a thread for each pixel and at the end for each keypoint.
//
// The maxima are counted, and then all pixels are sorted: the chosen ones first, and among them the best first where
// the rule or the limit asks for that. The sort is stable, so ties stay in row-major order.
#include "common/elements.cuh"
#include "features_params.h"

namespace tenon {

constexpr int kRadius = DETECTOR_RADIUS, kSide = 2 * kRadius + 1;
// Less than any score.
constexpr float kNothing = -1;
// Scores are summed in fixed point, so that their mean does not depend on the order.
constexpr float kScoreUnits = 1 << 26;

struct Pixel {
  uint32_t at;
  int y, x;
};

TENON_DEVICE uint32_t pixels_of(const DetectParams& p) { return p.frame.size[0] * p.frame.size[1]; }

TENON_DEVICE Pixel pixel_at(const DetectParams& p, uint32_t at) {
  return {at, int(at / p.frame.size[1]), int(at % p.frame.size[1])};
}

// Returns the sum of `body` over the warp's pixels, in lane 0.
template <class Body>
TENON_DEVICE uint64_t over_pixels(const DetectParams& p, Body body) {
  uint64_t total = 0;
  for_each_item(pixels_of(p), [&](int64_t item) { total += body(pixel_at(p, item)); });
  total = warp_sum(total);
  return threadIdx.x % 32 == 0 ? total : 0;
}

// Whether its whole window is in the picture.
TENON_DEVICE bool is_inner(const DetectParams& p, const Pixel& pixel) {
  return min(pixel.y, pixel.x) >= kRadius && pixel.y + kRadius < p.frame.size[0] && pixel.x + kRadius < p.frame.size[1];
}

TENON_DEVICE float top_of_window(const DetectParams& p, const float* map, const Pixel& pixel) {
  float top = kNothing;
#pragma unroll
  for (int i = 0; i < kSide * kSide; ++i) {
    const uint32_t y = pixel.y + i / kSide - kRadius, x = pixel.x + i % kSide - kRadius;
    if (y < p.frame.size[0] && x < p.frame.size[1]) top = fmaxf(top, map[y * p.frame.size[1] + x]);
  }
  return top;
}

TENON_DEVICE bool is_chosen(const DetectParams& p, const Pixel& pixel) {
  const Detection& state = *p.detection;
  const bool keeps_threshold = state.rule.is_top_k || (state.rule.threshold >= 0 && state.has_one_above);
  const float threshold = keeps_threshold ? state.rule.threshold : state.total_score / kScoreUnits / pixels_of(p);
  return is_inner(p, pixel) && p.maxima[pixel.at] > threshold && p.allowed[pixel.at];
}

// Moves a maximum to the soft maximum of its window, and reads the score there.
TENON_DEVICE void refine(const DetectParams& p, uint32_t keypoint) {
  constexpr float kTemperature = 0.1f;
  const Pixel pixel = pixel_at(p, p.order[keypoint]);
  const float top = top_of_window(p, p.scores, pixel);
  const auto for_each_neighbour = [&](auto visit) {
    for (int dy = -kRadius; dy <= kRadius; ++dy) {
      for (int dx = -kRadius; dx <= kRadius; ++dx)
        visit(dy, dx, p.scores[(pixel.y + dy) * p.frame.size[1] + pixel.x + dx]);
    }
  };
  float total = 0, down = 0, right = 0, score = 0;
  for_each_neighbour([&](int dy, int dx, float value) {
    const float weight = expf((value - top) / kTemperature);
    total += weight, down += weight * dy, right += weight * dx;
  });
  down /= total, right /= total;
  for_each_neighbour([&](int dy, int dx, float value) {
    score += value * fmaxf(1 - fabsf(dx - right), 0) * fmaxf(1 - fabsf(dy - down), 0);
  });
  p.keypoints[2 * keypoint] = pixel.x + right, p.keypoints[2 * keypoint + 1] = pixel.y + down;
  p.keypoint_scores[keypoint] = score;
}

}  // namespace tenon

using namespace tenon;

TENON_KERNEL(features_scores, DetectParams) {
  const uint64_t total = over_pixels(p, [&](const Pixel& pixel) {
    const size_t padded = size_t{pixel.y + p.frame.origin[0]} * p.frame.padded[1] + pixel.x + p.frame.origin[1];
    const float logit = *element<float>(p.logits, padded * p.logits.strides[0]);
    if (!isfinite(logit)) p.detection->has_overflowed = 1;
    return uint32_t((p.scores[pixel.at] = isfinite(logit) ? 1 / (1 + expf(-logit)) : 0) * kScoreUnits + 0.5f);
  });
  if (total > 0) atomicAdd(reinterpret_cast<unsigned long long*>(&p.detection->total_score), total);
}

// The scores of the pixels that no maximum so far hides.
TENON_KERNEL(features_unhidden, DetectParams) {
  for_each_item(pixels_of(p), [&](int64_t at) {
    p.unhidden[at] = top_of_window(p, p.maxima, pixel_at(p, at)) == kNothing ? p.scores[at] : kNothing;
  });
}

// Adds the maxima among those. The first round takes all scores, and has no earlier maxima.
TENON_KERNEL(features_maxima, DetectParams) {
  for_each_item(pixels_of(p), [&](int64_t at) {
    const Pixel pixel = pixel_at(p, at);
    const float score = p.unhidden[at], old = p.unhidden == p.scores ? kNothing : p.maxima[at];
    const bool is_maximum = score == top_of_window(p, p.unhidden, pixel);
    p.maxima[at] = is_maximum ? fmaxf(old, score) : old;
    if (is_maximum && is_inner(p, pixel) && score > p.detection->rule.threshold) p.detection->has_one_above = 1;
  });
}

TENON_KERNEL(features_count_chosen, DetectParams) {
  const uint32_t found = over_pixels(p, [&](const Pixel& pixel) { return is_chosen(p, pixel); });
  if (found > 0) atomicAdd(&p.detection->found, found);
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
  for_each_item(count, [&](int64_t keypoint) { refine(p, keypoint); });
}
