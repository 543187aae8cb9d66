// softmax(queries * keys) * values for each head, without the matrix. The queries carry any scale.
//
// A block owns kRows queries of one head and one segment. The keys and values pass through a ring in shared memory, a
// batch at a time. Each warp takes some strips of sixteen queries through its part of every batch, and at the end the
// warps with the same queries join their sums. The similarities never leave the registers: a product's sums lie just
// where the next product wants its rows.
#include "common/epilogue.cuh"
#include "common/fast_math.cuh"
#include "common/fragment.cuh"
#include "common/stage.cuh"
#include "rows.cuh"

namespace tenon {

// A strip's sums of weighted values so far. Sum i belongs to row i / 2 % 2.
template <int kHead>
struct Attended {
  // A row's weights are relative to 2^top. The top starts finite, since a warp may meet no key at all.
  float tops[2] = {-0x1p126f, -0x1p126f};
  // Of this lane's own keys.
  float totals[2] = {};
  float sums[kHead / 2] = {};

  TENON_DEVICE void raise(int r, float top) {
    top = fmaxf(top, tops[r]);
    const float factor = power_of_two(tops[r] - top);
    tops[r] = top, totals[r] *= factor;
#pragma unroll
    for (int i = 0; i < kHead / 4; ++i) sums[sum_index(r, i)] *= factor;
  }

  // Turns similarities into weights.
  template <int N>
  TENON_DEVICE void exponentiate(float (&values)[N]) {
    // Float16 has room for weights of up to 2^kSlack, so a top seldom has to move.
    constexpr float kSlack = 8;
    float highest[2] = {values[0], values[2]};
#pragma unroll
    for (int i = 2; i < N; ++i) highest[i % 2] = fmaxf(highest[i % 2], values[sum_index(i % 2, i / 2)]);
    const auto excess = [&](int r, float value) { return fmaf(value, kLog2E, -tops[r]); };
    if (__any_sync(kAllLanes, fmaxf(excess(0, highest[0]), excess(1, highest[1])) > kSlack)) {
#pragma unroll
      for (int r = 0; r < 2; ++r)
        raise(r, kLog2E * across_quad(highest[r], [](float a, float b) { return fmaxf(a, b); }));
    }
#pragma unroll
    for (int i = 0; i < N; ++i) totals[i / 2 % 2] += values[i] = power_of_two(excess(i / 2 % 2, values[i]));
  }

  TENON_DEVICE void join(const Attended& other) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      raise(r, other.tops[r]);
      const float factor = power_of_two(other.tops[r] - tops[r]);
      totals[r] += factor * other.totals[r];
#pragma unroll
      for (int i = 0; i < kHead / 4; ++i) sums[sum_index(r, i)] += factor * other.sums[sum_index(r, i)];
    }
  }
};

template <class T, int kHead, int kRows, int kThreads>
class Attention {
 public:
  static TENON_DEVICE void run(const AttentionParams& p) {
    const uint32_t span = p.queries.span.value, source = p.crosses ? gridDim.z - 1 - blockIdx.z : blockIdx.z;
    const uint32_t first_row = blockIdx.z * span + blockIdx.x * kRows, keys = p.keys.counts[source];
    const uint32_t end = blockIdx.z * span + p.queries.counts[blockIdx.z];
    if (first_row >= end) return;
    Ring ring(p, source * span, keys);

    // 1. Load the queries straight into their places.
    const auto own_row = [&](int s, int r) {
      return first_row + (threadIdx.x / 32 % kQueryWarps * kStrips + s) * 16 + 8 * r + threadIdx.x % 32 / 4;
    };
    Chunk queries[kStrips][kChunks / 2];
#pragma unroll
    for (int row = 0; row < 2 * kStrips; ++row) {
      const int s = row / 2, r = row % 2;
      const bool present = own_row(s, r) < end;
      const auto* chunks = reinterpret_cast<const Chunk*>(row_of<T>(p.queries, own_row(s, r)) + blockIdx.y * kHead);
#pragma unroll
      for (int c = 0; c < kChunks; ++c) queries[s][c / 2].at[c % 2 * 2 + r] = present ? chunks[c].at[quad_lane()] : 0;
    }

    // 2. Attend to one batch while the next ones arrive.
    Strip strips[kStrips];
    if constexpr (kByGroups) attend_as_group(ring, keys, queries[0], strips[0]);
    else attend(ring, keys, queries, strips);

    // 3. Join the parts, and divide by the totals.
    if (!join_parts(strips)) return;
#pragma unroll
    for (int row = 0; row < 2 * kStrips; ++row) {
      const int s = row / 2, r = row % 2;
      const float total = across_quad(strips[s].totals[r], [](float a, float b) { return a + b; }),
                  factor = keys > 0 ? 1 / total : 0;
      if (own_row(s, r) >= end) continue;
      auto* const pairs = reinterpret_cast<Vector<T, 2>*>(row_of<T>(p.output, own_row(s, r)) + blockIdx.y * kHead);
      const float* const sums = strips[s].sums + 2 * r;
#pragma unroll
      for (int j = 0; j < kHead / 8; ++j)
        pairs[4 * j + quad_lane()] = {{narrow<T>(factor * sums[4 * j]), narrow<T>(factor * sums[4 * j + 1])}};
    }
  }

