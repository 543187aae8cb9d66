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
using Sites = BasicSites<Tensor>;
using SparseTensor = BasicSparseTensor<detail::ContextBackend>;
using Conv = BasicConv<detail::ContextBackend>;
using Voxels = BasicVoxels<detail::ContextBackend>;
using Octree = BasicOctree<detail::ContextBackend>;
using OctreeConv = BasicOctreeConv<detail::ContextBackend>;

}  // namespace sparse

// Loads the library's kernels now rather than in the first call.
inline void prepare_sparse(const Context& context) { context.prepare(tenon_sparse_prepare); }

}  // namespace tenon
