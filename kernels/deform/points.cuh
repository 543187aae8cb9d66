// Where a point samples, and how the input's gradient is shared out among threads.
#pragma once

#include "common/epilogue.cuh"
#include "positions.cuh"

namespace tenon {

// One pixel of one point's patch.
template <class T>
struct PointTap {
  int64_t image, in_output;
  Span<Sum<T>> rows, columns;

  // `index` is image * count + point.
  TENON_DEVICE PointTap(const PointParams& p, int64_t index, uint32_t tap)
      : PointTap(p, quotient(index, p.count), index - quotient(index, p.count) * p.count, tap / p.patch[1],
                 tap % p.patch[1]) {}

  TENON_DEVICE PointTap(const PointParams& p, int64_t n, uint32_t point, uint32_t row, uint32_t column)
      : image(n),
        in_output(offset_in(p.output, n, point) + row * p.output.strides[3] + column * p.output.strides[4]),
        rows(span(p, n, point, 0, row)),
        columns(span(p, n, point, 1, column)) {}

  static TENON_DEVICE Span<Sum<T>> span(const PointParams& p, int64_t n, uint32_t point, int axis, int64_t tap) {
    constexpr int64_t kFar = int64_t{1} << 60;
    const int64_t at = n * p.points.strides[0] + point * p.points.strides[1] + (1 - axis) * p.points.strides[2],
                  shift = tap - (p.patch[axis] - 1) / 2;
    if (p.whole_bytes == 0) return {shift, load_mixed<T>(p.points, at), p.size[axis]};
    const int64_t whole = p.whole_bytes == 4 ? *element<int32_t>(p.points, at) : *element<int64_t>(p.points, at);
    Span<Sum<T>> single(shift + max(min(whole, kFar), -kFar), 0, p.size[axis]);
    single.inside[1] = false;
    return single;
  }

  // 0, or NaN for a point that is not a number.
  TENON_DEVICE Sum<T> blank() const { return (rows.weights[1] + columns.weights[1]) * 0; }

  TENON_DEVICE T& output(const PointParams& p, uint32_t channel) const {
    return static_cast<T*>(p.output.data)[in_output + channel * p.output.strides[2]];
  }

  // Calls `visit(offset in the tensor, 0 or 1 down, 0 or 1 across)` for the corners that are inside the image.
  template <class Visit>
  TENON_DEVICE void for_each_corner(const Strided& t, uint32_t channel, Visit visit) const {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if (rows.inside[k / 2] && columns.inside[k % 2])
        visit(image * t.strides[0] + channel * t.strides[1] + (rows.first + k / 2) * t.strides[2] +
                  (columns.first + k % 2) * t.strides[3],
              k / 2, k % 2);
    }
  }
};

// Up to POINT_RUN adjacent channels of one pixel. Runs are numbered in the order in which `grad_input` is stored.
struct PixelRun {
  Position at;
  uint32_t channel;

  static TENON_DEVICE uint32_t of_pixel(const PointParams& p) { return (p.channels + POINT_RUN - 1) / POINT_RUN; }
  static TENON_DEVICE int64_t count(const PointParams& p) { return pixels(p) * of_pixel(p); }

  static TENON_DEVICE PixelRun numbered(const PointParams& p, int64_t index) {
    const bool adjacent = p.grad_input.strides[1] == 1;
    const uint32_t run = adjacent ? take(index, of_pixel(p)) : quotient(index, pixels(p));
    return {Position(p.size, adjacent ? index : index - run * pixels(p)), run * POINT_RUN};
  }

  template <class T>
  TENON_DEVICE void store(const PointParams& p, const Strided& target, const Sum<T> (&values)[POINT_RUN]) const {
    store_run(element<T>(target, at.in(target, channel)), target.strides[1], p.channels - channel,
              narrow_all<T, POINT_RUN>(values, 1));
  }

 private:
  static TENON_DEVICE int64_t pixels(const PointParams& p) { return p.batch * p.size[0] * p.size[1]; }
};

}  // namespace tenon

#define TENON_POINT_STAGE(stage, T) \
  TENON_KERNEL(deform_points_##stage##_##T, PointParams) { tenon::stage<T>(p); }
