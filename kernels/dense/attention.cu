// softmax(queries * keys) * values for each head, without the matrix. The queries carry any scale.
//
// A block owns ATTENTION_ROWS queries of one head and one segment, and each of its warps sixteen of them. The keys and
// values arrive a batch at a time in two slots of shared memory, whose rows are padded against bank conflicts. A
// batch's similarities never leave the registers: a product's sums lie just where the next product wants its rows.
#include "common/fragment.cuh"
#include "rows.cuh"

namespace tenon {

template <class T, int kHead>
struct KeyBatch {
  static constexpr int kKeys = 128 / sizeof(T), kChunks = kHead / kChunkElements<T>;
  Chunk keys[kKeys][kChunks + 1], values[kKeys][kChunks + 1];

  // Rows past `count` are zeros.
  TENON_DEVICE void fill(const AttentionParams& p, int64_t first_row, uint32_t count) {
#pragma unroll
    for (uint32_t item = 0; item < kKeys * kChunks; item += STAGED_THREADS) {
      const uint32_t key = (item + threadIdx.x) / kChunks, chunk = threadIdx.x % kChunks;
      const uint32_t column = blockIdx.y * kHead + chunk * kChunkElements<T>;
      copy_if(key < count, &keys[key][chunk], row_of<T>(p.keys, first_row + key) + column);
      copy_if(key < count, &values[key][chunk], row_of<T>(p.values, first_row + key) + column);
    }
    commit_copies();
  }

  TENON_DEVICE void compare(const Chunk (&queries)[kChunks / 2], float (&similarities)[kKeys / 2]) const {
    const uint32_t lane = threadIdx.x % 32;
#pragma unroll
    for (int slice = 0; slice < kChunks / 2; ++slice) {
      const RowFragment<T> rows(queries[slice]);
#pragma unroll
      for (int j = 0; j < kKeys / 16; ++j) {
        const Chunk* named = &keys[16 * j + lane / 16 * 8 + lane % 8][2 * slice + lane / 8 % 2];
        add_product(similarities + 8 * j, rows, ColumnFragment<T>(load_fragment(named)));
      }
    }
  }

