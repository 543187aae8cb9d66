// Depthwise deformable convolution. A block works on one slab, and a thread on one chunk of two adjacent pixels.
#include "sampler.cuh"

namespace tenon {

template <class T>
TENON_DEVICE void depthwise(const ConvParams& p) {
  constexpr int N = kChunkElements<T>;
  const uint32_t shift = p.planes.slab_shift, taps = p.window.taps.value;
  // A pixel's slabs are neighbours in the grid, so that its offsets come from L2.
  const uint32_t slab = blockIdx.x % p.planes.slabs, chunk = threadIdx.x & ((1 << shift) - 1);
  const uint32_t pair = (blockIdx.x / p.planes.slabs * BLOCK_THREADS + threadIdx.x) >> shift;
  const Pixel pixels[2] = {{p.window, 2 * pair}, {p.window, 2 * pair + 1}};
  const Sampler<T> samplers[2] = {{p, pixels[0]}, {p, pixels[1]}};
  const Chunk* weights = static_cast<const Chunk*>(p.tiles.weights) + (slab * taps << shift) + chunk;
  const uint32_t first_shift = slab / p.offset_group_runs * taps;

  float sums[2 * N] = {};
  Shift shifts[2] = {samplers[0].load_shift(p, first_shift), samplers[1].load_shift(p, first_shift)};
  for (uint32_t tap = 0; tap < taps; ++tap) {
    Sample<T> samples[2];
    Corners corners[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      samples[r] = samplers[r].locate(p, shifts[r], TapPlace::of(p, slab, tap), pair % 4);
      corners[r] = fetch_corners(p.planes, static_cast<const Chunk*>(p.planes.data) + chunk, samples[r].pixels);
      shifts[r] = samplers[r].load_shift(p, first_shift + min(tap + 1, taps - 1));
    }
    const auto weight = widen_chunk<T>(load_chunk(weights + (tap << shift)));
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto sampled = widen_chunk<T>(blend<T>(corners[r], samples[r].weights));
#pragma unroll
      for (int i = 0; i < N; ++i) sums[r * N + i] += weight.at[i] * sampled.at[i];
    }
  }

  const ChunkChannels channels = chunk_channels<T>(p.planes, slab, chunk);
  const OutputRow rows[2] = {pixels[0].output(p.epilogue), pixels[1].output(p.epilogue)};
  finish<T, N>(p.epilogue, rows, channels.first, channels.count, sums);
}

}  // namespace tenon

#define TENON_DEPTHWISE(T) \
  TENON_RESIDENT_KERNEL(deform_depthwise_##T, ConvParams, 2) { tenon::depthwise<T>(p); }
TENON_DEPTHWISE(f16)
TENON_DEPTHWISE(bf16)
TENON_DEPTHWISE(f32)
