// The input's gradient in the deterministic mode: each input pixel gathers its terms in a fixed order.
//
// A cell is the square between four pixels. The samples of a piece are numbered [pixel][offset group][tap].
// 1. `clear` empties each cell's list, one for each offset group.
// 2. `link` enters every sample in its cell's list, in whatever order the threads run.
// 3. `sort` puts each list in the order of the samples' numbers.
// 4. `gather` walks the lists of a pixel's four cells, a thread for each few channels.
#include "backward.cuh"

namespace tenon {

TENON_DEVICE uint32_t& head_of(const BackwardParams& p, int64_t image, int64_t y, int64_t x, uint32_t group) {
  const int64_t* size = p.conv.input_size;
  return p.ordered.heads[((image * (size[0] + 1) + y + 1) * (size[1] + 1) + x + 1) * p.conv.offset_groups + group];
}

template <class T>
TENON_DEVICE Link<Sum<T>>* ordered_links(const BackwardParams& p) {
  return static_cast<Link<Sum<T>>*>(p.ordered.links);
}

// Neighbouring threads take neighbouring pixels, as the offsets usually lie.
template <class T>
TENON_DEVICE void link(const BackwardParams& p) {
  const uint32_t shifts = p.conv.offset_groups * p.taps.value;
  for_each_item(p.conv.pixels * shifts, [&](int64_t shift) {
    const uint32_t pixel = take(shift, p.conv.pixels), sample = pixel * shifts + shift;
    const Position at(p.conv, pixel);
    const auto [rows, columns, mask] = Tap<T>(p.conv, at, uint32_t(shift) % p.taps, shift);
    if (!(rows.inside[0] || rows.inside[1]) || !(columns.inside[0] || columns.inside[1])) return;
    uint32_t& head = head_of(p, at.image - p.first_image, rows.first, columns.first, uint32_t(shift) / p.taps);
    ordered_links<T>(p)[sample] = {atomicExch(&head, sample), rows.weights[1], columns.weights[1], mask};
  });
}

// Merges runs of twice the length in each pass. Returns the new head.
template <class Real>
TENON_DEVICE uint32_t merge_sorted(Link<Real>* links, uint32_t head) {
  for (uint32_t run = 1, merges = 2; merges > 1; run *= 2) {
    uint32_t left = head, tail = kEnd;
    for (merges = 0; left != kEnd; ++merges) {
      uint32_t right = left, in_left = 0, in_right = run;
      for (; in_left < run && right != kEnd; ++in_left) right = links[right].next;
      while (in_left > 0 || (in_right > 0 && right != kEnd)) {
        const bool from_left = in_left > 0 && (in_right == 0 || left < right);
        const uint32_t taken = from_left ? left : right;
        if (from_left) left = links[taken].next, --in_left;
        else right = links[taken].next, --in_right;
        (tail == kEnd ? head : links[tail].next) = taken, tail = taken;
      }
      left = right;
    }
    links[tail].next = kEnd;
  }
  return head;
}

// A thread for each list. A cell has as many samples as the kernel has taps, on average, so most lists are sorted in
// shared memory, with one walk.
template <class T>
TENON_DEVICE void sort(const BackwardParams& p) {
  constexpr uint32_t kShortList = 32;
  __shared__ uint32_t sorted[kShortList][BLOCK_THREADS];
  const auto own = [&](uint32_t place) -> uint32_t& { return sorted[place][threadIdx.x]; };
  auto* const links = ordered_links<T>(p);
  for_each_item(p.ordered.lists, [&](int64_t list) {
    uint32_t count = 0, sample = p.ordered.heads[list];
    for (; sample != kEnd && count < kShortList; sample = links[sample].next) {
      uint32_t place = count++;
      for (; place > 0 && own(place - 1) > sample; --place) own(place) = own(place - 1);
      own(place) = sample;
    }
    if (sample != kEnd) {
      p.ordered.heads[list] = merge_sorted(links, p.ordered.heads[list]);
    } else if (count > 1) {
      p.ordered.heads[list] = own(0);
      for (uint32_t place = 1; place <= count; ++place) links[own(place - 1)].next = place < count ? own(place) : kEnd;
    }
  });
}

// The pixel is corner k of the k-th cell. The four walks go in step, so that their waits overlap.
template <class T, int N>
TENON_DEVICE void gather(const BackwardParams& p) {
  using Real = Sum<T>;
  const Real sample_factor = sample_scale<T>(p).apply;
  for_each_item(p.images * image_pixels(p) * (p.channels / N), [&](int64_t pixel) {
    const uint32_t channel = take(pixel, p.channels / N) * N, group = channel / uint32_t(p.conv.offset_group_channels);
    const Position at(p.conv.input_size, pixel);
    const T* const columns = static_cast<const T*>(p.conv.columns);
    uint32_t samples[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) samples[k] = head_of(p, at.image, at.y - k / 2, at.x - k % 2, group);
    const auto any_left = [&] { return (samples[0] & samples[1] & samples[2] & samples[3]) != kEnd; };
    if (!any_left()) return;

    auto& target = *reinterpret_cast<Vector<Real, N>*>(static_cast<Real*>(p.sums) + row_of(p, pixel, channel) +
                                                       channel % p.spread.plane_channels);
    Vector<Real, N> sums = target;
    while (any_left()) {
      Link<Real> links[4];
      Vector<T, N> gradients[4];
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        if (samples[k] == kEnd) continue;
        const size_t output_pixel = samples[k] / p.ordered.pixel_samples;
        links[k] = ordered_links<T>(p)[samples[k]];
        gradients[k] = *reinterpret_cast<const Vector<T, N>*>(columns + output_pixel * (p.channels * p.taps.value) +
                                                              column_of(p, samples[k] % p.taps, channel));
      }
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        if (samples[k] == kEnd) continue;
        const auto [next, down, across, mask] = links[k];
        const Real weight = mask * sample_factor * (k / 2 ? down : 1 - down) * (k % 2 ? across : 1 - across);
#pragma unroll
        for (int i = 0; i < N; ++i) sums.at[i] += weight * widen(gradients[k].at[i]);
        samples[k] = next;
      }
    }
    target = sums;
  });
}

}  // namespace tenon

TENON_KERNEL(deform_ordered_clear, BackwardParams) {
  tenon::for_each_item(p.ordered.lists, [&](int64_t list) { p.ordered.heads[list] = tenon::kEnd; });
}

#define TENON_ORDERED(T)                                                                  \
  TENON_KERNEL(deform_ordered_link_##T, BackwardParams) { tenon::link<T>(p); }            \
  TENON_KERNEL(deform_ordered_sort_##T, BackwardParams) { tenon::sort<T>(p); }            \
  TENON_KERNEL(deform_ordered_gather_##T##_1, BackwardParams) { tenon::gather<T, 1>(p); } \
  TENON_KERNEL(deform_ordered_gather_##T##_4, BackwardParams) { tenon::gather<T, 4>(p); }
TENON_FOR_EACH_FLOAT(TENON_ORDERED)
