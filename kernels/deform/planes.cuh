// The packed copy of the input that the fused and depthwise kernels sample.
//
// Channels are cut into slabs of 1, 2 or 4 chunks, none of which crosses a weight group or an offset group. A
// plane is one slab of one image, as [row][column][chunk] inside a border of zeros: BORDER_TOP rows above, one
// row below and at least one column on each side. So a sample's four corners need no bounds checks, the two
// corners of a row are adjacent, and a sample far outside reads the zeros at the plane's start. The pitch is 2
// modulo 4, which puts the four corners in different banks.
#pragma once

#include "common/tile.cuh"
#include "deform_params.h"

namespace tenon {

// The channels in chunk `chunk` of the `slab`-th slab. Those past `count`, which may be negative, are padding.
struct ChunkChannels {
  uint32_t first;
  int count;
};

template <class T>
TENON_DEVICE ChunkChannels chunk_channels(const PlaneParams& p, uint32_t slab, uint32_t chunk) {
  const uint32_t within = ((slab % p.segment_slabs << p.slab_shift) + chunk) * kChunkElements<T>;
  return {slab / p.segment_slabs * p.segment_channels + within, int(p.segment_channels) - int(within)};
}

// The input's pixel behind one of a plane's.
struct PlanePixel {
  uint32_t y, x;
  bool inside;

  TENON_DEVICE PlanePixel(const PlaneParams& p, uint32_t pixel)
      : y(pixel / p.pitch - BORDER_TOP), x(pixel % p.pitch - 1), inside(y < p.height && x < p.width) {}

  // Its first channel, which is not to be read in the border.
  template <class T>
  TENON_DEVICE const T* in(const Strided& input, uint32_t image) const {
    return element<T>(input, image * input.strides[0] + y * input.strides[2] + x * input.strides[3]);
  }
};

// Calls `body(gather)`, where `gather(first, count)` is `gather_chunk` for this stride. With the branch outside them,
// the loads of several chunks are in flight together.
template <class T, class Body>
TENON_DEVICE void with_gather(int64_t stride, Body body) {
  if (stride == 1) body([](const T* first, int count) { return gather_chunk(first, 1, count); });
  else body([=](const T* first, int count) { return gather_elements(first, stride, count); });
}

// The order of the fused reduction. A run is `repeat` slabs that are sampled at the same positions on
// consecutive steps. Each run goes through all its taps before the next starts, so that its part of the image
// stays in L1. With narrow slabs, the lanes of a quad take consecutive taps.
struct Unit {
  uint32_t run;  // within the weight group; `runs` or more in the padding of the last step
  uint32_t tap;
  uint32_t chunk;

  TENON_DEVICE Unit(const ConvParams& p, uint32_t step_over_repeat, uint32_t lane) {
    const uint32_t index = step_over_repeat * STEP_CHUNKS + lane, unit = index >> p.planes.slab_shift;
    run = unit / p.window.taps;
    tap = unit % p.window.taps;
    chunk = index - (unit << p.planes.slab_shift);
  }
};

}  // namespace tenon
