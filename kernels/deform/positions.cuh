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

// Whether L1 should keep what a load brings.
enum class Reuse { likely, none };

template <Reuse kReuse = Reuse::likely>
TENON_DEVICE uint32_t load_bits(bool wide, const void* address) {
#if __CUDA_ARCH__ >= 700
  if constexpr (kReuse == Reuse::none) {
    uint32_t bits;
    if (wide) asm volatile("ld.global.nc.L1::no_allocate.u32 %0, [%1];" : "=r"(bits) : "l"(address));
    else asm volatile("ld.global.nc.L1::no_allocate.u16 %0, [%1];" : "=r"(bits) : "l"(address));
    return bits;
  }
#endif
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
      : wide_(sizeof(T) == 4 || (sizeof(T) == 2 && t.float32)),
        step_(bytes(t.strides[1])),
        first_(static_cast<char*>(t.data) + bytes(at.in(t, first))) {}

  TENON_DEVICE void skip(uint32_t channels) { first_ += channels * step_; }

  TENON_DEVICE uint32_t load(int channel) const {
    static_assert(sizeof(T) <= 4);
    return load_bits(wide_, first_ + channel * step_);
  }

  TENON_DEVICE void store(int channel, Sum<T> value) const {
    void* const at = first_ + channel * step_;
    if (wide_) *static_cast<float*>(at) = value;
    else *static_cast<T*>(at) = narrow<T>(value);
  }

 private:
  TENON_DEVICE int64_t bytes(int64_t elements) const { return elements << (sizeof(T) == 8 ? 3 : 1 + wide_); }

  const bool wide_;
  const int64_t step_;
  char* first_;
};

// One position of the offsets and the masks, or of their gradients, from some shift on.
template <class T>
class PixelShifts {
 public:
  TENON_DEVICE PixelShifts(const Strided& offset, const Strided& mask, const Position& at, uint32_t first)
      : offsets_(offset, at, 2 * first), masks_(mask, at, first), has_offsets_(offset.data), has_masks_(mask.data) {}

  TENON_DEVICE void skip(uint32_t shifts) { offsets_.skip(2 * shifts), masks_.skip(shifts); }

  TENON_DEVICE Shift load(int shift) const {
    return {offsets_.load(2 * shift), offsets_.load(2 * shift + 1), has_masks_ ? masks_.load(shift) : 0};
  }

  TENON_DEVICE void store(int shift, Sum<T> down, Sum<T> across, Sum<T> mask) const {
    if (has_offsets_) offsets_.store(2 * shift, down), offsets_.store(2 * shift + 1, across);
    if (has_masks_) masks_.store(shift, mask);
  }

 private:
  Channels<T> offsets_, masks_;
  const bool has_offsets_, has_masks_;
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

template <class Real>
TENON_DEVICE Span<Real> tap_span(const ColumnParams& p, int axis, int64_t output, int64_t tap, Real offset) {
  return {output * p.stride[axis] - p.pad[axis] + tap * p.dilation[axis], offset, p.input_size[axis]};
}

// `shift` is offset group * taps + tap.
template <class T>
struct Tap {
  Span<Sum<T>> rows, columns;
  Sum<T> mask;

  TENON_DEVICE Tap(const ColumnParams& p, const Position& at, int64_t tap, int64_t shift)
      : rows(tap_span(p, 0, at.y, quotient(tap, p.kernel[1]), load_mixed<T>(p.offset, at.in(p.offset, 2 * shift)))),
        columns(tap_span(p, 1, at.x, tap - quotient(tap, p.kernel[1]) * p.kernel[1],
                         load_mixed<T>(p.offset, at.in(p.offset, 2 * shift + 1)))),
        mask(p.mask.data ? load_mixed<T>(p.mask, at.in(p.mask, shift)) : 1) {}
};

}  // namespace tenon
