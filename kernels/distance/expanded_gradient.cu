// The Euclidean gradient on tensor cores. With w the incoming gradient over the distance, row x gets the sum of
// w (x - y), which is x times the sum of w, less a product. That cancels for rows that are near each other, so those
// pairs stay out of the product and are added from their differences. The results are partial sums for gradient.cu.
#include "common/weight_pack.cuh"
#include "expanded.cuh"

namespace tenon {

template <bool kQuick>
struct PairWeight {
  float weight;
  bool near;

  TENON_DEVICE PairWeight(const GradientParams& p, float incoming, float distance, float squares) {
    const bool squared = p.metric == METRIC_SQUARED;
    // The quick division fails at the ends of the range, where the pair counts as near.
    weight = distance == 0 ? 0 : squared ? 2 * incoming : kQuick ? __fdividef(incoming, distance) : incoming / distance;
    near = distance != 0 && incoming != 0 && !((squared ? distance : distance * distance) > 0.125f * squares);
  }
};

TENON_DEVICE void expanded_gradient(const GradientParams& p) {
  const Side &own = p.sides[0], &other = p.sides[1];
  int64_t entry = blockIdx.x;
  const uint32_t across = p.tiles.column_tiles.value, column_tile = take(entry, across);
  const uint32_t row = take(entry, own.padded_rows / PAIR_TILE) * PAIR_TILE + first_tile_row(),
                 share = take(entry, p.shares);
  const uint32_t stages = p.tiles.steps / STAGE_STEPS, begin = stages * share / p.shares,
                 end = stages * (share + 1) / p.shares;
  const Offsets base(p.kept, entry);
  const size_t own_row = entry * own.padded_rows + row, others = base.at[0] * other.padded_rows;
  const auto at = [&](int array, int r, uint32_t j) {
    const AnyFloats& matrix = array == 1 ? p.distances : p.incoming;
    return static_cast<const float*>(matrix.data) + base.at[array] + offset_in(matrix, row + r, j);
  };
  // Calls visit(r, index, column) for each four of this thread's sums that are inside the gradient.
  const auto for_each_four = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < 2 * kLaneColumns; i += 4) {
      const uint32_t r = i / kLaneColumns, column = column_tile * PAIR_TILE + lane_channel(i % kLaneColumns);
      if (row + r < own.rows && column < own.width) visit(r, i % kLaneColumns, column);
    }
  };
  const auto values = [](const Side& side, size_t row, uint32_t column) {
    return load_four(static_cast<const float*>(side.packed) + row * side.width + column);
  };

  Chunk incoming[STAGE_STEPS][2], distances[STAGE_STEPS][2];
  const auto first_of = [](uint32_t stage, int step) {
    return stage * kStageWords + (step * STEP_CHUNKS + quad_lane()) * 4;
  };
  const auto has_chunks = [&](int array, const AnyFloats& matrix) {
    return matrix.strides[1] == 1 && matrix.strides[0] % 4 == 0 && aligned_for<Chunk>(at(array, 0, 0));
  };
  const bool chunked = has_chunks(1, p.distances) && has_chunks(2, p.incoming);
  const auto fetch = [&](uint32_t stage) {
    const auto each = [&](auto load) {
#pragma unroll
      for (int i = 0; i < 2 * STAGE_STEPS; ++i) {
        const uint32_t j = first_of(stage, i / 2);
        const int count = row + i % 2 < own.rows ? int(other.rows - j) : 0;
        incoming[i / 2][i % 2] = load(at(2, i % 2, j), p.incoming.strides[1], count);
        distances[i / 2][i % 2] = load(at(1, i % 2, j), p.distances.strides[1], count);
      }
    };
    // One branch for the whole stage, so that its loads are all in flight together.
    if (row + 1 >= own.rows || (stage + 1) * kStageWords > other.rows)
      each([](const float* first, int64_t stride, int count) { return gather_elements(first, stride, count); });
    else if (chunked) each([](const float* first, int64_t, int) { return load_chunk(first); });
    else each([](const float* first, int64_t stride, int) { return gather_elements(first, stride, 4); });
  };
  fetch(begin);
  auto pipe = pipe_of<f32>(p.tiles.weights, (base.at[0] * across + column_tile) * stages + begin, end - begin);
  PairProduct<f32> product;
  const float squares[2] = {own.squares[own_row], own.squares[own_row + 1]};
  double totals[2] = {};
