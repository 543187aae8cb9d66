// Sampling at points, and its gradients. The deterministic mode leaves the input's to points_ordered.cu.
#include "points.cuh"

namespace tenon {

// Neighbouring threads take neighbouring channels if those are adjacent in `map`, and else neighbouring taps.
template <class T, class Body>
TENON_DEVICE void for_each_sample(const PointParams& p, const Strided& map, Body body) {
  const uint32_t taps = p.patch[0] * p.patch[1], lanes = (p.channels + POINT_CHANNELS - 1) / POINT_CHANNELS;
  for_each_item(p.batch * p.count * taps * lanes, [&](int64_t item) {
    const bool adjacent = map.strides[1] == 1;
    const uint32_t fast = take(item, adjacent ? lanes : taps), slow = take(item, adjacent ? taps : lanes);
    const PointTap<T> tap(p, item, adjacent ? slow : fast);
    for (uint32_t channel = adjacent ? fast : slow; channel < p.channels; channel += lanes) body(tap, channel);
  });
}

template <class T>
TENON_DEVICE void read(const PointParams& p) {
  for_each_sample<T>(p, p.input, [&](const PointTap<T>& tap, uint32_t channel) {
    Sum<T> sum = tap.blank();
    tap.for_each_corner(p.input, channel, [&](int64_t at, int y, int x) {
      sum += tap.rows.weights[y] * tap.columns.weights[x] * widen(*element<T>(p.input, at));
    });
    tap.output(p, channel) = narrow<T>(sum);
  });
}

// A warp to a point.
template <class T>
TENON_DEVICE void slopes(const PointParams& p) {
  for_each_item(p.batch * p.count * 32, [&](int64_t item) {
    Sum<T> along[2] = {};
    for (uint32_t index = 0; p.channels > 0 && index < p.patch[0] * p.patch[1]; ++index) {
      const PointTap<T> tap(p, item / 32, index);
      along[0] += tap.blank(), along[1] += tap.blank();
      for (uint32_t channel = item % 32; channel < p.channels; channel += 32) {
        tap.for_each_corner(p.input, channel, [&](int64_t at, int y, int x) {
          const Sum<T> product = widen(*element<T>(p.input, at)) * widen(tap.output(p, channel));
          along[0] += (x ? product : -product) * tap.rows.weights[y],
              along[1] += (y ? product : -product) * tap.columns.weights[x];
        });
      }
    }
    const uint32_t lane = take(item, 32), point = take(item, p.count);
#pragma unroll
    for (int axis = 0; axis < 2; ++axis) {
      const Sum<T> total = warp_sum(along[axis]);
      const int64_t* strides = p.grad_points.strides;
      if (lane == 0) store_mixed<T>(p.grad_points, item * strides[0] + point * strides[1] + axis * strides[2], total);
    }
  });
}

template <class T>
TENON_DEVICE void clear(const PointParams& p) {
  for_each_item(PixelRun::count(p), [&](int64_t run) { PixelRun::numbered(p, run).store<Sum<T>>(p, p.sums, {}); });
}

template <class T>
TENON_DEVICE void round(const PointParams& p) {
  for_each_item(PixelRun::count(p), [&](int64_t index) {
    const auto run = PixelRun::numbered(p, index);
    const float* const first = element<float>(p.sums, run.at.in(p.sums, run.channel));
    float sums[POINT_RUN];
#pragma unroll
    for (uint32_t i = 0; i < POINT_RUN; ++i) sums[i] = run.channel + i < p.channels ? first[i * p.sums.strides[1]] : 0;
    run.store<T>(p, p.grad_input, sums);
  });
}

template <class T>
TENON_DEVICE void spread(const PointParams& p) {
  for_each_sample<T>(p, p.sums, [&](const PointTap<T>& tap, uint32_t channel) {
    const Sum<T> incoming = widen(tap.output(p, channel));
    tap.for_each_corner(p.sums, channel, [&](int64_t at, int y, int x) {
      atomicAdd(element<Sum<T>>(p.sums, at), tap.rows.weights[y] * tap.columns.weights[x] * incoming);
    });
  });
}

}  // namespace tenon

#define TENON_POINTS(T) \
  TENON_POINT_STAGE(read, T) TENON_POINT_STAGE(slopes, T) TENON_POINT_STAGE(clear, T) TENON_POINT_STAGE(spread, T)
TENON_FOR_EACH_FLOAT(TENON_POINTS)
TENON_POINT_STAGE(round, f16)
TENON_POINT_STAGE(round, bf16)
