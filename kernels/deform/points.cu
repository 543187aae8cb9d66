// Sampling at points, and its gradients.
#include "common/scan.cuh"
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

// Calls `body(position, channel)` for each element of the input, in the order in which `grad_input` is stored.
template <class Body>
TENON_DEVICE void for_each_element(const PointParams& p, Body body) {
  const int64_t pixels = p.batch * p.size[0] * p.size[1];
  for_each_item(pixels * p.channels, [&](int64_t item) {
    const bool adjacent = p.grad_input.strides[1] == 1;
    const int64_t channel = adjacent ? take(item, p.channels) : quotient(item, pixels);
    body(Position(p.size, adjacent ? item : item - channel * pixels), channel);
  });
}

template <class T>
TENON_DEVICE void clear(const PointParams& p) {
  for_each_element(p,
                   [&](const Position& at, int64_t channel) { *element<Sum<T>>(p.sums, at.in(p.sums, channel)) = 0; });
}

template <class T>
TENON_DEVICE void round(const PointParams& p) {
  for_each_element(p, [&](const Position& at, int64_t channel) {
    *element<T>(p.grad_input, at.in(p.grad_input, channel)) =
        narrow<T>(*element<Sum<T>>(p.sums, at.in(p.sums, channel)));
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

// A rectangle of one image.
struct PointTile {
  int64_t image, left, top;

  TENON_DEVICE PointTile(const PointParams& p, int64_t index)
      : image(index), left(take(image, p.tiles[1]) * p.tile_size[1]), top(take(image, p.tiles[0]) * p.tile_size[0]) {}

  // Whether it meets the pixels from (y, x) to `reach` further along each axis.
  TENON_DEVICE bool meets(const PointParams& p, int64_t y, int64_t x, const uint32_t (&reach)[2]) const {
    return y + reach[0] >= top && y < top + p.tile_size[0] && x + reach[1] >= left && x < left + p.tile_size[1];
  }
};

// A thread owns one channel of the pixels whose row and column have its parities. Each sample has one such corner, so
// every pixel gets its terms from one thread, in the order of the points.
template <class T>
TENON_DEVICE void spread_listed(const PointParams& p, const PointTile& tile, const uint32_t* points, uint32_t count) {
  for (int64_t item = threadIdx.x; item < int64_t{4} * p.channels; item += BLOCK_THREADS) {
    // Neighbouring threads take what is adjacent in memory.
    const bool by_channel = p.sums.strides[1] == 1;
    const uint32_t channel = by_channel ? item % p.channels : item / 4,
                   parities = by_channel ? item / p.channels : item % 4;
    auto* const sums = element<Sum<T>>(p.sums, tile.image * p.sums.strides[0] + channel * p.sums.strides[1]);
    for (uint32_t listed = 0; listed < count; ++listed) {
      for (uint32_t index = 0; index < p.patch[0] * p.patch[1]; ++index) {
        const PointTap<T> tap(p, tile.image, points[listed], index / p.patch[1], index % p.patch[1]);
        const bool down = (tap.rows.first ^ parities >> 1) & 1, across = (tap.columns.first ^ parities) & 1;
        const int64_t y = tap.rows.first + down, x = tap.columns.first + across;
        if (!tap.rows.is_inside(down) || !tap.columns.is_inside(across) || !tile.meets(p, y, x, {0, 0})) continue;
        sums[y * p.sums.strides[2] + x * p.sums.strides[3]] +=
            tap.rows.weight(down) * tap.columns.weight(across) * widen(tap.output(p, channel));
      }
    }
  }
}

// The deterministic mode. A block owns a tile, and lists in order the points whose patches meet it.
template <class T>
TENON_DEVICE void spread_in_order(const PointParams& p) {
  constexpr uint32_t kEach = 4, kRound = kEach * BLOCK_THREADS;
  __shared__ uint32_t listed[2 * kRound];
  for (int64_t index = blockIdx.x; index < p.batch * p.tiles[0] * p.tiles[1]; index += gridDim.x) {
    const PointTile tile(p, index);
    for (uint32_t round = 0, count = 0; round < p.count; round += kRound) {
      // 1. Test a few neighbouring points in each thread.
      const uint32_t first = round + threadIdx.x * kEach;
      uint32_t hits = 0;
#pragma unroll
      for (uint32_t i = 0; i < kEach; ++i) {
        const PointTap<T> corner(p, tile.image, min(first + i, p.count - 1), 0, 0);
        hits |= (first + i < p.count && tile.meets(p, corner.rows.first, corner.columns.first, p.patch)) << i;
      }

      // 2. Append the hits.
      const Scanned places = block_scan(__popc(hits));
      for (uint32_t place = count + places.before; hits != 0; hits &= hits - 1)
        listed[place++] = first + __ffs(hits) - 1;
      count += places.total;
      __syncthreads();

      // 3. Spread them at the end, or when another round might not fit.
      if (count > kRound || round + kRound >= p.count) spread_listed<T>(p, tile, listed, count), count = 0;
    }
  }
}

}  // namespace tenon

#define TENON_POINT_STAGE(stage, T) \
  TENON_KERNEL(deform_points_##stage##_##T, PointParams) { tenon::stage<T>(p); }
#define TENON_POINTS(T)        \
  TENON_POINT_STAGE(read, T)   \
  TENON_POINT_STAGE(slopes, T) \
  TENON_POINT_STAGE(clear, T) TENON_POINT_STAGE(spread, T) TENON_POINT_STAGE(spread_in_order, T)
TENON_FOR_EACH_FLOAT(TENON_POINTS)
TENON_POINT_STAGE(round, f16)
TENON_POINT_STAGE(round, bf16)
