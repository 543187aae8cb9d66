// Depthwise deformable convolution of images so small that a whole plane fits in shared memory.
//
// A block packs one plane of planes.cuh there, straight from the input, so offsets of any size stay on the chip. A
// thread then takes both chunks of a pixel, and locates each sample once. After the plane come the slab's
// weights, widened, as [tap][chunk].
#include "sampler.cuh"

namespace tenon {

constexpr int kChunks = RESIDENT_CHUNKS;

// Little else runs meanwhile to hide the latency, so a thread loads several pixels at a time.
template <class T, class Gather>
TENON_DEVICE void pack_plane(const ResidentParams& p, uint32_t image, uint32_t slab, Chunk* plane, Gather gather) {
  constexpr int kEach = 2;
  const PlaneParams& planes = p.conv.planes;
#pragma unroll 1
  for (uint32_t first = threadIdx.x; first < planes.plane_pixels; first += kEach * blockDim.x) {
    Chunk chunks[kEach][kChunks];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const PlanePixel pixel(planes, first + i * blockDim.x);
      const T* const source = pixel.in<T>(p.input, image);
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        const ChunkChannels channels = chunk_channels<T>(planes, slab, c);
        chunks[i][c] = gather(source + channels.first * p.input.strides[1], pixel.inside ? channels.count : 0);
      }
    }
#pragma unroll
    for (int i = 0; i < kEach * kChunks; ++i) {
      const uint32_t pixel = first + i / kChunks * blockDim.x;
      if (pixel < planes.plane_pixels) plane[pixel * kChunks + i % kChunks] = chunks[i / kChunks][i % kChunks];
    }
  }
}

// As `items[row * kChunks + chunk]`, whose 32-bit sum would cost two more instructions for each corner.
template <class Item>
TENON_DEVICE Item in_row(const Item* items, uint32_t row, uint32_t chunk) {
  return reinterpret_cast<const Item(*)[kChunks]>(items + chunk)[row][0];
}

// A lane's sums start with its chunk `first_chunk`. Eight lanes cover all the banks, since they differ in that and in
// their first corner.
template <class T, bool kMixed, int N>
TENON_DEVICE void add_taps(const ConvParams& p, const Pixel& pixel, uint32_t slab, const Chunk* plane,
                           const Vector<float, N>* weights, float (&sums)[kChunks][N]) {
  const uint32_t first_chunk = threadIdx.x % kChunks, turn = threadIdx.x / kChunks % 4;
  const uint32_t taps = p.window.taps.value;
  auto sampler = Sampler<T>(p, pixel).in_one_plane();
  sampler.skip_shifts(p, slab / p.offset_group_runs * taps);
  Shift shift = sampler.template load_shift<kMixed>(p, 0);
#pragma unroll 1
  for (uint32_t tap = 0; tap < taps; ++tap) {
    const Sample<T> sample = sampler.template locate<kMixed>(p, shift, TapPlace::of(p, 0, tap), turn);
    sampler.skip_shifts(p, 1);
    if (tap + 1 < taps) shift = sampler.template load_shift<kMixed>(p, 0);
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      Corners corners;
#pragma unroll
      for (int i = 0; i < 4; ++i) corners.at[i] = in_row(plane, sample.pixels.at[i], c ^ first_chunk);
      const auto sampled = widen_chunk<T>(blend<T>(corners, sample.weights));
      const auto weight = in_row(weights, tap, c ^ first_chunk);
#pragma unroll
      for (int i = 0; i < N; ++i) sums[c][i] += weight.at[i] * sampled.at[i];
    }
  }
}

template <class T>
TENON_DEVICE void depthwise_resident(const ResidentParams& p) {
  constexpr int N = kChunkElements<T>;
  const ConvParams& conv = p.conv;
  const PlaneParams& planes = conv.planes;
  const uint32_t slab = blockIdx.x % planes.slabs, image = blockIdx.x / planes.slabs, taps = conv.window.taps.value;
  Chunk* const plane = dynamic_shared();
  auto* const weights = reinterpret_cast<Vector<float, N>*>(plane + planes.plane_pixels * kChunks);

  // 1. Pack.
  with_gather<T>(p.input.strides[1], [&](auto gather) { pack_plane<T>(p, image, slab, plane, gather); });
  for (uint32_t i = threadIdx.x; i < taps * kChunks; i += blockDim.x)
    weights[i] = widen_chunk<T>(load_chunk(static_cast<const Chunk*>(conv.tiles.weights) + slab * taps * kChunks + i));
  __syncthreads();

  // 2. Sample. All threads go round together, so that the taps' arithmetic is the warp's and not each lane's.
  const uint32_t image_pixels = conv.window.image_pixels.value;
  for (uint32_t first = 0; first < image_pixels; first += blockDim.x) {
    Pixel pixel(conv.window, image * image_pixels + min(first + threadIdx.x, image_pixels - 1));
    pixel.present = first + threadIdx.x < image_pixels;
    float sums[kChunks][N] = {};
    if (sizeof(T) == 2 && conv.mixed_types) add_taps<T, true>(conv, pixel, slab, plane, weights, sums);
    else add_taps<T, false>(conv, pixel, slab, plane, weights, sums);

    // 3. Store the chunks in order, so that a warp writes adjacent pixels of one channel.
    const OutputRow rows[1] = {pixel.output(conv.epilogue)};
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      float values[N];
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = c == threadIdx.x % kChunks ? sums[0][i] : sums[1][i];
      const ChunkChannels channels = chunk_channels<T>(planes, slab, c);
      finish<T, N>(conv.epilogue, rows, channels.first, channels.count, values);
    }
  }
}

}  // namespace tenon

#define TENON_RESIDENT(T) \
  TENON_BOUNDED_KERNEL(deform_resident_##T, ResidentParams, RESIDENT_THREADS, 2) { tenon::depthwise_resident<T>(p); }
TENON_RESIDENT(f16)
TENON_RESIDENT(bf16)
TENON_RESIDENT(f32)
