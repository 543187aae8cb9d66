// The octree C calls on a backend's tensors, with their results allocated.
#pragma once

#include <tenon/sparse/calls.hpp>

namespace tenon::sparse {

struct OctreeOptions {
  int64_t depth;
  // Depths up to this one store every cell.
  int64_t full_depth = 2;
  int64_t batch_size = 1;
};

namespace detail {

// The results of tenon_sparse_octree_build.
template <class Tensor>
struct RawOctree {
  Tensor occupied, counts, leaves, point_leaves;
};

template <class B, class Tensor = typename B::Tensor>
RawOctree<Tensor> find_nodes(const BasicFrame<B>& frame, const Tensor& points, const Tensor& batch_indices,
                             const Tensor& point_count, const OctreeOptions& options, int64_t capacity) {
  const B& backend = frame.backend();
  // A depth out of range is left for the library to name.
  const int64_t levels = std::clamp<int64_t>(options.depth, 0, TENON_SPARSE_OCTREE_MAX_DEPTH) + 1;
  const RawOctree<Tensor> tree{backend.empty({levels, capacity}, DType::int64), backend.empty({levels}, DType::int32),
                               backend.empty({capacity, size_or_zero(points, 1)},
                                             B::dtype(points) == DType::float64 ? DType::float64 : DType::float32),
                               backend.empty({size_or_zero(points, 0)}, DType::int32)};
  const Argument raw[] = {B::describe("points", points),
                          B::describe("batch_indices", batch_indices),
                          B::describe("point_count", point_count),
                          B::describe("", tree.occupied),
                          B::describe("", tree.counts),
                          B::describe("", tree.leaves),
                          B::describe("", tree.point_leaves),
                          B::describe("", frame.report())};
  auto args = sized<tenon_sparse_octree_args>();
  args.points = raw[0], args.batch_indices = raw[1], args.point_count = raw[2], args.occupied = raw[3],
  args.counts = raw[4];
  args.leaves = raw[5], args.point_leaves = raw[6], args.report = raw[7], args.batch_size = options.batch_size,
  args.depth = options.depth;
  backend.run(points, tenon_sparse_octree_build_workspace, tenon_sparse_octree_build, args);
  frame.check_if_waiting();
  return tree;
}

// The occupied keys of one depth, and how many count if not all do.
template <class Tensor>
struct Occupied {
  Tensor keys, count;
};

template <class Tensor>
struct RawLevel {
  BasicSites<Tensor> sites;
  Tensor keys, children;
};

// `at.depth` is the level's. `parents` are needed only for the stored nodes past the full depth.
template <class B, class Tensor = typename B::Tensor>
RawLevel<Tensor> find_level(const BasicFrame<B>& frame, const Occupied<Tensor>& own, const Occupied<Tensor>& parents,
                            const OctreeOptions& at, bool nempty) {
  if (at.depth < 0 || at.depth > TENON_SPARSE_OCTREE_MAX_DEPTH)
    B::refuse("depth is " + std::to_string(at.depth) + "; it must be from 0 to 16");
  const bool full = at.depth < at.full_depth || (at.depth == at.full_depth && !nempty);
  if (full && at.batch_size > int64_t{INT32_MAX} >> 3 * at.depth)
    B::refuse("full_depth is " + std::to_string(at.full_depth) + ", which gives more than 2^31 - 1 cells");
  const int64_t rows = full     ? at.batch_size << 3 * at.depth
                       : nempty ? size_or_zero(own.keys, 0)
                                : 8 * size_or_zero(parents.keys, 0);
  const B& backend = frame.backend();
  RawLevel<Tensor> level{{backend.empty({rows, 4}, DType::int32), at.batch_size, Shape(3, int64_t{1} << at.depth),
                          backend.empty({1}, DType::int32)},
                         backend.empty({rows}, DType::int64),
                         backend.empty({rows}, DType::int32)};
  const SitesArgument<B> raw_sites(level.sites);
  const Argument raw[] = {B::describe("keys", own.keys),        B::describe("", own.count),
                          B::describe("parents", parents.keys), B::describe("", parents.count),
                          B::describe("", level.keys),          B::describe("", level.children),
                          B::describe("", frame.report())};
  auto args = sized<tenon_sparse_octree_level_args>();
  args.occupied = raw[0], args.occupied_count = raw[1], args.parents = raw[2], args.parent_count = raw[3],
  args.sites = raw_sites;
  args.keys = raw[4], args.children = raw[5], args.report = raw[6];
  args.depth = at.depth, args.full_depth = at.full_depth, args.flags = nempty ? TENON_SPARSE_OCTREE_NEMPTY : 0;
  backend.run(own.keys, tenon_sparse_octree_level_workspace, tenon_sparse_octree_level, args);
  if (!own.count.defined()) level.sites.count = Tensor();
  return level;
}

}  // namespace detail
}  // namespace tenon::sparse
