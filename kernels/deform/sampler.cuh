// Bilinear samples from the planes, in stages so that a kernel can keep one of each in flight:
// Shift (offsets being loaded), Sample (addresses and weights), Corners (pixels being loaded), blend.
#pragma once

#include <type_traits>

#include "common/epilogue.cuh"
#include "planes.cuh"
#include "positions.cuh"

namespace tenon {

// Output pixels are numbered down vertical strips, so that a tile's pixels are close in both directions.
struct Pixel {
  uint32_t image, y, x;
  bool present;

  // A pixel past the end stands in for the last one, so that it loads nothing new.
  TENON_DEVICE Pixel(const WindowParams& p, uint32_t index) : present(index < p.pixels) {
    index = min(index, p.pixels - 1);
    image = index / p.image_pixels;
    const uint32_t strip = min(index % p.image_pixels / p.strip_pixels, p.full_strips);
    const uint32_t within = index % p.image_pixels - strip * p.strip_pixels.value;
    const Divisor width = strip < p.full_strips ? p.full_strip : p.last_strip;
    y = within / width;
    x = strip * p.full_strip.value + within % width;
  }

  TENON_DEVICE OutputRow output(const EpilogueParams& p) const { return OutputRow::at(p, present, image, y, x); }
};

// Four values of type T, as words so that half types stay packed in registers.
template <class T>
using CornerWeights = Vector<uint32_t, sizeof(T)>;

template <class T>
struct Sample {
  Chunk pixels;  // the corners, counted across the planes
  CornerWeights<T> weights;
};

struct Corners {
  Chunk at[4];
};

// Half types blend two channels an instruction where the chip can, at about twice the rounding error of the result.
template <class T>
TENON_DEVICE uint32_t blend_word(const Corners& corners, int word, const Vector<T, 4>& weights) {
#if __CUDA_ARCH__ >= 800
  constexpr bool kPaired = sizeof(T) == 2;
#else
  constexpr bool kPaired = kSame<T, f16> && __CUDA_ARCH__ >= 700;
#endif
  if constexpr (kPaired) {
    using Pair = typename std::conditional<kSame<T, f16>, __half2, __nv_bfloat162>::type;
    const auto weight = [&](int c) { return Pair(weights.at[c], weights.at[c]); };
    Pair sum = __hmul2(weight(0), bit_cast<Pair>(corners.at[0].at[word]));
#pragma unroll
    for (int c = 1; c < 4; ++c) sum = __hfma2(weight(c), bit_cast<Pair>(corners.at[c].at[word]), sum);
    return bit_cast<uint32_t>(sum);
  } else if constexpr (sizeof(T) == 2) {
    float2 sum = {};
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const float2 pair = unpack_pair<T>(corners.at[c].at[word]);
      sum.x += widen(weights.at[c]) * pair.x, sum.y += widen(weights.at[c]) * pair.y;
    }
    return pack_pair<T>(sum.x, sum.y);
  } else {
    float sum = weights.at[0] * __uint_as_float(corners.at[0].at[word]);
#pragma unroll
    for (int c = 1; c < 4; ++c) sum += weights.at[c] * __uint_as_float(corners.at[c].at[word]);
    return __float_as_uint(sum);
  }
}

template <class T>
TENON_DEVICE Chunk blend(const Corners& corners, const CornerWeights<T>& weights) {
  Chunk blended;
#pragma unroll
  for (int word = 0; word < 4; ++word) blended.at[word] = blend_word(corners, word, bit_cast<Vector<T, 4>>(weights));
  return blended;
}

// `first` is the wanted chunk of the planes' first pixel.
TENON_DEVICE Corners fetch_corners(const PlaneParams& p, const Chunk* first, const Chunk& pixels) {
  Corners corners;
#pragma unroll
  for (int c = 0; c < 4; ++c) corners.at[c] = load_chunk(advanced(first, pixels.at[c], p.pixel_bytes));
  return corners;
}

// How far a tap is from the window's first, and where the plane that it samples starts among an image's.
struct TapPlace {
  uint32_t down, across, plane;

  static TENON_DEVICE TapPlace of(const ConvParams& p, uint32_t slab, uint32_t tap) {
    return {tap / p.window.kernel_width * p.window.dilation[0], tap % p.window.kernel_width * p.window.dilation[1],
            slab * p.planes.plane_pixels};
  }
};