 private:
  using Strip = Attended<kHead>;
  static constexpr bool kByGroups = kThreads == 512;
  // The batches on their way. Groups keep a batch's values one turn longer.
  static constexpr int kAhead = ATTENTION_SLOTS - 1 - kByGroups;
  // A second strip halves a warp's reads of shared memory. Float32 has no registers for it.
  static constexpr int kStrips = sizeof(T) == 2 && kThreads == 256 ? 2 : 1;
  static constexpr int kQueryWarps = kRows / 16 / kStrips, kParts = kThreads / 32 / kQueryWarps;
  static constexpr int kBatchKeys = kByGroups ? 64 * kParts : kThreads / sizeof(T), kKeys = kBatchKeys / kParts;
  static constexpr int kChunks = kHead / kChunkElements<T>;

  static TENON_DEVICE uint32_t part() { return threadIdx.x / 32 / kQueryWarps; }

  // A slot has a batch's keys, and then its values.
  static constexpr uint32_t kValues = kBatchKeys * kChunks, kSlotChunks = 2 * kValues;

  static TENON_DEVICE Chunk* first_slot() {
    return static_cast<Chunk*>(__cvta_shared_to_generic(first_stage_address()));
  }

  // Swizzled, so that one chunk of eight keys in a row covers all the banks.
  static TENON_DEVICE uint32_t place(uint32_t first_key, uint32_t key, uint32_t chunk) {
    return (first_key + key) * kChunks + (chunk ^ (kChunks < 8 ? key / 2 % 4 : key % 8));
  }

  // A thread copies one chunk of every kStep-th key and value. Rows past the count are zeros.
  class Ring {
   public:
    TENON_DEVICE Ring(const AttentionParams& p, uint32_t first_row, uint32_t keys) : p_(p), left_(keys) {
      const uint32_t column = blockIdx.y * kHead + threadIdx.x % kChunks * kChunkElements<T>;
      keys_ = row_of<T>(p.keys, first_row + own()) + column, values_ = row_of<T>(p.values, first_row + own()) + column;
#pragma unroll
      for (int batch = 0; batch < kAhead; ++batch) refill();
    }

    // Where the next batch starts, once it has arrived and every warp is done with the slot that is filled next.
    TENON_DEVICE uint32_t next() {
      wait_for_copies<kAhead - 1>();
#ifdef TENON_HOPPER
      if constexpr (kByGroups) fence_async_proxy();
#endif
      __syncthreads();
      return current_ = after(current_);
    }

    TENON_DEVICE void refill() {
      Chunk* const target = first_slot() + free_ + place(0, own(), threadIdx.x % kChunks);
#pragma unroll
      for (int key = 0; key < kBatchKeys && left_ > 0; key += kStep) {
        copy_if(int(own()) < left_ - key, target + key * kChunks, keys_);
        copy_if(int(own()) < left_ - key, target + key * kChunks + kValues, values_);
        keys_ += kStep * p_.keys.pitch, values_ += kStep * p_.values.pitch;
      }
      commit_copies();
      left_ -= kBatchKeys, free_ = after(free_);
    }

   private:
    static constexpr int kStep = kThreads / kChunks;
    static constexpr uint32_t kLastSlot = (ATTENTION_SLOTS - 1) * kSlotChunks;

