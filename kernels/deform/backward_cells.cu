// Spreads the samples' gradient cell by cell. A cell is the square between four pixels. Every sample is linked into
// the list of its cell, and a team of lanes then walks one list for one slice of the channels. It loads the corners
// once and adds to them once, rather than once for each sample.
#include "backward.cuh"

namespace tenon {

constexpr uint32_t kEnd = ~0u, kOutside = ~1u;

// A sample, which its list names as pixel * taps + tap. Links are stored as [offset group][tap][pixel].
struct alignas(16) Link {
  uint32_t next;
  float down, across, mask;
};

TENON_DEVICE uint32_t cell_columns(const BackwardParams& p) { return p.conv.input_size[1] + 1; }
TENON_DEVICE uint32_t cell_rows(const BackwardParams& p) { return p.conv.input_size[0] + 1; }
TENON_DEVICE uint32_t sample_count(const BackwardParams& p) {
  return p.conv.offset_groups * p.weight.taps * p.conv.pixels;
}

template <class T>
TENON_DEVICE void link_samples(const BackwardParams& p) {
  for_each_item((sample_count(p) + 31) / 32 * 32, [&](int64_t item) {
    const bool present = item < sample_count(p);
    int64_t shift = present ? item : 0;
    const uint32_t pixel = take(shift, p.conv.pixels), group = uint32_t(shift) / p.taps, tap = uint32_t(shift) % p.taps;
    const Position at(p.conv, pixel);
    const auto [rows, columns, mask] = Tap<T>(p.conv, at, tap, shift);
    const bool inside = (rows.inside[0] || rows.inside[1]) && (columns.inside[0] || columns.inside[1]);
    uint32_t next = kOutside;
    if (present && inside) {
      const uint32_t cell =
          (uint32_t(at.image - p.first_image) * cell_rows(p) + rows.first + 1) * cell_columns(p) + columns.first + 1;
      next = atomicExch(p.spread.heads + cell * p.conv.offset_groups + group, pixel * p.taps.value + tap);
    }
    // No list leads to a sample that is outside, so the warp zeroes it here.
    const uint32_t channels = p.conv.offset_group_channels;
    for (uint32_t lanes = __ballot_sync(kAllLanes, present && !inside && p.keeps_samples); lanes; lanes &= lanes - 1) {
      const auto of_owner = [&](uint32_t value) { return __shfl_sync(kAllLanes, value, __ffs(lanes) - 1); };
      const uint32_t its_pixel = of_owner(pixel), its_tap = of_owner(tap), first = of_owner(group) * channels;
      for (uint32_t c = threadIdx.x % 32 * 4; c < channels; c += 32 * 4)
        four_columns<T>(p, its_pixel, its_tap, first + c) = {};
    }
    if (present) static_cast<Link*>(p.spread.links)[item] = {next, rows.weights[1], columns.weights[1], mask};
  });
}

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
    asm volatile(
        "prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(p.conv.columns) + size_t{lines - 1 - i} * kLine));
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
    Link link;
    Vector<T, 4> gradient;
  };
  const auto fetch = [&](uint32_t sample) {
    Visit visit{kEnd, nullptr, {kEnd}, {}};
    if (sample == kEnd) return visit;
    const uint32_t pixel = sample / p.taps, tap = sample - pixel * p.taps.value;
    visit.link_index = (group * p.taps.value + tap) * pixels + pixel,
    visit.column = &four_columns<T>(p, pixel, tap, channel);
    visit.link = bit_cast<Link>(load_chunk(static_cast<const Link*>(p.spread.links) + visit.link_index));
    if (used && p.has_column_gradient) visit.gradient = *visit.column;
    return visit;
  };
  float* const slopes = static_cast<float*>(p.spread.slopes) + size_t{slice} * sample_count(p) * 4 + lane;
  float sums[4][4] = {};
  for (Visit next = fetch(sample); __any_sync(kAllLanes, next.link_index != kEnd);) {
    const auto [link_index, column, link, gradient] = next;
    next = fetch(link.next);
    const PerCorner weights = corner_weights(link.down, link.across, link.mask);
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

// Stores the gradients of the offset and the mask, and empties the lists for the next pixels.
template <class T>
TENON_DEVICE void unlink_samples(const BackwardParams& p) {
  for_each_item(p.spread.slopes ? sample_count(p) : 0, [&](int64_t item) {
    const Link link = static_cast<const Link*>(p.spread.links)[item];
    Vector<float, 4> slopes = {};
    for (size_t slice = 0; link.next != kOutside && slice < p.spread.slices; ++slice) {
      const auto part = static_cast<const Vector<float, 4>*>(p.spread.slopes)[slice * sample_count(p) + item];
#pragma unroll
      for (int i = 0; i < 3; ++i) slopes.at[i] += part.at[i];
    }
    const Position at(p.conv, take(item, p.conv.pixels));
    store_slopes<T>(p, at, item, link.mask, slopes);
  });
  for_each_item(p.spread.lists, [&](int64_t list) { p.spread.heads[list] = kEnd; });
}

}  // namespace tenon

#define TENON_CELLS(T)                                                                       \
  TENON_KERNEL(deform_link_samples_##T, BackwardParams) { tenon::link_samples<T>(p); }       \
  TENON_RESIDENT_KERNEL(deform_walk_cell_##T, BackwardParams, 3) { tenon::walk_cell<T>(p); } \
  TENON_KERNEL(deform_unlink_samples_##T, BackwardParams) { tenon::unlink_samples<T>(p); }
TENON_CELLS(f16)
TENON_CELLS(bf16)
TENON_CELLS(f32)