#pragma unroll 1
  for (uint32_t stage = begin; stage < end; ++stage) {
    Chunk weights[STAGE_STEPS][2];
    float sums[2] = {};
    uint32_t near = 0;
#pragma unroll
    for (int step = 0; step < STAGE_STEPS; ++step) {
      const Four<float> of_others = load_four(other.squares + others + first_of(stage, step));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int r = i % 2, c = i / 2;
        const PairWeight<true> pair(p, __uint_as_float(incoming[step][r].at[c]),
                                    __uint_as_float(distances[step][r].at[c]), squares[r] + of_others.at[c]);
        const float weight = pair.near ? 0 : pair.weight;
        weights[step][r].at[c] = __float_as_uint(weight), sums[r] += weight,
        near |= uint32_t(pair.near) << (first_of(0, step) + c);
      }
    }
    totals[0] += sums[0], totals[1] += sums[1];
    product.start(weights, pipe.acquire());
    if (stage + 1 < end) fetch(stage + 1);
    pipe.refill();
    product.wait();
    pipe.release();

    near |= __shfl_xor_sync(kAllLanes, near, 1), near |= __shfl_xor_sync(kAllLanes, near, 2);
    for (; near != 0; near &= near - 1) {
      const uint32_t j = stage * kStageWords + __ffs(near) - 1;
      float left_out[2] = {};
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (row + r >= own.rows) continue;
        const PairWeight<false> pair(p, *at(2, r, j), *at(1, r, j), squares[r] + other.squares[others + j]);
        left_out[r] = pair.near ? pair.weight : 0;
      }
      for_each_four([&](int r, int index, uint32_t column) {
        const Four<float> x = values(own, own_row + r, column), y = values(other, others + j, column);
#pragma unroll
        for (int c = 0; c < 4; ++c) product.add(sum_index(r, index + c), left_out[r] * (y.at[c] - x.at[c]));
      });
    }
    __syncwarp();
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) totals[i % 2] += __shfl_xor_sync(kAllLanes, totals[i % 2], 1 + i / 2);
  auto& sums = product.totals();
  for_each_four([&](int r, int index, uint32_t column) {
    Four<float> x = values(own, own_row + r, column);
#pragma unroll
    for (int c = 0; c < 4; ++c) x.at[c] = fmaf(x.at[c], float(totals[r]), -sums[sum_index(r, index + c)]);
    *reinterpret_cast<Four<float>*>(static_cast<float*>(p.partial) +
                                    ((share * p.kept.count + entry) * own.rows + row + r) * own.width + column) = x;
  });
}

}  // namespace tenon

// The other side's columns become output channels, its batch entries groups, and its rows the reduction.
TENON_KERNEL(distance_gradient_weights, GradientParams) {
  const Side& other = p.sides[1];
  tenon::pack_weights<f32, tenon::kLaneChannels>(
      p.tiles, blockIdx.x, [&](uint32_t entry, uint32_t channel, uint32_t step, uint32_t lane) {
        const size_t row = size_t{entry} * other.padded_rows + (step * STEP_CHUNKS + lane) * 4;
        return tenon::gather_elements(
            static_cast<const float*>(other.packed) + row * other.width + channel - entry * other.width, other.width,
            4);
      });
}

TENON_RESIDENT_KERNEL(distance_expanded_gradient, GradientParams, 1) { tenon::expanded_gradient(p); }