    static TENON_DEVICE uint32_t own() { return threadIdx.x / kChunks; }
    static TENON_DEVICE uint32_t after(uint32_t slot) { return slot == kLastSlot ? 0 : slot + kSlotChunks; }

    const AttentionParams& p_;
    const T *keys_, *values_;
    int left_;
    uint32_t current_ = kLastSlot, free_ = 0;
  };

  static TENON_DEVICE void attend(Ring& ring, int keys, const Chunk (&queries)[kStrips][kChunks / 2],
                                  Strip (&strips)[kStrips]) {
#pragma unroll 1
    for (int left = keys; left > 0; left -= kBatchKeys) {
      const Chunk* const own_keys = first_slot() + ring.next() + part() * kKeys * kChunks;
      ring.refill();
      float weights[kStrips][kKeys / 2];
      compare(own_keys, queries, weights);
      hide_past(left - int(part() * kKeys), weights);
#pragma unroll
      for (int s = 0; s < kStrips; ++s) strips[s].exponentiate(weights[s]);
      add_values(own_keys + kValues, weights, strips);
    }
  }

  // Four warps take their 64 queries through 64 keys together. They add one batch's values along with the next one's
  // comparison. Every other group lags by half a turn, so that it exponentiates while the others multiply.
  static TENON_DEVICE void attend_as_group(Ring& ring, int keys, const Chunk (&queries)[4], Strip& strip) {
#ifdef TENON_HOPPER
    const uint32_t own_first = uniform(part()) * kKeys, first_line = first_stage_address() + own_first * kLineBytes;
    const bool lags = own_first / kKeys % 2;
    // Were they left undefined, CUDA 12 would wait for every product.
    float similarities[1][32] = {};
    uint32_t weights[4][4];
    const auto weigh = [&](int left) {
      hide_past(left - int(own_first), similarities);
      strip.exponentiate(similarities[0]);
#pragma unroll
      for (int i = 0; i < 16; ++i)
        weights[i / 4][i % 4] = pack_pair<f16>(similarities[0][2 * i], similarities[0][2 * i + 1]);
    };
    uint64_t batch = 0;
#pragma unroll 1
    for (int left = keys;; left -= kBatchKeys) {
      const uint64_t values = batch + kValues;
      const bool adds = left < keys, compares = left > 0;
      if (compares) batch = swizzled_descriptor(first_line + ring.next() * CHUNK_BYTES);
      if (lags) ring.refill();
      if (lags && adds) weigh(left + kBatchKeys);
      // The compiler would wait for every product, were a wait not in the same branch as they are.
      if (adds) {
        pin(weights), pin(strip.sums);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 4; ++i) wgmma<f16, 64, true, true>(strip.sums, weights[i], values + 16 * i * kChunks);
        wgmma_commit();
        wgmma_wait();
        pin(strip.sums);
      }
      if (!compares) break;
      wgmma_fence();
      wgmma<f16, 64, false>(similarities[0], queries[0].at, batch);
#pragma unroll
      for (int slice = 1; slice < 4; ++slice) wgmma<f16, 64>(similarities[0], queries[slice].at, batch + 2 * slice);
      wgmma_commit();
      if (!lags) ring.refill();
      wgmma_wait();
      pin(similarities);
      if (!lags) weigh(left);
    }
#endif
  }

  static TENON_DEVICE void compare(const Chunk* keys, const Chunk (&queries)[kStrips][kChunks / 2],
                                   float (&similarities)[kStrips][kKeys / 2]) {
    const uint32_t lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kStrips * kKeys / 2; ++i) similarities[i % kStrips][i / kStrips] = 0;