  TENON_DEVICE void add_values(const float (&weights)[kKeys / 2], float (&sums)[kHead / 2]) const {
    const uint32_t lane = threadIdx.x % 32;
    constexpr int kStepKeys = 2 * kChunkElements<T>;
#pragma unroll
    for (int step = 0; step < kKeys / kStepKeys; ++step) {
      const float* w = weights + step * kStepKeys / 2;
      if constexpr (sizeof(T) == 2) {
        const RowFragment<T> rows(Chunk{
            {pack_pair<T>(w[0], w[1]), pack_pair<T>(w[2], w[3]), pack_pair<T>(w[4], w[5]), pack_pair<T>(w[6], w[7])}});
#pragma unroll
        for (int j = 0; j < kHead / 16; ++j)
          add_product(sums + 8 * j, rows,
                      ColumnFragment<T>(load_transposed_fragment(&values[16 * step + lane % 16][2 * j + lane / 16])));
      } else {
        // Lane t has the weights of keys 2t and 2t + 1, so the even keys count as the first chunk.
        const RowFragment<T> rows(bit_cast<Chunk>(Vector<float, 4>{{w[0], w[2], w[1], w[3]}}));
        const auto word = [&](int odd, int column) {
          return values[8 * step + 2 * quad_lane() + odd][column / 4 + lane / 16].at[lane / 4 % 4];
        };
#pragma unroll
        for (int c = 0; c < kHead; c += 16)
          add_product(sums + c / 2, rows,
                      ColumnFragment<T>(Chunk{{word(0, c), word(1, c), word(0, c + 8), word(1, c + 8)}}));
      }
    }
  }
};

template <class T, int kHead>
TENON_DEVICE void attend(const AttentionParams& p) {
  using Batch = KeyBatch<T, kHead>;
  constexpr int kKeys = Batch::kKeys;
  __shared__ Batch batches[2];
  const uint32_t span = p.queries.span.value, source = p.crosses ? gridDim.z - 1 - blockIdx.z : blockIdx.z;
  const uint32_t first_row = blockIdx.z * span + blockIdx.x * ATTENTION_ROWS, keys = p.keys.counts[source];
  if (!has_row(p.queries, first_row)) return;
  batches[0].fill(p, source * span, keys);

  // 1. Load the queries straight into their places.
  const auto own_row = [&](int r) { return first_row + threadIdx.x / 32 * 16 + 8 * r + threadIdx.x % 32 / 4; };
  Chunk queries[Batch::kChunks / 2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const bool present = has_row(p.queries, own_row(r));
    const auto* chunks = reinterpret_cast<const Chunk*>(row_of<T>(p.queries, own_row(r)) + blockIdx.y * kHead);
#pragma unroll
    for (int c = 0; c < Batch::kChunks; ++c) queries[c / 2].at[c % 2 * 2 + r] = present ? chunks[c].at[quad_lane()] : 0;
  }

  // Sum i belongs to row i / 2 % 2. A lane's totals are those of its own keys.
  float sums[kHead / 2] = {}, tops[2] = {-INFINITY, -INFINITY}, totals[2] = {};
#pragma unroll 1
  for (uint32_t first = 0; first < keys; first += kKeys) {
    // 2. Compare with one batch while the next arrives.
    wait_for_copies<0>();
    __syncthreads();
    const Batch& batch = batches[first / kKeys % 2];
    if (first + kKeys < keys)
      batches[1 - first / kKeys % 2].fill(p, source * span + first + kKeys, keys - first - kKeys);
    float weights[kKeys / 2] = {};
    batch.compare(queries, weights);
#pragma unroll
    for (int i = 0; i < kKeys / 2 && first + kKeys > keys; ++i) {
      if (first + i / 4 * 8 + 2 * quad_lane() + i % 2 >= keys) weights[i] = -INFINITY;
    }

    // 3. Exponentiate beside the largest similarity so far, and bring the earlier sums to that scale.
    float factors[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float top = tops[r];
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) top = fmaxf(top, weights[sum_index(r, i)]);
      top = across_quad(top, [](float a, float b) { return fmaxf(a, b); });
      factors[r] = __expf(tops[r] - top), tops[r] = top, totals[r] *= factors[r];
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i)
        totals[r] += weights[sum_index(r, i)] = __expf(weights[sum_index(r, i)] - top);
    }

    // 4. Add the values, outside the tensor cores, which truncate.
    float fresh[kHead / 2] = {};
    batch.add_values(weights, fresh);
#pragma unroll
    for (int i = 0; i < kHead / 2; ++i) sums[i] = sums[i] * factors[i / 2 % 2] + fresh[i];
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float total = across_quad(totals[r], [](float a, float b) { return a + b; }),
                factor = keys > 0 ? 1 / total : 0;
    if (!has_row(p.queries, own_row(r))) continue;
    auto* const pairs = reinterpret_cast<Vector<T, 2>*>(row_of<T>(p.output, own_row(r)) + blockIdx.y * kHead);
#pragma unroll
    for (int j = 0; j < kHead / 8; ++j)
      pairs[4 * j + quad_lane()] = {
          {narrow<T>(factor * sums[4 * j + 2 * r]), narrow<T>(factor * sums[4 * j + 2 * r + 1])}};
  }
}

}  // namespace tenon

#define TENON_ATTENTION(T, head) \
  TENON_BOUNDED_KERNEL(dense_attention_##T##_##head, AttentionParams, STAGED_THREADS) { tenon::attend<T, head>(p); }
TENON_ATTENTION(f16, 32)
TENON_ATTENTION(f16, 64)
TENON_ATTENTION(f32, 32)
TENON_ATTENTION(f32, 64)
