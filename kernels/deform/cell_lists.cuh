// A cell is the square between four pixels. Every sample is entered in the list of its cell, for backward_cells.cu.
// A list's first CELL_SLOTS samples lie side by side, so that they can be fetched at once, and any others are chained.
#pragma once

#include "backward.cuh"

namespace tenon {

template <class T>
constexpr bool kHasCells = kSame<Sum<T>, float>;

constexpr uint32_t kOutside = kEnd - 1;

// A list names a sample as pixel * taps + tap. Links are stored as [offset group][tap][pixel].
using CellLink = Link<float>;

struct alignas(8) CellHead {
  uint32_t count, overflow;
};

TENON_DEVICE CellHead* cell_heads(const BackwardParams& p) { return static_cast<CellHead*>(p.spread.heads); }
TENON_DEVICE CellLink* cell_links(const BackwardParams& p) { return static_cast<CellLink*>(p.spread.links); }

TENON_DEVICE uint32_t link_of(const BackwardParams& p, uint32_t group, uint32_t sample) {
  return (group * p.taps.value + sample % p.taps) * uint32_t(p.conv.pixels) + sample / p.taps;
}

TENON_DEVICE uint32_t sample_count(const BackwardParams& p) {
  return p.conv.offset_groups * p.weight.taps * p.conv.pixels;
}

// A few samples of one pixel, so that their waits overlap. Neighbouring threads have neighbouring pixels.
struct LinkBatch {
  uint32_t pixel, first_shift, count;

  TENON_DEVICE LinkBatch(const BackwardParams& p, int64_t item)
      : pixel(take(item, p.conv.pixels)), first_shift(item * LINK_BATCH), count(shifts(p) - first_shift) {}

  static TENON_DEVICE uint32_t shifts(const BackwardParams& p) { return p.spread.offset_groups.value * p.taps.value; }

  static TENON_DEVICE uint32_t items(const BackwardParams& p) {
    return (shifts(p) + LINK_BATCH - 1) / LINK_BATCH * uint32_t(p.conv.pixels);
  }

  TENON_DEVICE uint32_t link(const BackwardParams& p, uint32_t i) const {
    return (first_shift + i) * uint32_t(p.conv.pixels) + pixel;
  }
};

TENON_DEVICE PerCorner& products_of(const BackwardParams& p, uint32_t part, uint32_t link) {
  return static_cast<PerCorner*>(p.spread.products)[size_t{part} * sample_count(p) + link];
}

// The list of the cell that a sample is in, or kOutside.
TENON_DEVICE uint32_t list_of(const BackwardParams& p, const Position& at, uint32_t group, const Span<float>& rows,
                              const Span<float>& columns) {
  if (!(rows.inside[0] || rows.inside[1]) || !(columns.inside[0] || columns.inside[1])) return kOutside;
  const uint32_t row = uint32_t(at.image - p.first_image) * p.spread.image_rows.value + rows.first + 1;
  return (row * p.spread.columns.value + columns.first + 1) * p.spread.offset_groups.value + group;
}

template <class T>
TENON_DEVICE void link_samples(const BackwardParams& p, Blocks blocks) {
  const ColumnParams& conv = p.conv;
  for_each_item(blocks, LinkBatch::items(p), [&](int64_t item) {
    const LinkBatch batch(p, item);
    const Position at(conv, batch.pixel);
    const PixelShifts<T> source(conv.offset, conv.mask, at, batch.first_shift);
    Shift shifts[LINK_BATCH];
#pragma unroll
    for (uint32_t i = 0; i < LINK_BATCH && i < batch.count; ++i) shifts[i] = source.load(i);

    CellLink links[LINK_BATCH];
    uint32_t lists[LINK_BATCH], ranks[LINK_BATCH];
#pragma unroll
    for (uint32_t i = 0; i < LINK_BATCH && i < batch.count; ++i) {
      const uint32_t shift = batch.first_shift + i, tap = shift % p.taps;
      const auto rows = tap_span(conv, 0, at.y, tap / p.weight.kernel[3], decode<T>(conv.offset, shifts[i].dy)),
                 columns = tap_span(conv, 1, at.x, tap % p.weight.kernel[3], decode<T>(conv.offset, shifts[i].dx));
      links[i] = {kEnd, rows.weights[1], columns.weights[1], conv.mask.data ? decode<T>(conv.mask, shifts[i].mask) : 1};
      lists[i] = list_of(p, at, shift / p.taps, rows, columns);
      if (lists[i] != kOutside) ranks[i] = atomicAdd(&cell_heads(p)[lists[i]].count, 1);
    }

#pragma unroll
    for (uint32_t i = 0; i < LINK_BATCH && i < batch.count; ++i) {
      const uint32_t sample = batch.pixel * p.taps.value + (batch.first_shift + i) % p.taps;
      if (lists[i] == kOutside) links[i].next = kOutside;
      else if (ranks[i] < CELL_SLOTS) p.spread.slots[lists[i] * CELL_SLOTS + ranks[i]] = sample;
      else links[i].next = atomicExch(&cell_heads(p)[lists[i]].overflow, sample);
      cell_links(p)[batch.link(p, i)] = links[i];
    }
  });
}

TENON_DEVICE void empty_lists(const BackwardParams& p, Blocks blocks) {
  for_each_item(blocks, p.spread.lists, [&](int64_t list) { cell_heads(p)[list] = {0, kEnd}; });
  for_each_item(blocks, p.spread.lists * (CELL_SLOTS / 4),
                [&](int64_t four) { reinterpret_cast<Chunk*>(p.spread.slots)[four] = {{kEnd, kEnd, kEnd, kEnd}}; });
}

template <class T>
TENON_DEVICE void store_batch_slopes(const BackwardParams& p, const LinkBatch& batch) {
  CellLink links[LINK_BATCH];
#pragma unroll
  for (uint32_t i = 0; i < LINK_BATCH; ++i)
    links[i] = i < batch.count ? cell_links(p)[batch.link(p, i)] : CellLink{kOutside};
  const Position at(p.conv, batch.pixel);
  const float undo = gradient_scale<T>(p, at.image).undo;
  PerCorner products[LINK_BATCH] = {};
#pragma unroll 1
  for (uint32_t part = 0; part < p.spread.parts.value; ++part) {
    PerCorner parts[LINK_BATCH] = {};
#pragma unroll
    for (uint32_t i = 0; i < LINK_BATCH; ++i) {
      if (links[i].next != kOutside) parts[i] = products_of(p, part, batch.link(p, i));
    }
#pragma unroll
    for (uint32_t i = 0; i < 4 * LINK_BATCH; ++i) products[i / 4].at[i % 4] += parts[i / 4].at[i % 4];
  }
  const PixelShifts<T> gradients(p.grad_offset, p.grad_mask, at, batch.first_shift);
#pragma unroll
  for (uint32_t i = 0; i < LINK_BATCH && i < batch.count; ++i) {
    const auto [next, down, across, mask] = links[i];
    const auto slopes = next == kOutside ? PerCorner{} : slopes_of(products[i], down, across);
    gradients.store(i, mask * (undo * slopes.at[0]), mask * (undo * slopes.at[1]), undo * slopes.at[2]);
  }
}

// After the walk: stores the gradients of the offset and the mask, and empties the lists for the next pixels.
template <class T>
TENON_DEVICE void unlink_samples(const BackwardParams& p, Blocks blocks) {
  if (p.spread.products)
    for_each_item(blocks, LinkBatch::items(p), [&](int64_t item) { store_batch_slopes<T>(p, LinkBatch(p, item)); });
  empty_lists(p, blocks);
}

}  // namespace tenon
