// Spreads the samples' gradient cell by cell. A team of lanes takes one cell's samples for one slice of the channels.
// It loads the corners once and adds to them once, rather than once for each sample.
//
// Instructions are the limit, so a lane has eight channels, and a sample's weights and addresses are worked out by one
// lane in eight. Each octet of lanes has 64 channels, as two halves in which a lane has four adjacent ones.
#include "cell_lists.cuh"

namespace tenon {

constexpr uint32_t kOctet = 8, kHalfChannels = 4 * kOctet, kOwnSlots = CELL_SLOTS / kOctet;

// Where a sample's gradient is among the columns, or kEnd, and where its link is.
struct alignas(8) Visit {
  uint32_t column, link;
};

// The samples that an octet takes next.
struct Round {
  PerCorner weights[CELL_SLOTS];
  Visit visits[CELL_SLOTS + 1];

  static TENON_DEVICE Round& of_octet() {
    __shared__ Round rounds[WALK_THREADS / kOctet];
    return rounds[threadIdx.x / kOctet];
  }
};

// This lane's share of each round of a cell's samples; kEnd where there is none.
class CellReader {
 public:
  uint32_t samples[kOwnSlots];
  int left;

  TENON_DEVICE CellReader(const BackwardParams& p, uint32_t list, bool present) {
    const CellHead head = present ? cell_heads(p)[list] : CellHead{};
    left = head.count, overflow_ = head.overflow;
#pragma unroll
    for (uint32_t i = 0; i < kOwnSlots; ++i)
      samples[i] = present ? __ldg(p.spread.slots + list * CELL_SLOTS + slot(i)) : kEnd;
  }

  static TENON_DEVICE uint32_t slot(uint32_t own) { return own * kOctet + threadIdx.x % kOctet; }

  TENON_DEVICE void advance(const BackwardParams& p, uint32_t group) {
    left -= CELL_SLOTS;
#pragma unroll
    for (uint32_t i = 0; i < kOwnSlots; ++i) {
      samples[i] = kEnd;
#pragma unroll 1
      for (int place = i * kOctet; place < min(left, int((i + 1) * kOctet)); ++place) {
        if (place == slot(i)) samples[i] = overflow_;
        overflow_ = cell_links(p)[link_of(p, group, overflow_)].next;
      }
    }
  }

