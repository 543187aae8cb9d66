// Bilinear samples from the planes, in stages so that a kernel can keep one of each in flight:
// Shift (offsets being loaded), Sample (addresses and weights), Corners (pixels being loaded), blend.
#pragma once

#include <type_traits>

#include "common/epilogue.cuh"
#include "planes.cuh"

namespace tenon {

// Output pixels are numbered down vertical strips, so that a tile's pixels are close in both directions.
struct Pixel {
  uint32_t image, y, x;
  bool present;

  // A pixel past the end stands in for the last one, so that it loads nothing new.
  TENON_DEVICE Pixel(const WindowParams& p, uint32_t index) : present(index < p.pixels) {
    index = min(index, p.pixels - 1);
    image = index / p.image_pixels;
    const uint32_t left = index % p.image_pixels / p.strip_pixels * p.strip_width;
    const uint32_t within = index % p.image_pixels % p.strip_pixels;
    const Divisor width = left + p.strip_width <= p.width ? p.full_strip : p.last_strip;
    y = within / width;
    x = left + within % width;
  }

  TENON_DEVICE OutputRow output(const EpilogueParams& p) const { return OutputRow::at(p, present, image, y, x); }
};

// Unconverted, so that nothing waits for the loads until they are used.
struct Shift {
  uint32_t dy, dx, mask;
};

// Four values of type T, as words so that half types stay packed in registers.
template <class T>
using CornerWeights = Vector<uint32_t, sizeof(T)>;

template <class T>
struct Sample {
  uint32_t first, second;  // the chunks of the upper corners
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

template <class T>
TENON_DEVICE Corners fetch(const PlaneParams& p, const Sample<T>& sample) {
  const Chunk* planes = static_cast<const Chunk*>(p.data);
  const uint32_t down = p.pitch.value << p.slab_shift;
  return {{load_chunk(planes + sample.first), load_chunk(planes + sample.second),
           load_chunk(planes + (sample.first + down)), load_chunk(planes + (sample.second + down))}};
}

// Samples for one output pixel.
template <class T>
class Sampler {
 public:
  TENON_DEVICE Sampler(const ConvParams& p, const Pixel& pixel)
      : offsets_(start(p.offset, pixel)),
        masks_(start(p.mask, pixel)),
        top_(pixel.y * p.window.stride[0] - p.window.pad[0]),
        left_(pixel.x * p.window.stride[1] - p.window.pad[1]),
        image_(pixel.image * p.planes.slabs.value * p.planes.plane_chunks) {}

  // `index` is offset group * taps + tap.
  TENON_DEVICE Shift load_shift(const ConvParams& p, uint32_t index) const {
    const int64_t step = bytes(p.offset, p.offset.strides[1]);
    const char* dy = offsets_ + 2 * index * step;
    return {load(p.offset, dy), load(p.offset, dy + step),
            p.mask.data ? load(p.mask, masks_ + index * bytes(p.mask, p.mask.strides[1])) : 0};
  }

  // The sample of the slab's first chunk, for the lanes of `quad` to fetch. Where `present` is false, it is
  // zero whatever the shift.
  TENON_DEVICE Sample<T> locate(const ConvParams& p, const Shift& shift, uint32_t slab, uint32_t tap, uint32_t quad,
                                bool present) const {
    const PlaneParams& planes = p.planes;
    float fy, fx;
    // Both count from the border's last row and column.
    const uint32_t y =
        top_ + tap / p.window.kernel_width * p.window.dilation[0] + 1 + split(decode(p.offset, shift.dy), fy);
    const uint32_t x =
        left_ + tap % p.window.kernel_width * p.window.dilation[1] + 1 + split(decode(p.offset, shift.dx), fx);
    const bool inside = present && y <= planes.height && x <= planes.width;
    const uint32_t corner = inside ? (y + BORDER_TOP - 1) * planes.pitch.value + x : 0;
    const float mask = p.mask.data ? decode(p.mask, shift.mask) : 1.f;

    // Neighbouring quads start on opposite halves of a cache line, so that their loads do not share L1 banks.
    const uint32_t swap = (corner ^ quad) & planes.stagger;
    const float near = swap ? fx : 1 - fx, far = swap ? 1 - fx : fx;
    const float lower = mask * fy, upper = mask * (1 - fy);
    const float weights[4] = {upper * near, upper * far, lower * near, lower * far};
    const uint32_t base = image_ + slab * planes.plane_chunks;
    return {base + (corner + swap << planes.slab_shift), base + (corner + 1 - swap << planes.slab_shift),
            present ? bit_cast<CornerWeights<T>>(narrow_all<T, 4>(weights, 1)) : CornerWeights<T>{}};
  }

 private:
  static TENON_DEVICE int64_t bytes(const Strided& t, int64_t elements) {
    return elements * (sizeof(T) == 4 || t.float32 ? 4 : 2);
  }

  static TENON_DEVICE const char* start(const Strided& t, const Pixel& pixel) {
    return static_cast<const char*>(t.data) +
           bytes(t, pixel.image * t.strides[0] + pixel.y * t.strides[2] + pixel.x * t.strides[3]);
  }

  static TENON_DEVICE uint32_t load(const Strided& t, const void* address) {
    return sizeof(T) == 4 || t.float32 ? __ldg(static_cast<const uint32_t*>(address))
                                       : __ldg(static_cast<const uint16_t*>(address));
  }

  static TENON_DEVICE float decode(const Strided& t, uint32_t bits) {
    if constexpr (sizeof(T) == 4) return __uint_as_float(bits);
    else return t.float32 ? __uint_as_float(bits) : unpack_pair<T>(bits).x;
  }

  // The whole part of an offset, apart from its fraction so that a large pixel index cannot round that away.
  // An offset beyond every image is outside whatever its sign, and NaN gives a NaN fraction.
  static TENON_DEVICE int split(float offset, float& fraction) {
    constexpr float kFar = 2.f * MAX_PACKED_EXTENT, kUnitPlace = 0x1.8p23f;
    static_assert(kFar < 0x1p22f);
    offset = fabsf(offset) > kFar ? kFar : offset;
    const float shifted = __fadd_rd(offset, kUnitPlace);
    fraction = offset - (shifted - kUnitPlace);
    return __float_as_int(shifted) - __float_as_int(kUnitPlace);
  }

  const char *offsets_, *masks_;
  uint32_t top_, left_, image_;
};

}  // namespace tenon
