// Spreads the samples' gradient cell by cell. A team of lanes walks one cell's list for one slice of the
// channels. It loads the corners once and adds to them once, rather than once for each sample.
#include "cell_lists.cuh"

namespace tenon {

// Lane i of a team of 8 or 16 gets the sum of the team's slopes[i % 4], in fewer steps than all three would take.
TENON_DEVICE float share_of_team(const BackwardParams& p, const Vector<float, 4>& slopes) {
  const auto halved = [](float low, float high, uint32_t bit) {
    return (threadIdx.x & bit ? high : low) + __shfl_xor_sync(kAllLanes, threadIdx.x & bit ? low : high, bit);
  };
  float sum = halved(halved(slopes.at[0], slopes.at[1], 1), halved(slopes.at[2], 0, 1), 2);
  sum += __shfl_xor_sync(kAllLanes, sum, 4);
  const float other_eight = __shfl_xor_sync(kAllLanes, sum, 8);
  return p.spread.team > 8 ? sum + other_eight : sum;
}

// Samples mostly land near their own pixel, so each block has L2 fetch the columns there, in order.
template <class T>
TENON_DEVICE void prefetch_columns(const BackwardParams& p) {
  constexpr uint32_t kLine = 128;
  const uint32_t lines = uint32_t(p.conv.pixels) * p.channels * p.taps.value / (kLine / sizeof(T)),
                 share = lines / gridDim.x + 1;
  const uint32_t passed = blockIdx.x * share;
  for (uint32_t i = passed + threadIdx.x; i < min(passed + share, lines); i += BLOCK_THREADS)
    prefetch_to_l2(static_cast<const char*>(p.conv.columns) + size_t{lines - 1 - i} * kLine);
}

template <class T>
TENON_DEVICE void walk_cell(const BackwardParams& p) {
  const uint32_t lane = threadIdx.x & (p.spread.team - 1), group_channels = p.conv.offset_group_channels,
                 pixels = p.conv.pixels;
  // Backwards, since the product's last columns are still in L2.
  int64_t image = (int64_t{gridDim.x - 1 - blockIdx.x} * BLOCK_THREADS + threadIdx.x) >> (__ffs(p.spread.team) - 1);
  const uint32_t slice = take(image, p.spread.slices), list = image, group = take(image, p.conv.offset_groups);
  const uint32_t x = take(image, cell_columns(p)) - 1, y = take(image, cell_rows(p)) - 1;
  const uint32_t sample = image < p.images ? __ldg(p.spread.heads + list) : kEnd;
  prefetch_columns<T>(p);
  if (__all_sync(kAllLanes, sample == kEnd)) return;
  const uint32_t within = (slice * p.spread.team + lane) * 4, channel = group * group_channels + within;
  const bool used = sample != kEnd && within < group_channels;
  const auto corner = [&](int k) {
    return ((image * p.conv.input_size[0] + int32_t(y + k / 2)) * p.conv.input_size[1] + int32_t(x + k % 2)) *
           p.channels;
  };
  const auto inside = [&](int k) {
    return used && y + k / 2 < p.conv.input_size[0] && x + k % 2 < p.conv.input_size[1];
  };
  Vector<T, 4> values[4] = {};
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    if (inside(k)) values[k] = load_four(static_cast<const T*>(p.image_rows) + corner(k) + channel);
  }

  struct Visit {
    uint32_t link_index;  // kEnd past the list's end
    Vector<T, 4>* column;
    CellLink link;
    Vector<T, 4> gradient;
  };
  const auto fetch = [&](uint32_t sample) {
    Visit visit{kEnd, nullptr, {kEnd}, {}};
    if (sample == kEnd) return visit;
    const uint32_t pixel = sample / p.taps, tap = sample - pixel * p.taps.value;
    visit.link_index = (group * p.taps.value + tap) * pixels + pixel,
    visit.column = &four_columns<T>(p, pixel, tap, channel);
    visit.link = bit_cast<CellLink>(load_chunk(static_cast<const CellLink*>(p.spread.links) + visit.link_index));
    if (used && p.has_column_gradient) visit.gradient = *visit.column;
    return visit;
  };
  float* const slopes = static_cast<float*>(p.spread.slopes) + size_t{slice} * sample_count(p) * 4 + lane;
  const float sample_factor = sample_scale<T>(p).apply;
  float sums[4][4] = {};
  for (Visit next = fetch(sample); __any_sync(kAllLanes, next.link_index != kEnd);) {
    const auto [link_index, column, link, gradient] = next;
    next = fetch(link.next);
    const PerCorner weights = corner_weights(link.down, link.across, link.mask * sample_factor);
    add_to_corners(sums, gradient, weights);
    if (used && link_index != kEnd && p.keeps_samples) *column = blend_four(values, weights);
    const float slope = share_of_team(p, slopes_of(corner_products(values, gradient), link.down, link.across));
    if (lane < 4 && link_index != kEnd && p.spread.slopes) slopes[size_t{link_index} * 4] = slope;
  }
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    if (p.sums && inside(k)) add_four(p, static_cast<float*>(p.sums) + corner(k), channel, sums[k]);
  }
}

}  // namespace tenon

#define TENON_CELLS(T) \
  TENON_RESIDENT_KERNEL(deform_walk_cell_##T, BackwardParams, 3) { tenon::walk_cell<T>(p); }
TENON_CELLS(f16)
TENON_CELLS(bf16)
TENON_CELLS(f32)
