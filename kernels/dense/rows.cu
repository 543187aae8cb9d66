// The layers that need no product: layer norm with GELU, and average pooling. Both move whole chunks.
#include "common/epilogue.cuh"
#include "common/fast_math.cuh"
#include "rows.cuh"

namespace tenon {

template <class T>
TENON_DEVICE void store_chunk(Chunk* target, const Vector<float, kChunkElements<T>>& values) {
  *target = bit_cast<Chunk>(narrow_all<T, kChunkElements<T>>(values.at, 1));
}

// In place, with PyTorch's epsilon. A warp takes a row, and finds it in the cache after the first pass.
template <class T>
TENON_DEVICE void layer_norm_gelu(const NormParams& p) {
  constexpr int N = kChunkElements<T>;
  for_each_item(int64_t{32} * p.rows.count, [&](int64_t item) {
    if (!has_row(p.rows, item / 32)) return;
    Chunk* const chunks = reinterpret_cast<Chunk*>(row_of<T>(p.rows, item / 32));
    const auto mean_of = [&](auto term) {
      float sum = 0;
#pragma unroll 2
      for (uint32_t c = item % 32; c < p.channels / N; c += 32) {
        const auto values = widen_chunk<T>(chunks[c]);
#pragma unroll
        for (float value : values.at) sum += term(value);
      }
      return __fdividef(warp_sum(sum), p.channels);
    };
    const float mean = mean_of([](float x) { return x; });
    const float factor = rsqrtf(mean_of([&](float x) { return (x - mean) * (x - mean); }) + 1e-5f);
    for (uint32_t c = item % 32; c < p.channels / N; c += 32) {
      auto values = widen_chunk<T>(chunks[c]);
      const auto scale = reinterpret_cast<const Vector<float, N>*>(p.scale)[c],
                 shift = reinterpret_cast<const Vector<float, N>*>(p.shift)[c];
#pragma unroll
      for (int i = 0; i < N; ++i) values.at[i] = gelu((values.at[i] - mean) * factor * scale.at[i] + shift.at[i]);
      store_chunk<T>(chunks + c, values);
    }
  });
}

// A thread for each chunk of the output.
template <class T>
TENON_DEVICE void pool(const PoolParams& p) {
  const uint32_t chunks = p.channels / kChunkElements<T>;
  for_each_item(int64_t{p.output.count} * chunks, [&](int64_t item) {
    const uint32_t chunk = take(item, chunks), pixel = item, width = p.input.span.value;
    const uint32_t corner = (pixel / p.output.span * width + pixel % p.output.span) * p.side;
    Vector<float, kChunkElements<T>> means = {};
#pragma unroll 4
    for (uint32_t at = 0; at < p.side * p.side; ++at) {
      const auto values = widen_chunk<T>(
          reinterpret_cast<const Chunk*>(row_of<T>(p.input, corner + at / p.side * width + at % p.side))[chunk]);
#pragma unroll
      for (int i = 0; i < kChunkElements<T>; ++i) means.at[i] += values.at[i] * (1.0f / (p.side * p.side));
    }
    store_chunk<T>(reinterpret_cast<Chunk*>(row_of<T>(p.output, pixel)) + chunk, means);
  });
}

}  // namespace tenon

#define TENON_ROWS(T)                                                        \
  TENON_KERNEL(dense_norm_##T, NormParams) { tenon::layer_norm_gelu<T>(p); } \
  TENON_KERNEL(dense_pool_##T, PoolParams) { tenon::pool<T>(p); }
TENON_ROWS(f16)
TENON_ROWS(f32)
