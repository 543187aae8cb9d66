// A tree without pointers over points of up to three coordinates, one for each cloud.
//
// The points are ordered along a Hilbert curve. Every 32 of them make a leaf, and every 32 leaves or nodes a node that
// has their boxes, so a warp tests a whole leaf or node at once. The order decides only the speed of a search.
#pragma once

#include "candidates.cuh"
#include "pair.cuh"

namespace tenon {

static_assert(TREE_FAN == 32);

template <class Real>
struct Point {
  Real at[3];

  // The coordinates past the row's width are zero.
  static TENON_DEVICE Point of(const Row& row, uint32_t width) {
    Point point;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) point.at[axis] = axis < width ? row.at<Real>(axis) : 0;
    return point;
  }

  TENON_DEVICE bool is_finite() const { return isfinite(at[0]) && isfinite(at[1]) && isfinite(at[2]); }
};

template <class Real>
struct Leaf {
  Real at[3][TREE_FAN];
  // Each point's row in its cloud. One that is not finite is absent.
  uint32_t numbers[TREE_FAN];
};

template <class Real>
struct Node {
  Real lower[3][TREE_FAN], upper[3][TREE_FAN];
  // Of each child's points.
  uint32_t least_numbers[TREE_FAN];
};

template <class Real>
struct Tree {
  const TreeParams& p;
  int64_t cloud;

  TENON_DEVICE Leaf<Real>& leaf(uint32_t index) const {
    return static_cast<Leaf<Real>*>(p.leaves)[cloud * p.leaf_count + index];
  }

  // Level 0 is just above the leaves.
  TENON_DEVICE Node<Real>& node(uint32_t level, uint32_t index) const {
    return static_cast<Node<Real>*>(p.nodes)[cloud * p.node_count + p.starts[level] + index];
  }

  // Walks the boxes that can hold a wanted point, nearest first. The visitor has
  //  - `bound(gaps)`, a key that no point comes before whose differences from the query are at least the gaps;
  //  - `worst()`, which a point must come before to be wanted;
  //  - `visit(point, number)`, which takes each lane's point of a leaf.
  // Among copies of one point only the lowest numbers can win, so a box's least number is part of its bound.
  template <int kLevel = TREE_LEVELS - 1, class Visitor>
  TENON_DEVICE void descend(const Point<Real>& query, Visitor& visitor, uint32_t index = 0) const {
    const uint32_t lane = threadIdx.x % 32;
    // Above the root, a level has one child.
    decltype(visitor.worst()) child;
    if (kLevel >= p.levels) {
      if (lane == 0) child = {0, 0};
    } else if (const Node<Real>& boxes = node(kLevel, index); boxes.least_numbers[lane] != kAbsent) {
      Point<Real> gaps;
#pragma unroll
      for (int axis = 0; axis < 3; ++axis)
        gaps.at[axis] = query.at[axis] - min(max(query.at[axis], boxes.lower[axis][lane]), boxes.upper[axis][lane]);
      child = {visitor.bound(gaps), boxes.least_numbers[lane]};
    }
    while (__any_sync(kAllLanes, child < visitor.worst())) {
      const uint32_t first = child.first_in_warp().number,
                     chosen = __ffs(__ballot_sync(kAllLanes, child.number == first)) - 1;
      if (lane == chosen) child = {};
      if constexpr (kLevel > 0) {
        descend<kLevel - 1>(query, visitor, index * TREE_FAN + chosen);
      } else {
        const Leaf<Real>& points = leaf(index * TREE_FAN + chosen);
        visitor.visit({{points.at[0][lane], points.at[1][lane], points.at[2][lane]}}, points.numbers[lane]);
      }
    }
  }
};

}  // namespace tenon