 private:
  uint32_t overflow_;
};

// Fills the octet's round, and has L2 fetch its gradients. `channel` is the octet's first.
template <class T>
TENON_DEVICE void plan_round(const BackwardParams& p, const CellReader& reader, uint32_t group, uint32_t channel,
                             float sample_factor) {
  Round& round = Round::of_octet();
  Chunk links[kOwnSlots];
  __syncwarp();
#pragma unroll
  for (uint32_t i = 0; i < kOwnSlots; ++i) {
    const bool present = reader.samples[i] != kEnd;
    const uint32_t sample = present ? reader.samples[i] : 0, link = link_of(p, group, sample);
    const uint32_t column =
        sample / p.taps * (p.channels * p.taps.value) + sample % p.taps * p.spread.run_channels.value;
    links[i] = load_chunk(cell_links(p) + link);
    round.visits[reader.slot(i)] = {present ? column : kEnd, link};
#pragma unroll
    for (uint32_t c = 0; c < 2 * kHalfChannels && present; c += 128 / sizeof(T))
      prefetch_to_l2(static_cast<const T*>(p.conv.columns) + (column + column_of(p, 0, channel)) + c);
  }
  if (threadIdx.x % kOctet == 0) round.visits[CELL_SLOTS] = {kEnd};
#pragma unroll
  for (uint32_t i = 0; i < kOwnSlots; ++i) {
    const auto link = bit_cast<CellLink>(links[i]);
    round.weights[reader.slot(i)] = corner_weights(link.down, link.across, link.mask * sample_factor);
  }
  __syncwarp();
}

// Adds the octet's sums for one corner. `first` is that corner's sum of the octet's first channel, and `count` is how
// many channels there are from it on.
TENON_DEVICE void add_to_corner(float* first, int count, const float (&low)[4], const float (&high)[4]) {
  const int lane = threadIdx.x % kOctet;
#ifdef TENON_ADDS_FOURS
  if (4 * lane < count) add_four(first + 4 * lane, low);
  if (4 * lane + int(kHalfChannels) < count) add_four(first + 4 * lane + kHalfChannels, high);
#else
  static_assert(CELL_SLOTS == 2 * kOctet);
  Floats* const passed = Round::of_octet().weights;
  __syncwarp();
  passed[lane] = bit_cast<Floats>(low), passed[kOctet + lane] = bit_cast<Floats>(high);
  __syncwarp();
#pragma unroll
  for (int c = 0; c < 2 * kHalfChannels; c += kOctet) {
    if (lane < count - c) atomicAdd(first + lane + c, reinterpret_cast<const float*>(passed)[lane + c]);
  }
#endif
}

// No list leads to a sample that is outside, so each warp zeroes those among its share of the links.
template <class T>
TENON_DEVICE void zero_outside(const BackwardParams& p) {
  const uint32_t channels = p.conv.offset_group_channels, share = p.spread.warp_links;
  const uint32_t start = (blockIdx.x * (WALK_THREADS / 32) + threadIdx.x / 32) * share,
                 end = min(start + share, sample_count(p));
#pragma unroll 1
  for (uint32_t first = start; first < end; first += 32) {
    const uint32_t own = first + threadIdx.x % 32;
    const bool outside = own < end && __ldg(&cell_links(p)[own].next) == kOutside;
    for (uint32_t lanes = __ballot_sync(kAllLanes, outside); lanes; lanes &= lanes - 1) {
      const uint32_t link = first + __ffs(lanes) - 1, shift = link / uint32_t(p.conv.pixels);
#pragma unroll 1
      for (uint32_t c = threadIdx.x % 32 * 4; c < channels; c += 32 * 4)
        four_columns<T>(p, link - shift * uint32_t(p.conv.pixels), shift % p.taps, shift / p.taps * channels + c) = {};
    }
  }
}

// Lane i of a team gets the sum of the team's products[i % 4], in fewer steps than all four would take.
TENON_DEVICE float share_of_team(const BackwardParams& p, const PerCorner& products) {
  const auto halved = [](float low, float high, uint32_t bit) {
    return (threadIdx.x & bit ? high : low) + __shfl_xor_sync(kAllLanes, threadIdx.x & bit ? low : high, bit);
  };
  float sum = halved(halved(products.at[0], products.at[1], 1), halved(products.at[2], products.at[3], 1), 2);
#pragma unroll
  for (uint32_t distance = 4; distance < 32; distance *= 2) {
    const float other = __shfl_xor_sync(kAllLanes, sum, distance);
    if (distance < kOctet || distance < p.spread.team) sum += other;
  }
  return sum;
}

template <class T>
TENON_DEVICE void walk_cell(const BackwardParams& p) {
  const uint32_t lane = threadIdx.x & (p.spread.team - 1), group_channels = p.conv.offset_group_channels,
                 height = p.conv.input_size[0], width = p.conv.input_size[1];
  const uint32_t index = (gridDim.x - 1 - blockIdx.x) * (WALK_THREADS / kOctet) + threadIdx.x / kOctet;
  const uint32_t walk = index >> (__ffs(p.spread.team / kOctet) - 1);
  const SpreadItem cell(p.spread, walk);
  const uint32_t image = cell.row / p.spread.image_rows, y = cell.row % p.spread.image_rows - 1, x = cell.column - 1;
  CellReader reader(p, walk / p.spread.parts, image < uint32_t(p.images));
  const float sample_factor = sample_scale<T>(p).apply;
  if (p.keeps_samples) zero_outside<T>(p);
  if (__all_sync(kAllLanes, reader.left == 0)) return;

  // 1. Load the corners.
  const uint32_t octet_first = (cell.part * p.spread.team + lane / kOctet * kOctet) * 8,
                 within = octet_first + lane % kOctet * 4, channel = cell.group * group_channels + within;
  const bool has_samples = reader.left > 0;
  const bool has[2] = {has_samples && within < group_channels, has_samples && within + kHalfChannels < group_channels};
  const auto corner = [&](int k) { return ((image * height + y + k / 2) * width + x + k % 2) * p.channels; };
  const auto inside = [&](int k) { return y + k / 2 < height && x + k % 2 < width; };
  Four<T> loaded[2][4] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const T* const first = static_cast<const T*>(p.image_rows) + (corner(i / 2) + channel);
    if (has[i % 2] && inside(i / 2)) loaded[i % 2][i / 2] = load_four<T, Four<T>>(first + i % 2 * kHalfChannels);
  }
  const uint32_t octet_channel = cell.group * group_channels + min(octet_first, group_channels - 1);
  plan_round<T>(p, reader, cell.group, octet_channel, sample_factor);
  Floats corners[2][4];
#pragma unroll
  for (int i = 0; i < 8; ++i) corners[i / 4][i % 4] = widen_four<T>(loaded[i / 4][i % 4]);
  float sums[2][4][4] = {};

