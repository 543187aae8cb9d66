// Voxels, octrees and sparse layers in C++17, without libtorch. Link Tenon::sparse. Failures throw tenon::Error.
#pragma once

#include <tenon/detail/backend.hpp>
#include <tenon/sparse/octree.hpp>

namespace tenon {
namespace sparse {
namespace detail {

struct ContextBackend : tenon::detail::Backend, ForwardOperators<ContextBackend, tenon::Tensor> {
  using Backend::Backend;
};

}  // namespace detail

// Wherever these ask for a backend, pass a tenon::Context.
using Frame = BasicFrame<detail::ContextBackend>;
// Occupied cells and their grid.
using Sites = BasicSites<Tensor>;
// Features at sites, with the maps made so far.
using SparseTensor = BasicSparseTensor<detail::ContextBackend>;
// A sparse convolution with its weights.
using Conv = BasicConv<detail::ContextBackend>;
// What voxelize makes.
using Voxels = BasicVoxels<detail::ContextBackend>;
// An octree with ocnn's keys and row order.
using Octree = BasicOctree<detail::ContextBackend>;
// A convolution on an octree's nodes.
using OctreeConv = BasicOctreeConv<detail::ContextBackend>;

}  // namespace sparse

// Loads the library's kernels now rather than in the first call.
inline void prepare_sparse(const Context& context) { context.prepare(tenon_sparse_prepare); }

}  // namespace tenon