// Samples for one output pixel.
template <class T>
class Sampler {
 public:
  TENON_DEVICE Sampler(const ConvParams& p, const Pixel& pixel)
      : offsets_(start(p.offset, pixel)),
        masks_(start(p.mask, pixel)),
        top_(pixel.y * p.window.stride[0] - p.window.pad[0]),
        left_(pixel.x * p.window.stride[1] - p.window.pad[1]),
        image_(pixel.image * p.planes.slabs.value * p.planes.plane_pixels) {}

  // For a kernel that holds only the plane it samples.
  TENON_DEVICE Sampler in_one_plane() const {
    Sampler alone = *this;
    return alone.image_ = 0, alone;
  }

  TENON_DEVICE void skip_shifts(const ConvParams& p, uint32_t count) {
    step_on(offsets_, 2 * count * p.offset_bytes), masks_ += count * p.mask_bytes;
  }

  // `index` is offset group * taps + tap. Unless `kMixed`, the offset and the mask have type T.
  template <bool kMixed = true, Reuse kReuse = Reuse::likely>
  TENON_DEVICE Shift load_shift(const ConvParams& p, uint32_t index) const {
    const char* dy = strided(offsets_, index, 2 * p.offset_bytes);
    return {load<kMixed, kReuse>(p.offset, dy), load<kMixed, kReuse>(p.offset, dy + p.offset_bytes),
            p.mask.data ? load<kMixed, kReuse>(p.mask, strided(masks_, index, p.mask_bytes)) : kOne};
  }

  // The corners' numbers all differ modulo 4, and the first is `turn`, so that lanes with different turns do not share
  // L1 banks.
  template <bool kMixed = true>
  TENON_DEVICE Sample<T> locate(const ConvParams& p, const Shift& shift, const TapPlace& tap, uint32_t turn) const {
    const PlaneParams& planes = p.planes;
    float fy, fx;
    // Both count from the border's last row and column.
    const uint32_t y = top_ + tap.down + 1 + split_offset(decode<T, kMixed>(p.offset, shift.dy), fy);
    const uint32_t x = left_ + tap.across + 1 + split_offset(decode<T, kMixed>(p.offset, shift.dx), fx);
    const bool inside = y <= planes.height && x <= planes.width;
    const uint32_t pitch = planes.pitch.value,
                   corner = image_ + tap.plane + (inside ? (y + BORDER_TOP - 1) * pitch + x : 0);
    const float mask = decode<T, kMixed>(p.mask, shift.mask), rows[2] = {mask * (1 - fy), mask * fy};
    Chunk pixels;
    float weights[4];
#pragma unroll
    for (uint32_t c = 0; c < 2; ++c) {
      // The pitch is 2 modulo 4, so the two bits of what is missing to the turn choose the column and the row.
      const uint32_t missing = turn + c - corner, right = missing & 1, down = missing & 2;
      const float across = right ? fx : 1 - fx;
      pixels.at[c] = corner + right + down * (pitch / 2);
      pixels.at[c + 2] = corner + right + (~missing & 2) * (pitch / 2);
      weights[c] = (down ? rows[1] : rows[0]) * across, weights[c + 2] = (down ? rows[0] : rows[1]) * across;
    }
    return {pixels, bit_cast<CornerWeights<T>>(narrow_all<T, 4>(weights, 1))};
  }

 private:
  static constexpr uint32_t kOne = sizeof(T) == 4 ? 0x3f800000 : kSame<T, f16> ? 0x3c00 : 0x3f80;

  static TENON_DEVICE int64_t bytes(const Strided& t, int64_t elements) {
    return elements * (sizeof(T) == 4 || t.float32 ? 4 : 2);
  }

  static TENON_DEVICE const char* start(const Strided& t, const Pixel& pixel) {
    return static_cast<const char*>(t.data) +
           bytes(t, pixel.image * t.strides[0] + pixel.y * t.strides[2] + pixel.x * t.strides[3]);
  }

  template <bool kMixed, Reuse kReuse>
  static TENON_DEVICE uint32_t load(const Strided& t, const void* address) {
    return load_bits<kReuse>(sizeof(T) == 4 || (kMixed && t.float32), address);
  }

  const char *offsets_, *masks_;
  uint32_t top_, left_, image_;
};

}  // namespace tenon
