// Voxelisation and sparse layers on at::Tensor. Link Tenon::torch_sparse.
#pragma once

#include <tenon/sparse/layers.hpp>
#include <tenon/torch/autograd.hpp>
#include <tenon/torch/backend.hpp>

namespace tenon::ops {
namespace detail {

struct SparseBackend : Backend {
  using Frame = tenon::sparse::BasicFrame<SparseBackend>;
  using Sites = tenon::sparse::BasicSites<Tensor>;
  using Map = tenon::sparse::detail::KernelMap<Tensor>;

  using Backend::Backend;

  static Tensor convolve(const SparseBackend& backend, const Map& map, const Tensor& features, const Tensor& weight,
                         const Epilogue& e) {
    return without_gradient("sparse convolution", tenon::sparse::detail::convolve(backend, map, features, weight, e),
                            features, weight, e.scale, e.bias, e.residual);
  }
  static Tensor pool(const SparseBackend& backend, const Map& map, const Tensor& features,
                     tenon::sparse::Reduction reduction, Activation activation) {
    return without_gradient(
        "sparse pooling",
        tenon::sparse::detail::pool(backend, map, features, reduction, Epilogue{{}, {}, {}, activation}), features);
  }
  static Tensor global_pool(const Frame& frame, const Sites& sites, const Tensor& features,
                            tenon::sparse::Reduction reduction) {
    return without_gradient("global pooling", tenon::sparse::detail::global_pool(frame, sites, features, reduction),
                            features);
  }
  static Tensor to_dense(const Frame& frame, const Sites& sites, const Tensor& features, Layout layout) {
    return without_gradient("to_dense", tenon::sparse::detail::to_dense(frame, sites, features, layout), features);
  }
  static Tensor from_dense(const Frame& frame, const Sites& sites, const Tensor& dense) {
    return without_gradient("from_dense", tenon::sparse::detail::from_dense(frame, sites, dense), dense);
  }
  static tenon::sparse::detail::RawVoxels<Tensor> voxelize(const Frame& frame, const Tensor& points,
                                                           const tenon::sparse::VoxelOptions& options,
                                                           const Tensor& offsets) {
    auto voxels = tenon::sparse::detail::make_voxels(frame, points, options, offsets);
    voxels.features = without_gradient("voxelize", voxels.features, points);
    return voxels;
  }
};

}  // namespace detail

// The names of <tenon/sparse.hpp>. Wherever they ask for a backend, pass an at::Device.
namespace sparse {

using tenon::sparse::Capacities, tenon::sparse::Kind, tenon::sparse::Reduction, tenon::sparse::VoxelOptions;
using tenon::sparse::from_dense, tenon::sparse::global_pool, tenon::sparse::pool, tenon::sparse::to_dense,
    tenon::sparse::voxelize;
using tenon::sparse::WeightLayout, tenon::sparse::Window;

using Frame = ops::detail::SparseBackend::Frame;
using Sites = ops::detail::SparseBackend::Sites;
using SparseTensor = tenon::sparse::BasicSparseTensor<ops::detail::SparseBackend>;
using Conv = tenon::sparse::BasicConv<ops::detail::SparseBackend>;
using Voxels = tenon::sparse::BasicVoxels<ops::detail::SparseBackend>;

}  // namespace sparse
}  // namespace tenon::ops
