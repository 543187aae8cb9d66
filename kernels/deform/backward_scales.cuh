// Float16 columns hold the samples' gradient and then the samples, either of which may be out of float16's range where
// no gradient is. So they are stored times powers of two, chosen from the largest magnitudes of the call's tensors.
//
// The samples' factor goes into the mask, and so into the sums of the input's gradient as well.
#pragma once

#include "common/scan.cuh"
#include "positions.cuh"

namespace tenon {

template <class T>
constexpr bool kScalesColumns = kSame<T, f16>;

// Of a float32's bits: the least e for which its size is under 2^e.
TENON_DEVICE int exponent_above(uint32_t bits) { return int(bits >> 23) - 126; }

TENON_DEVICE float exact_power_of_two(int exponent) { return __uint_as_float((127 + exponent) << 23); }

// A factor and its inverse.
struct Scale {
  float apply = 1, undo = 1;
};

// Keeps both factors together well inside float32.
constexpr int kMostScaling = 60;

TENON_DEVICE Scale scale_by(int exponent) {
  exponent = max(min(exponent, kMostScaling), -kMostScaling);
  return {exact_power_of_two(exponent), exact_power_of_two(-exponent)};
}

// What an image's `gradient_scale` depends on, as it is loaded.
struct GradientSizes {
  uint32_t weight, incoming;
};

template <class T>
TENON_DEVICE GradientSizes gradient_sizes(const BackwardParams& p, int64_t image) {
  if (!kScalesColumns<T>) return {};
  return {p.scales->largest_weight, p.scales->largest_incoming[uint64_t(image) % SCALED_IMAGES]};
}

// Puts a bound on the gradient of an image's samples at 2^15.
template <class T>
TENON_DEVICE Scale gradient_scale(const BackwardParams& p, GradientSizes sizes) {
  if (!kScalesColumns<T> || !p.has_column_gradient) return {};
  const int terms = 32 - __clz(p.weight.group_outputs);
  return scale_by(15 - terms - exponent_above(sizes.weight) - exponent_above(sizes.incoming));
}

template <class T>
TENON_DEVICE Scale gradient_scale(const BackwardParams& p, int64_t image) {
  return gradient_scale<T>(p, gradient_sizes<T>(p, image));
}

// Brings the largest mask to between a half and 1.
template <class T>
TENON_DEVICE Scale sample_scale(const BackwardParams& p) {
  if (!kScalesColumns<T>) return {};
  const uint32_t largest = p.scales->largest_mask;
  return scale_by(largest == 0 || largest == __float_as_uint(1) ? 0 : -exponent_above(largest));
}

TENON_DEVICE void clear_scales(const BackwardParams& p) {
  for_each_item(p.scales ? sizeof(ColumnScales) / 4 : 0,
                [&](int64_t word) { reinterpret_cast<uint32_t*>(p.scales)[word] = 0; });
}

// This thread's share of the largest finite size among SEARCH_VALUES values of a slice, from `first` on.
TENON_DEVICE float largest_in(const SearchParams& s, int64_t slice, int64_t first) {
  const int64_t *strides = s.values.strides, count = s.sizes[1] * s.sizes[2] * s.sizes[3];
  const f16* const halves = element<f16>(s.values, slice * strides[0] + first);
  const uint32_t wanted = min(count - first, int64_t{SEARCH_VALUES});
  float largest = 0;
  const auto take_in = [&](float value) { largest = isfinite(value) ? fmaxf(largest, fabsf(value)) : largest; };
  const bool has_chunks = s.sizes[3] == count && strides[3] == 1 && !s.values.float32 && aligned_for<Chunk>(halves);
  const uint32_t whole_chunks = has_chunks ? wanted / kChunkElements<f16> : 0;
  Chunk chunks[SEARCH_VALUES / kChunkElements<f16> / BLOCK_THREADS];
#pragma unroll
  for (uint32_t i = 0; i < sizeof chunks / sizeof(Chunk); ++i) {
    const uint32_t chunk = i * BLOCK_THREADS + threadIdx.x;
    chunks[i] = chunk < whole_chunks ? load_chunk(halves + chunk * kChunkElements<f16>) : Chunk{};
  }
#pragma unroll
  for (uint32_t i = 0; i < sizeof chunks / sizeof(uint32_t); ++i) {
    const float2 pair = unpack_pair<f16>(chunks[i / 4].at[i % 4]);
    take_in(pair.x), take_in(pair.y);
  }
#pragma unroll 4
  for (uint32_t i = whole_chunks * kChunkElements<f16> + threadIdx.x; i < wanted; i += BLOCK_THREADS) {
    const int64_t index = first + i, line = s.sizes[3] == count ? 0 : quotient(index, s.sizes[3]),
                  plane = line == 0 ? 0 : quotient(line, s.sizes[2]);
    take_in(load_mixed<f16>(s.values, slice * strides[0] + plane * strides[1] +
                                          (line - plane * s.sizes[2]) * strides[2] +
                                          (index - line * s.sizes[3]) * strides[3]));
  }
  return largest;
}

// The blocks are shared out among the searches, and each takes SEARCH_VALUES values at a time.
// Inlined, this makes the other jobs of its kernel spill.
TENON_OUT_OF_LINE void find_largest(const BackwardParams& p, Blocks blocks) {
  const int which = blocks.split_off(p.searches[0].blocks) ? 0 : blocks.split_off(p.searches[1].blocks) ? 1 : 2;
  const SearchParams& s = p.searches[which];
  const int64_t parts = (s.sizes[1] * s.sizes[2] * s.sizes[3] + SEARCH_VALUES - 1) / SEARCH_VALUES;
  for (int64_t item = blocks.index; item < s.sizes[0] * parts; item += blocks.count) {
    const int64_t slice = quotient(item, parts);
    const float largest = across_block(largest_in(s, slice, (item - slice * parts) * SEARCH_VALUES),
                                       [](float a, float b) { return fmaxf(a, b); });
    uint32_t* const target = which == 0   ? p.scales->largest_incoming + slice % SCALED_IMAGES
                             : which == 1 ? &p.scales->largest_weight
                                          : &p.scales->largest_mask;
    if (threadIdx.x == 0) atomicMax(target, __float_as_uint(largest));
  }
}

}  // namespace tenon
