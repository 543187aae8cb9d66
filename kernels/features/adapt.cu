// LightGlue's early exit and pruning, without the host. Every layer is always launched, but on the counts in
// `Progress`, which fall as points are dropped and are zero once a layer has been the last.
#include "common/scan.cuh"
#include "features_params.h"

namespace tenon {

constexpr uint8_t kUnsure = 1, kKept = 2;

// Calls `body(row, lane)` with a warp for each active point.
template <class Body>
TENON_DEVICE void for_each_point(const AdaptParams& p, Body body) {
  for_each_item(32 * p.progress->active[blockIdx.y],
                [&](int64_t item) { body(blockIdx.y * p.capacity + item / 32, item % 32); });
}

template <class T>
TENON_DEVICE void judge(const AdaptParams& p) {
  for_each_point(p, [&](int64_t row, uint32_t lane) {
    const auto logit = [&](const Classifier& classifier) {
      float sum = 0;
      for (uint32_t c = lane; c < p.width; c += 32)
        sum += classifier.weights[c] * widen(*element<T>(p.states, row * p.states.strides[0] + c));
      return warp_sum(sum) + *classifier.bias;
    };
    const auto sigmoid = [](float x) { return 1 / (1 + expf(-x)); };
    const float matchability = logit(p.matchability),
                confidence = p.confidence.weights ? sigmoid(logit(p.confidence)) : INFINITY;
    if (lane > 0) return;
    // NaN stays, to be reported.
    const bool is_kept = !(sigmoid(matchability) <= p.least_matchability) || confidence <= p.bar;
    p.logits[row] = matchability, p.marks[row] = (confidence < p.bar ? kUnsure : 0) | (is_kept ? kKept : 0);
  });
}

// Moves a side's kept points to the front, in order, and returns their number.
TENON_DEVICE uint32_t prune(const AdaptParams& p, uint32_t side, uint32_t count) {
  const uint32_t start = side * p.capacity;
  uint32_t kept = 0;
  for (uint32_t first = 0; first < count; first += BLOCK_THREADS) {
    const uint32_t point = first + threadIdx.x;
    const bool stays = point < count && p.marks[start + point] & kKept;
    const int32_t origin = stays ? p.origins[start + point] : 0;
    // The block meets in there, so every origin has been read.
    const Scanned places = block_scan(stays);
    if (stays)
      p.origins[start + kept + places.before] = origin, p.sources[start + kept + places.before] = start + point;
    kept += places.total;
    __syncthreads();
  }
  return kept;
}

}  // namespace tenon

#define TENON_JUDGE(T) \
  TENON_KERNEL(features_judge_##T, AdaptParams) { tenon::judge<T>(p); }
TENON_JUDGE(f16)
TENON_JUDGE(f32)

// One block says whether this layer is the last, and if not, which points go on.
TENON_KERNEL(features_decide, AdaptParams) {
  using namespace tenon;
  Progress& progress = *p.progress;
  const uint32_t counts[2] = {uint32_t(progress.active[0]), uint32_t(progress.active[1])};
  uint32_t own_unsure = 0;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    for (uint32_t point = threadIdx.x; point < counts[side]; point += BLOCK_THREADS)
      own_unsure += p.marks[side * p.capacity + point] & kUnsure;
  }
  const uint32_t unsure = block_scan(own_unsure).total;
  __syncthreads();
  const bool stops = p.is_last || (p.confidence.weights && 1 - float(unsure) / progress.points > p.depth_confidence);
  uint32_t kept[2];
#pragma unroll
  for (int side = 0; side < 2; ++side) kept[side] = stops ? 0 : p.sources ? prune(p, side, counts[side]) : counts[side];
  if (threadIdx.x > 0) return;
  if (counts[0] > 0) progress.layers = p.layer + 1;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    progress.active[side] = kept[1 - side] > 0 ? kept[side] : 0;
    progress.finishing[side] = stops ? counts[side] : 0;
    progress.finished[side] += progress.finishing[side];
  }
}

// Copies the kept points' states to their new rows.
TENON_KERNEL(features_gather, AdaptParams) {
  using namespace tenon;
  const uint32_t bytes = p.states.float32 ? 4 : 2;
  for_each_point(p, [&](int64_t row, uint32_t lane) {
    const auto chunks = [&](const Strided& rows, int64_t at) {
      return static_cast<Chunk*>(rows.data) + at * rows.strides[0] * bytes / CHUNK_BYTES;
    };
    for (uint32_t c = lane; c < p.width * bytes / CHUNK_BYTES; c += 32)
      chunks(p.next_states, row)[c] = chunks(p.states, p.sources[row])[c];
  });
}