#pragma unroll
    for (int slice = 0; slice < kChunks / 2; ++slice) {
#pragma unroll
      for (int j = 0; j < kKeys / 16; ++j) {
        const ColumnFragment<T> columns(
            load_fragment(keys + place(16 * j, lane / 16 * 8 + lane % 8, 2 * slice + lane / 8 % 2)));
#pragma unroll
        for (int s = 0; s < kStrips; ++s)
          add_product(similarities[s] + 8 * j, RowFragment<T>(queries[s][slice]), columns);
      }
    }
  }

  static TENON_DEVICE void hide_past(int count, float (&similarities)[kStrips][kKeys / 2]) {
    if (count >= kKeys) return;
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
#pragma unroll
      for (int s = 0; s < kStrips; ++s) {
        if (int(i / 4 * 8 + 2 * quad_lane() + i % 2) >= count) similarities[s][i] = -INFINITY;
      }
    }
  }

  static TENON_DEVICE void add_values(const Chunk* values, const float (&weights)[kStrips][kKeys / 2],
                                      Strip (&strips)[kStrips]) {
    const uint32_t lane = threadIdx.x % 32;
    if constexpr (sizeof(T) == 2) {
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
        for (int j = 0; j < kHead / 16; ++j) {
          const ColumnFragment<T> columns(load_transposed_fragment(values + place(key, lane % 16, 2 * j + lane / 16)));
#pragma unroll
          for (int s = 0; s < kStrips; ++s)
            add_product(strips[s].sums + 8 * j,
                        RowFragment<T>(bit_cast<Chunk>(narrow_all<T, 8>(weights[s] + key / 2, 1))), columns);
        }
      }
    } else {
      // Tensor cores truncate as they add, so each batch starts from zero.
      float fresh[kHead / 2] = {};
#pragma unroll
      for (int key = 0; key < kKeys; key += 8) {
        // Lane t has the weights of keys 2t and 2t + 1, so the even keys count as the first chunk.
        const float* w = weights[0] + key / 2;
        const RowFragment<T> rows(bit_cast<Chunk>(Vector<float, 4>{{w[0], w[2], w[1], w[3]}}));
        const auto word = [&](int odd, int column) {
          return values[place(key, 2 * quad_lane() + odd, column / 4 + lane / 16)].at[lane / 4 % 4];
        };
#pragma unroll
        for (int c = 0; c < kHead; c += 16)
          add_product(fresh + c / 2, rows,
                      ColumnFragment<T>(Chunk{{word(0, c), word(1, c), word(0, c + 8), word(1, c + 8)}}));
      }
#pragma unroll
      for (int i = 0; i < kHead / 2; ++i) strips[0].sums[i] += fresh[i];
    }
  }

  // Through the ring's memory. Returns whether this warp has the result.
  static TENON_DEVICE bool join_parts(Strip (&strips)[kStrips]) {
    if (kParts == 1) return true;
    // An odd number of chunks keeps the lanes' banks apart.
    using Passed = Vector<float, sizeof(Strip) / sizeof(float)>;
    static_assert(kThreads * kStrips * sizeof(Passed) <= ATTENTION_SLOTS * kSlotChunks * CHUNK_BYTES);
    const auto passed = [&](int s, uint32_t thread) -> Passed& {
      return reinterpret_cast<Passed*>(first_slot())[s * kThreads + thread];
    };
    __syncthreads();
#pragma unroll
    for (int s = 0; s < kStrips && part() > 0; ++s) passed(s, threadIdx.x) = bit_cast<Passed>(strips[s]);
    __syncthreads();
    if (part() > 0) return false;
#pragma unroll
    for (int other = 1; other < kParts; ++other) {
#pragma unroll
      for (int s = 0; s < kStrips; ++s)
        strips[s].join(bit_cast<Strip>(Passed(passed(s, threadIdx.x + other * 32 * kQueryWarps))));
    }
    return true;
  }
};

}  // namespace tenon

// Older chips lack the shared memory for the larger blocks.
#define TENON_ATTENTION(T, head, rows, threads)                                                       \
  TENON_BOUNDED_KERNEL(dense_attention_##T##_##head##_##rows##_##threads, AttentionParams, threads) { \
    if constexpr (__CUDA_ARCH__ >= (threads == 512 ? 900 : threads == 256 ? 800 : 0))                 \
      tenon::Attention<T, head, rows, threads>::run(p);                                               \
  }
#define TENON_HEAD(head)               \
  TENON_ATTENTION(f16, head, 64, 128)  \
  TENON_ATTENTION(f16, head, 64, 256)  \
  TENON_ATTENTION(f16, head, 128, 256) \
  TENON_ATTENTION(f32, head, 64, 128)  \
  TENON_ATTENTION(f32, head, 64, 256)
TENON_HEAD(32)
TENON_HEAD(64)
TENON_ATTENTION(f16, 64, 64, 512)
TENON_ATTENTION(f16, 64, 128, 512)
