// Packs the weights and the planes in one launch: the first `weight_blocks` blocks take the weights.
#include "common/weight_pack.cuh"
#include "planes.cuh"

namespace tenon {

// A chunk of a depthwise layer's planes, in which each input channel stands once for each of its outputs.
template <class T>
TENON_DEVICE Chunk gather_repeated(const PackParams& p, const T* pixel, ChunkChannels channels) {
  Vector<T, kChunkElements<T>> values;
#pragma unroll
  for (int i = 0; i < kChunkElements<T>; ++i)
    values.at[i] = i < channels.count ? pixel[(channels.first + i) / p.multiplier * p.input.strides[1]] : narrow<T>(0);
  return bit_cast<Chunk>(values);
}

// One pixel's chunks from the `first_plane` on. `load(the pixel in its image, some channels)` gives one.
template <class T, class Load>
TENON_DEVICE void load_pixel(const PackParams& p, uint32_t first_plane, const PlanePixel& pixel,
                             Chunk (&chunks)[STEP_CHUNKS], Load load) {
  const PlaneParams& planes = p.conv.planes;
#pragma unroll
  for (uint32_t c = 0; c < STEP_CHUNKS; ++c) {
    const uint32_t plane = first_plane + (c >> planes.slab_shift);
    ChunkChannels channels = chunk_channels<T>(planes, plane % planes.slabs, c & ((1 << planes.slab_shift) - 1));
    if (!pixel.inside || plane >= p.planes) channels.count = 0;
    chunks[c] = load(pixel.in<T>(p.input, plane / planes.slabs), channels);
  }
}

// A block packs BLOCK_THREADS pixels of as many planes as make STEP_CHUNKS chunks. A thread reads one pixel, which is
// coalesced when channels come first, and shared memory turns that into coalesced writes.
template <class T>
TENON_DEVICE void pack_planes(const PackParams& p, uint32_t block) {
  __shared__ Chunk staged[STEP_CHUNKS][BLOCK_THREADS + 2];
  const PlaneParams& planes = p.conv.planes;
  const uint32_t shift = planes.slab_shift, in_slab = (1 << shift) - 1;
  const uint32_t first_plane = block / p.plane_blocks * (STEP_CHUNKS >> shift),
                 first_pixel = block % p.plane_blocks * BLOCK_THREADS;
  const PlanePixel pixel(planes, first_pixel + threadIdx.x);
  const int64_t stride = p.input.strides[1];

  Chunk chunks[STEP_CHUNKS];
  if (p.multiplier.value == 1) {
    with_gather<T>(stride, [&](auto gather) {
      load_pixel<T>(p, first_plane, pixel, chunks, [&](const T* source, ChunkChannels some) {
        return gather(source + some.first * stride, some.count);
      });
    });
  } else {
    load_pixel<T>(p, first_plane, pixel, chunks,
                  [&](const T* source, ChunkChannels some) { return gather_repeated(p, source, some); });
  }
#pragma unroll
  for (uint32_t c = 0; c < STEP_CHUNKS; ++c) staged[c][threadIdx.x] = chunks[c];
  __syncthreads();

#pragma unroll
  for (uint32_t c = 0; c < STEP_CHUNKS; ++c) {
    const uint32_t plane = first_plane + (c >> shift), within = (c & in_slab) * BLOCK_THREADS + threadIdx.x;
    if (plane < p.planes && first_pixel + (within >> shift) < planes.plane_pixels) {
      static_cast<Chunk*>(planes.data)[((plane * planes.plane_pixels + first_pixel) << shift) + within] =
          staged[(c & ~in_slab) + (within & in_slab)][within >> shift];
    }
  }
}

template <class T>
TENON_DEVICE const T* tap_weights(const PackParams& p, uint32_t tap) {
  const Divisor& width = p.conv.window.kernel_width;
  return element<T>(p.weight, tap / width * p.weight.strides[2] + tap % width * p.weight.strides[3]);
}

template <class Math>
TENON_DEVICE void pack_for_fused(const PackParams& p) {
  using T = Element<Math>;
  if (blockIdx.x >= p.weight_blocks) return pack_planes<T>(p, blockIdx.x - p.weight_blocks);
  const ConvParams& conv = p.conv;
  pack_weights<Math>(conv.tiles, blockIdx.x, [&](uint32_t, uint32_t output_channel, uint32_t step, uint32_t lane) {
    const Unit unit(conv, step / conv.repeat, lane);
    const ChunkChannels channels =
        chunk_channels<T>(conv.planes, unit.run * conv.repeat.value + step % conv.repeat, unit.chunk);
    const int64_t* strides = p.weight.strides;
    return gather_chunk(tap_weights<T>(p, unit.tap) + output_channel * strides[0] + channels.first * strides[1],
                        strides[1], unit.run < conv.runs ? channels.count : 0);
  });
}

// Depthwise weights become [slab][tap][chunk].
template <class T>
TENON_DEVICE void pack_for_depthwise(const PackParams& p) {
  if (blockIdx.x >= p.weight_blocks) return pack_planes<T>(p, blockIdx.x - p.weight_blocks);
  const uint32_t index = blockIdx.x * BLOCK_THREADS + threadIdx.x;
  const Unit unit(p.conv, 0, index);
  if (unit.run >= p.conv.planes.slabs.value) return;
  const ChunkChannels channels = chunk_channels<T>(p.conv.planes, unit.run, unit.chunk);
  const int64_t stride = p.weight.strides[0];
  static_cast<Chunk*>(p.conv.tiles.weights)[index] =
      gather_chunk(tap_weights<T>(p, unit.tap) + channels.first * stride, stride, channels.count);
}

}  // namespace tenon

#define TENON_PACK(route, Math) \
  TENON_KERNEL(deform_pack_##route##_##Math, PackParams) { tenon::pack_for_##route<Math>(p); }
TENON_PACK(fused, f16)
TENON_PACK(fused, bf16)
TENON_PACK(fused, tf32)
TENON_PACK(fused, f32)
TENON_PACK(depthwise, f16)
TENON_PACK(depthwise, bf16)
TENON_PACK(depthwise, f32)
