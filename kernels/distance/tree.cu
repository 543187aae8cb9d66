// Builds the trees of tree.cuh: a grid for each cloud, a key for each point, and after the sort the leaves and nodes.
#include "tree.cuh"

namespace tenon {

// The grid is this many times as wide as the bulk of its cloud. Points outside it share its outermost cells.
constexpr int kGridSpread = 8;
// The bulk leaves out one in so many samples at each end, so that a stray point cannot crowd the rest into one cell.
constexpr uint32_t kTrimmed = 32;

template <class Real>
struct Grid {
  Real centre[3], side;
};

// NaN past the cloud's count.
template <class Real>
TENON_DEVICE Point<Real> point_of(const BuildParams& p, int64_t cloud, uint32_t row) {
  if (row >= rows_of(p.side, cloud)) return {{NAN, NAN, NAN}};
  return Point<Real>::of(Row(p.source, cloud).after(row), p.side.width);
}

// A block for each cloud, and a thread for each sample.
template <class Real>
TENON_DEVICE void lay_grid(const BuildParams& p) {
  __shared__ Real samples[3][BLOCK_THREADS], bulk[2][3];
  for (int64_t cloud = blockIdx.x; cloud < p.clouds; cloud += gridDim.x) {
    const auto own = point_of<Real>(p, cloud, uint64_t{rows_of(p.side, cloud)} * threadIdx.x / BLOCK_THREADS);
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) samples[axis][threadIdx.x] = own.is_finite() ? own.at[axis] : NAN;
    if (threadIdx.x < 6) bulk[threadIdx.x / 3][threadIdx.x % 3] = 0;
    __syncthreads();

    // 1. Keep one sample of each run of copies, since padding can be most of a cloud.
    bool is_copy = false;
    for (uint32_t i = 0; i < threadIdx.x; ++i)
      is_copy |= samples[0][i] == own.at[0] && samples[1][i] == own.at[1] && samples[2][i] == own.at[2];
    const bool counts = own.is_finite() && !is_copy;
    const uint32_t count = __syncthreads_count(counts);
#pragma unroll
    for (int axis = 0; axis < 3 && is_copy; ++axis) samples[axis][threadIdx.x] = NAN;
    __syncthreads();

    // 2. Rank them along each axis.
#pragma unroll
    for (int axis = 0; axis < 3 && counts; ++axis) {
      uint32_t rank = 0;
      for (uint32_t i = 0; i < BLOCK_THREADS; ++i)
        rank += i < threadIdx.x ? samples[axis][i] <= own.at[axis] : samples[axis][i] < own.at[axis];
      if (rank == count / kTrimmed) bulk[0][axis] = own.at[axis];
      if (rank == count - 1 - count / kTrimmed) bulk[1][axis] = own.at[axis];
    }
    __syncthreads();

    // 3. Centre a cube on the bulk.
    if (threadIdx.x == 0) {
      Grid<Real> grid{};
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) {
        grid.centre[axis] = bulk[0][axis] / 2 + bulk[1][axis] / 2;
        grid.side = max(grid.side, kGridSpread * (bulk[1][axis] - bulk[0][axis]));
      }
      static_cast<Grid<Real>*>(p.grids)[cloud] = grid;
    }
    __syncthreads();
  }
}

// A cell's place along the curve (Skilling, 2004): undo each level's turns and flips, and read the result as Gray code.
TENON_DEVICE uint64_t hilbert_key(uint32_t (&cell)[3], uint32_t bits) {
  uint64_t gray = 0;
  for (uint32_t bit = 1u << (bits - 1); bit > 0; bit /= 2) {
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const bool is_set = cell[axis] & bit;
      const uint32_t changed = is_set ? bit - 1 : (cell[0] ^ cell[axis]) & (bit - 1);
      gray = 2 * gray + is_set;
      cell[0] ^= changed;
      if (!is_set) cell[axis] ^= changed;
    }
  }
#pragma unroll
  for (int shift = 1; shift < 64; shift *= 2) gray ^= gray >> shift;
  return gray;
}

template <class Real>
TENON_DEVICE void make_keys(const BuildParams& p) {
  for_each_item(p.clouds * p.side.rows, [&](int64_t item) {
    int64_t cloud = item;
    const uint32_t row = take(cloud, p.side.rows), cells = 1u << p.axis_bits;
    const auto point = point_of<Real>(p, cloud, row);
    const Grid<Real>& grid = static_cast<const Grid<Real>*>(p.grids)[cloud];
    uint32_t cell[3];
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const float share = float(point.at[axis] - grid.centre[axis]) / float(grid.side) + 0.5f;
      cell[axis] = min(max(share * cells, 0.0f), cells - 1.0f);
    }
    const uint64_t last = (uint64_t{1} << 3 * p.axis_bits) - 1;
    p.keys[item] = cloud * (last + 1) + (point.is_finite() ? hilbert_key(cell, p.axis_bits) : last);
  });
}

// A warp for each child of each node of one level. At level 0 it fills the child too.
template <class Real>
TENON_DEVICE void fit(const BuildParams& p) {
  const uint32_t level = p.level, nodes = p.tree.starts[level + 1] - p.tree.starts[level];
  const uint32_t children = level == 0 ? p.tree.leaf_count : p.tree.starts[level] - p.tree.starts[level - 1];
  for_each_item(p.clouds * nodes * TREE_FAN * 32, [&](int64_t cloud) {
    const uint32_t lane = take(cloud, 32), child = take(cloud, nodes * TREE_FAN), place = child * TREE_FAN + lane;
    const Tree<Real> tree{p.tree, cloud};
    Point<Real> lower{}, upper{};
    uint32_t number = kAbsent;
    if (child < children && level == 0) {
      if (place < p.side.rows) number = p.order[cloud * p.side.rows + place] - cloud * p.side.rows;
      lower = upper = point_of<Real>(p, cloud, number);
      tree.leaf(child).numbers[lane] = number = lower.is_finite() ? number : kAbsent;
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) tree.leaf(child).at[axis][lane] = lower.at[axis];
    } else if (child < children) {
      const Node<Real>& below = tree.node(level - 1, child);
      number = below.least_numbers[lane];
#pragma unroll
      for (int axis = 0; axis < 3; ++axis)
        lower.at[axis] = below.lower[axis][lane], upper.at[axis] = below.upper[axis][lane];
    }

    Node<Real>& node = tree.node(level, child / TREE_FAN);
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const auto smaller = [](Real a, Real b) { return min(a, b); };
      const Real low = across_warp<Real>(number == kAbsent ? INFINITY : lower.at[axis], smaller);
      const Real high = -across_warp<Real>(number == kAbsent ? INFINITY : -upper.at[axis], smaller);
      if (lane == 0) node.lower[axis][child % TREE_FAN] = low, node.upper[axis][child % TREE_FAN] = high;
    }
    number = warp_min(number);
    if (lane == 0) node.least_numbers[child % TREE_FAN] = number;
  });
}

}  // namespace tenon

#define TENON_TREE(Real)                                                              \
  TENON_KERNEL(distance_tree_grid_##Real, BuildParams) { tenon::lay_grid<Real>(p); }  \
  TENON_KERNEL(distance_tree_keys_##Real, BuildParams) { tenon::make_keys<Real>(p); } \
  TENON_KERNEL(distance_tree_fit_##Real, BuildParams) { tenon::fit<Real>(p); }
TENON_TREE(f32)
TENON_TREE(f64)
