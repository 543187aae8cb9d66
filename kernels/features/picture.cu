// The caller's image as ALIKED takes it.
#include "common/epilogue.cuh"
#include "features_params.h"

namespace tenon {

// A value that is not finite counts as black. So does one far out of range, which is reported.
TENON_DEVICE float brightness(const PictureParams& p, int64_t offset) {
  if (p.image.bytes == 1) return static_cast<const uint8_t*>(p.image.data)[offset] / 255.0f;
  const float value = load_any(p.image, offset);
  if (value >= p.range[0] && value <= p.range[1]) return value;
  if (isfinite(value)) atomicMax(&p.detection->stray, __float_as_uint(value));
  return 0;
}

// A thread for each pixel of the padded picture, whose margins repeat the edge.
template <class T>
TENON_DEVICE void take_picture(const PictureParams& p) {
  const FrameParams& frame = p.frame;
  if (blockIdx.x == 0 && threadIdx.x == 0) p.detection->rule = p.rule;
  for_each_item(int64_t{frame.padded[0]} * frame.padded[1], [&](int64_t item) {
    const int row = uint32_t(item) / frame.padded[1] - frame.origin[0],
              column = uint32_t(item) % frame.padded[1] - frame.origin[1];
    const int y = min(max(row, 0), int(frame.size[0]) - 1), x = min(max(column, 0), int(frame.size[1]) - 1);
    float values[8] = {};
#pragma unroll
    for (int c = 0; c < 3; ++c) values[c] = brightness(p, offset_in(p.image, y, x, p.colours[c]));
    static_cast<Vector<T, 8>*>(p.padded)[item] = narrow_all<T, 8>(values, 1);
    if (y == row && x == column)
      p.allowed[y * frame.size[1] + x] =
          !p.mask.data || static_cast<const uint8_t*>(p.mask.data)[offset_in(p.mask, y, x)];
  });
}

}  // namespace tenon

#define TENON_PICTURE(T) \
  TENON_KERNEL(features_picture_##T, PictureParams) { tenon::take_picture<T>(p); }
TENON_PICTURE(f16)
TENON_PICTURE(f32)