  // 2. Take each sample while the next one's gradient arrives.
  T* const columns[2] = {static_cast<T*>(p.conv.columns) + column_of(p, 0, channel),
                         static_cast<T*>(p.conv.columns) + column_of(p, 0, channel + kHalfChannels)};
  const auto column = [&](int half, const Visit& visit) {
    return reinterpret_cast<Four<T>*>(columns[half] + visit.column);
  };
  float* const products = products_of(p, cell.part, 0).at + lane;
  const bool loads[2] = {has[0] && p.has_column_gradient, has[1] && p.has_column_gradient},
             stores[2] = {has[0] && p.keeps_samples, has[1] && p.keeps_samples};
  const bool stores_products = lane < 4 && p.spread.products;
  const Round& round = Round::of_octet();
  Four<T> next_gradients[2] = {};
  const auto fetch = [&](uint32_t slot) {
    const Visit visit = round.visits[slot];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (loads[half] & (visit.column != kEnd)) next_gradients[half] = *column(half, visit);
    }
    return visit;
  };
  while (true) {
    Visit next = fetch(0);
#pragma unroll 1
    for (uint32_t slot = 0; __any_sync(kAllLanes, next.column != kEnd); ++slot) {
      const Visit visit = next;
      const Floats gradients[2] = {widen_four<T>(next_gradients[0]), widen_four<T>(next_gradients[1])};
      next = fetch(slot + 1);
      PerCorner own = {};
      if (visit.column != kEnd) {
        const PerCorner weights = round.weights[slot];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          add_to_corners(sums[half], gradients[half], weights);
          add_corner_products(own, corners[half], gradients[half]);
          const Four<T> sample = blend_four<T>(corners[half], weights);
          if (stores[half]) *column(half, visit) = sample;
        }
      }
      const float product = share_of_team(p, own);
      if (stores_products && visit.column != kEnd) products[size_t{visit.link} * 4] = product;
    }
    if (__all_sync(kAllLanes, reader.left <= int(CELL_SLOTS))) break;
    reader.advance(p, cell.group);
    plan_round<T>(p, reader, cell.group, octet_channel, sample_factor);
  }

  // 3. Add to the corners' sums.
#pragma unroll
  for (int k = 0; k < 4 && p.sums; ++k) {
    add_to_corner(static_cast<float*>(p.sums) + (corner(k) + octet_channel),
                  has_samples && inside(k) ? int(group_channels - octet_first) : 0, sums[0][k], sums[1][k]);
  }
}

}  // namespace tenon

#define TENON_CELLS(T) \
  TENON_BOUNDED_KERNEL(deform_walk_cell_##T, BackwardParams, WALK_THREADS, 8) { tenon::walk_cell<T>(p); }
TENON_CELLS(f16)
TENON_CELLS(bf16)
TENON_CELLS(f32)
