// The columns route, for any type and any size: a batch of pixels is sampled into a matrix, a plain product
// follows, and a last kernel applies the epilogue. All three matrices have the type of the sums.
//
//   columns [input channel][tap][pixel]   weights [output channel][input channel][tap]   sums [output channel][pixel]
#include "common/epilogue.cuh"
#include "positions.cuh"

namespace tenon {

// An item is one pixel and tap, for up to COLUMN_CHANNELS channels of one offset group.
template <class T>
TENON_DEVICE void sample_columns(const ColumnParams& p) {
  using Real = Sum<T>;
  const int64_t taps = p.kernel[0] * p.kernel[1],
                batches = (p.offset_group_channels + COLUMN_CHANNELS - 1) / COLUMN_CHANNELS;
  for_each_item(p.offset_groups * batches * taps * p.pixels, [&](int64_t item) {
    const int64_t pixel = item % p.pixels, tap = item / p.pixels % taps, batch = item / p.pixels / taps;
    const int64_t group = batch / batches, within = batch % batches * COLUMN_CHANNELS, shift = group * taps + tap;
    const Position at(p, pixel);
    const auto [rows, columns, mask] = Tap<T>(p, at, tap, shift);

    const int64_t* strides = p.input.strides;
    const int64_t first = group * p.offset_group_channels + within;
    for (int64_t channel = first; channel < first + min(int64_t{COLUMN_CHANNELS}, p.offset_group_channels - within);
         ++channel) {
      Real sum = 0;
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
        const int i = corner / 2, j = corner % 2;
        Real value = 0;
        if (rows.inside[i] && columns.inside[j]) {
          value = widen(*element<T>(p.input, at.image * strides[0] + channel * strides[1] +
                                                 (rows.first + i) * strides[2] + (columns.first + j) * strides[3]));
        }
        sum += rows.weights[i] * columns.weights[j] * value;
      }
      static_cast<Real*>(p.columns)[(channel * taps + tap) * p.pixels + pixel] = mask * sum;
    }
  });
}

template <class T>
TENON_DEVICE void copy_weights(const ColumnParams& p) {
  const int64_t taps = p.kernel[0] * p.kernel[1], *strides = p.weight.strides;
  for_each_item(p.output_channels * p.group_channels * taps, [&](int64_t item) {
    const int64_t tap = item % taps, channel = item / taps % p.group_channels, output = item / taps / p.group_channels;
    const int64_t offset =
        output * strides[0] + channel * strides[1] + tap / p.kernel[1] * strides[2] + tap % p.kernel[1] * strides[3];
    static_cast<Sum<T>*>(p.weights)[item] = widen(*element<T>(p.weight, offset));
  });
}

template <class T>
TENON_DEVICE void finish_columns(const ColumnParams& p) {
  for_each_item(p.output_channels * p.pixels, [&](int64_t item) {
    const Position at(p, item % p.pixels);
    finish_one<T>(p.epilogue, OutputRow::at(p.epilogue, true, at.image, at.y, at.x), item / p.pixels,
                  static_cast<Sum<T>*>(p.sums)[item]);
  });
}

}  // namespace tenon

#define TENON_COLUMNS(T)                                                                 \
  TENON_KERNEL(deform_columns_sample_##T, ColumnParams) { tenon::sample_columns<T>(p); } \
  TENON_KERNEL(deform_columns_weights_##T, ColumnParams) { tenon::copy_weights<T>(p); }  \
  TENON_KERNEL(deform_columns_finish_##T, ColumnParams) { tenon::finish_columns<T>(p); }
TENON_FOR_EACH_FLOAT(TENON_COLUMNS)
