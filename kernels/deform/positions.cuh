// Output pixels and where their taps sample, with 64-bit indices.
#pragma once

#include "common/elements.cuh"
#include "deform_params.h"

namespace tenon {

TENON_DEVICE int64_t quotient(int64_t n, int64_t d) { return (n | d) >> 32 ? n / d : uint32_t(n) / uint32_t(d); }

struct Position {
  int64_t image, y, x;

  TENON_DEVICE Position(const int64_t (&size)[2], int64_t index) {
    const int64_t row = quotient(index, size[1]);
    image = quotient(row, size[0]), y = row - image * size[0], x = index - row * size[1];
  }

  TENON_DEVICE Position(int64_t image, int64_t y, int64_t x) : image(image), y(y), x(x) {}

  TENON_DEVICE Position(const ColumnParams& p, int64_t index) : Position(p.output_size, p.first_pixel + index) {}

  TENON_DEVICE int64_t in(const Strided& t, int64_t channel) const {
    return image * t.strides[0] + channel * t.strides[1] + y * t.strides[2] + x * t.strides[3];
  }
};

TENON_DEVICE uint32_t load_bits(bool wide, const void* address) {
  return wide ? __ldg(static_cast<const uint32_t*>(address)) : __ldg(static_cast<const uint16_t*>(address));
}

// The bits of an element of a tensor that has type T, or unless `kMixed` is false, float32 beside a half type.
template <class T, bool kMixed = true>
TENON_DEVICE float decode(const Strided& t, uint32_t bits) {
  if constexpr (sizeof(T) == 4) return __uint_as_float(bits);
  else return kMixed && t.float32 ? __uint_as_float(bits) : unpack_pair<T>(bits).x;
}

// Unconverted, so that nothing waits for the loads until they are used.
struct Shift {
  uint32_t dy, dx, mask;
};

// One position of a tensor that has type T, or float32 beside a half type, from some channel on.
template <class T>
class Channels {
 public:
  TENON_DEVICE Channels(const Strided& t, const Position& at, uint32_t first)
      : wide_(sizeof(T) == 4 || t.float32),
        step_(t.strides[1] << (1 + wide_)),
        first_(static_cast<char*>(t.data) + (at.in(t, first) << (1 + wide_))) {}

  TENON_DEVICE void skip(uint32_t channels) { first_ += channels * step_; }

  TENON_DEVICE uint32_t load(int channel) const { return load_bits(wide_, first_ + channel * step_); }

  TENON_DEVICE void store(int channel, float value) const {
    void* const at = first_ + channel * step_;
    if (wide_) *static_cast<float*>(at) = value;
    else *static_cast<T*>(at) = narrow<T>(value);
  }

 private:
  const bool wide_;
  const int64_t step_;
  char* first_;
};

// The whole part of an offset, apart from its fraction so that a large pixel index cannot round that away.
// For extents below MAX_PACKED_EXTENT: an offset beyond every image is outside whatever its sign, and NaN gives a NaN
// fraction.
TENON_DEVICE int split_offset(float offset, float& fraction) {
  constexpr float kFar = 2.f * MAX_PACKED_EXTENT, kUnitPlace = 0x1.8p23f;
  static_assert(kFar < 0x1p22f);
  offset = fabsf(offset) > kFar ? kFar : offset;
  const float shifted = __fadd_rd(offset, kUnitPlace);
  fraction = offset - (shifted - kUnitPlace);
  return __float_as_int(shifted) - __float_as_int(kUnitPlace);
}

// The two pixels around a position along one axis.
template <class Real>
struct Span {
  int64_t first;
  Real weights[2];
  bool inside[2];

  TENON_DEVICE Span(int64_t base, Real offset, int64_t size) {
    constexpr Real kFar = 0x1p60;
    offset = fabs(offset) > kFar ? kFar : offset;
    const Real whole = floor(offset);
    first = base + (whole == whole ? static_cast<int64_t>(whole) : 0);
    weights[1] = offset - whole, weights[0] = 1 - weights[1];
    inside[0] = first >= 0 && first < size, inside[1] = first >= -1 && first < size - 1;
  }

  // An index that is not a constant would move the arrays out of registers.
  TENON_DEVICE Real weight(bool second) const { return second ? weights[1] : weights[0]; }
  TENON_DEVICE bool is_inside(bool second) const { return second ? inside[1] : inside[0]; }
};

// `shift` is offset group * taps + tap.
template <class T>
struct Tap {
  Span<Sum<T>> rows, columns;
  Sum<T> mask;

  TENON_DEVICE Tap(const ColumnParams& p, const Position& at, int64_t tap, int64_t shift)
      : rows(at.y * p.stride[0] - p.pad[0] + quotient(tap, p.kernel[1]) * p.dilation[0],
             load_mixed<T>(p.offset, at.in(p.offset, 2 * shift)), p.input_size[0]),
        columns(at.x * p.stride[1] - p.pad[1] + (tap - quotient(tap, p.kernel[1]) * p.kernel[1]) * p.dilation[1],
                load_mixed<T>(p.offset, at.in(p.offset, 2 * shift + 1)), p.input_size[1]),
        mask(p.mask.data ? load_mixed<T>(p.mask, at.in(p.mask, shift)) : 1) {}
};

}  // namespace tenon
