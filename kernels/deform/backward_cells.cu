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
  for_each_item(sample_count(p), [&](int64_t item) {
    int64_t shift = item;
    const uint32_t pixel = take(shift, p.conv.pixels), group = uint32_t(shift) / p.taps, tap = uint32_t(shift) % p.taps;
    const Position at(p.conv, pixel);
    const auto [rows, columns, mask] = Tap<T>(p.conv, at, tap, shift);
    uint32_t next = kOutside;
    if ((rows.inside[0] || rows.inside[1]) && (columns.inside[0] || columns.inside[1])) {
      const uint32_t cell =
          (uint32_t(at.image - p.first_image) * cell_rows(p) + rows.first + 1) * cell_columns(p) + columns.first + 1;
      next = atomicExch(p.heads + cell * p.conv.offset_groups + group, pixel * p.taps.value + tap);
    }
    static_cast<Link*>(p.links)[item] = {next, rows.weights[1], columns.weights[1], mask};
    const uint32_t channels = p.conv.offset_group_channels;
    for (uint32_t c = 0; next == kOutside && p.keeps_samples && c < channels; c += 4)
      four_columns<T>(p, pixel, tap, group * channels + c) = {};
  });
}

template <class T>
TENON_DEVICE void walk_cell(const BackwardParams& p) {
  const uint32_t lane = threadIdx.x & (p.team - 1), group_channels = p.conv.offset_group_channels,
                 pixels = p.conv.pixels;
  int64_t image = (int64_t{blockIdx.x} * BLOCK_THREADS + threadIdx.x) >> (__ffs(p.team) - 1);
  const uint32_t slice = take(image, p.slices), list = image, group = take(image, p.conv.offset_groups);
  const uint32_t x = take(image, cell_columns(p)) - 1, y = take(image, cell_rows(p)) - 1;
  uint32_t sample = image < p.images ? __ldg(p.heads + list) : kEnd;
  if (__all_sync(kAllLanes, sample == kEnd)) return;
  const uint32_t within = (slice * p.team + lane) * 4, channel = group * group_channels + within;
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
    if (inside(k))
      values[k] = *reinterpret_cast<const Vector<T, 4>*>(static_cast<const T*>(p.image_rows) + corner(k) + channel);
  }

  float sums[4][4] = {};
  while (const uint32_t lanes = __ballot_sync(kAllLanes, sample != kEnd)) {
    if (sample == kEnd) continue;
    const uint32_t pixel = sample / p.taps, tap = sample - pixel * p.taps.value,
                   index = (group * p.taps.value + tap) * pixels + pixel;
    const Link link = bit_cast<Link>(load_chunk(static_cast<const Link*>(p.links) + index));
    Vector<T, 4>& column = four_columns<T>(p, pixel, tap, channel);
    const Vector<T, 4> gradient = used && p.has_column_gradient ? column : Vector<T, 4>{};
    float samples[4] = {}, products[4] = {};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const float weight = link.mask * (k / 2 ? link.down : 1 - link.down) * (k % 2 ? link.across : 1 - link.across);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        samples[i] += weight * widen(values[k].at[i]), sums[k][i] += weight * widen(gradient.at[i]);
        products[k] += widen(gradient.at[i]) * widen(values[k].at[i]);
      }
    }
    if (used && p.keeps_samples) column = narrow_all<T, 4>(samples, 1);
    const auto slopes = team_slopes(p, products, link.down, link.across, lanes);
    if (lane == 0 && p.slopes)
      static_cast<Vector<float, 4>*>(p.slopes)[size_t{slice} * sample_count(p) + index] = slopes;
    sample = link.next;
  }
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    if (p.sums && inside(k)) add_four(p, corner(k), channel, sums[k]);
  }
}

// Stores the gradients of the offset and the mask, and empties the lists for the next pixels.
template <class T>
TENON_DEVICE void unlink_samples(const BackwardParams& p) {
  for_each_item(p.slopes ? sample_count(p) : 0, [&](int64_t item) {
    const Link link = static_cast<const Link*>(p.links)[item];
    Vector<float, 4> slopes = {};
    for (size_t slice = 0; link.next != kOutside && slice < p.slices; ++slice) {
      const auto part = static_cast<const Vector<float, 4>*>(p.slopes)[slice * sample_count(p) + item];
#pragma unroll
      for (int i = 0; i < 3; ++i) slopes.at[i] += part.at[i];
    }
    const Position at(p.conv, take(item, p.conv.pixels));
    store_slopes<T>(p, at, item, link.mask, slopes);
  });
  for_each_item(p.lists, [&](int64_t list) { p.heads[list] = kEnd; });
}

}  // namespace tenon

#define TENON_CELLS(T)                                                                       \
  TENON_KERNEL(deform_link_samples_##T, BackwardParams) { tenon::link_samples<T>(p); }       \
  TENON_RESIDENT_KERNEL(deform_walk_cell_##T, BackwardParams, 3) { tenon::walk_cell<T>(p); } \
  TENON_KERNEL(deform_unlink_samples_##T, BackwardParams) { tenon::unlink_samples<T>(p); }
TENON_CELLS(f16)
TENON_CELLS(bf16)
TENON_CELLS(f32)
