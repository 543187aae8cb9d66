// Float16 and bfloat16 on the host, for uploads and downloads. Both round to nearest even.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

namespace tenon::detail {

inline uint16_t to_bfloat16(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return static_cast<uint16_t>(std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

inline float from_bfloat16(uint16_t half) {
  const uint32_t bits = uint32_t{half} << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline uint16_t to_float16(float value) {
  const float size = std::fabs(value);
  int bits = std::isnan(value) ? 0x7e00 : 0x7c00;
  if (size < 65520.f) {
    const int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
    bits = ((exponent + 14) << 10) + static_cast<int>(std::nearbyint(std::ldexp(size, 10 - exponent)));
  }
  return static_cast<uint16_t>(bits | (std::signbit(value) ? 0x8000 : 0));
}

inline float from_float16(uint16_t half) {
  const int exponent = half >> 10 & 31, fraction = half & 1023;
  float size = std::ldexp(static_cast<float>(exponent ? fraction + 1024 : 2 * fraction), exponent - 25);
  if (exponent == 31) size = fraction ? NAN : INFINITY;
  return half & 0x8000 ? -size : size;
}

}  // namespace tenon::detail
