// A cell is the square between four pixels. Every sample is linked into the list of its cell, for backward_cells.cu.
#pragma once

#include "backward.cuh"

namespace tenon {

template <class T>
constexpr bool kHasCells = kSame<Sum<T>, float>;

constexpr uint32_t kOutside = kEnd - 1;

// A list names a sample as pixel * taps + tap. Links are stored as [offset group][tap][pixel].
using CellLink = Link<float>;

TENON_DEVICE uint32_t cell_columns(const BackwardParams& p) { return p.conv.input_size[1] + 1; }
TENON_DEVICE uint32_t cell_rows(const BackwardParams& p) { return p.conv.input_size[0] + 1; }
TENON_DEVICE uint32_t sample_count(const BackwardParams& p) {
  return p.conv.offset_groups * p.weight.taps * p.conv.pixels;
}

template <class T>
TENON_DEVICE void link_samples(const BackwardParams& p, Blocks blocks) {
  for_each_item(blocks, sample_count(p), [&](int64_t item) {
    int64_t shift = item;
    const uint32_t pixel = take(shift, p.conv.pixels), group = uint32_t(shift) / p.taps, tap = uint32_t(shift) % p.taps;
    const Position at(p.conv, pixel);
    const auto [rows, columns, mask] = Tap<T>(p.conv, at, tap, shift);
    const bool inside = (rows.inside[0] || rows.inside[1]) && (columns.inside[0] || columns.inside[1]);
    uint32_t next = kOutside;
    if (inside) {
      const uint32_t cell =
          (uint32_t(at.image - p.first_image) * cell_rows(p) + rows.first + 1) * cell_columns(p) + columns.first + 1;
      next = atomicExch(p.spread.heads + cell * p.conv.offset_groups + group, pixel * p.taps.value + tap);
    }
    static_cast<CellLink*>(p.spread.links)[item] = {next, rows.weights[1], columns.weights[1], mask};
  });
}

TENON_DEVICE void empty_lists(const BackwardParams& p, Blocks blocks) {
  for_each_item(blocks, p.spread.lists, [&](int64_t list) { p.spread.heads[list] = kEnd; });
}

// No list leads to a sample that is outside, so the warp zeroes those of its lanes.
template <class T>
TENON_DEVICE void zero_outside(const BackwardParams& p, bool outside, uint32_t pixel, uint32_t shift) {
  const uint32_t channels = p.conv.offset_group_channels;
  for (uint32_t lanes = __ballot_sync(kAllLanes, outside); lanes; lanes &= lanes - 1) {
    const auto of_owner = [&](uint32_t value) { return __shfl_sync(kAllLanes, value, __ffs(lanes) - 1); };
    const uint32_t its_pixel = of_owner(pixel), its_shift = of_owner(shift);
    for (uint32_t c = threadIdx.x % 32 * 4; c < channels; c += 32 * 4)
      four_columns<T>(p, its_pixel, its_shift % p.taps, its_shift / p.taps * channels + c) = {};
  }
}

// After the walk: stores the gradients of the offset and the mask, and empties the lists for the next pixels.
template <class T>
TENON_DEVICE void unlink_samples(const BackwardParams& p, Blocks blocks) {
  for_each_item(blocks, (sample_count(p) + 31) / 32 * 32, [&](int64_t item) {
    const bool present = item < sample_count(p);
    const CellLink link = present ? static_cast<const CellLink*>(p.spread.links)[item] : CellLink{};
    int64_t shift = item;
    const uint32_t pixel = take(shift, p.conv.pixels);
    if (present && p.spread.slopes) {
      Vector<float, 4> slopes = {};
      for (size_t slice = 0; link.next != kOutside && slice < p.spread.slices; ++slice) {
        const auto part = static_cast<const Vector<float, 4>*>(p.spread.slopes)[slice * sample_count(p) + item];
#pragma unroll
        for (int i = 0; i < 3; ++i) slopes.at[i] += part.at[i];
      }
      store_slopes<T>(p, Position(p.conv, pixel), shift, link.mask, slopes);
    }
    if (p.keeps_samples) zero_outside<T>(p, link.next == kOutside, pixel, shift);
  });
  empty_lists(p, blocks);
}

}  // namespace tenon
