// Voxels, octrees and sparse layers on at::Tensor. Link Tenon::torch_sparse.
#pragma once

#include <tenon/sparse/octree.hpp>
#include <tenon/torch/autograd.hpp>
#include <tenon/torch/sparse_kernels.hpp>

namespace tenon::ops {
namespace detail {

// The operators that carry values, with autocast and gradients.
struct SparseBackend : Backend {
  using Frame = tenon::sparse::BasicFrame<SparseBackend>;
  using Sites = tenon::sparse::BasicSites<Tensor>;

  using Backend::Backend;

  static Tensor convolve(const SparseBackend&, const Map& map, const Tensor& given, const Tensor& given_weight,
                         const Epilogue& given_epilogue) {
    const Autocast cast(given);
    const Tensor features = cast.narrow(given), weight = cast.narrow(given_weight), master = cast.either(given_weight);
    const Epilogue epilogue = cast(given_epilogue);
    const Shape descriptor = descriptor_of(map);
    const auto forward = [&](const Epilogue& e) {
      return call_kernel<SparseConvForward>(features, weight, map.memory, Ints(descriptor), if_defined(e.scale),
                                            if_defined(e.bias), if_defined(e.residual),
                                            static_cast<int64_t>(e.activation), e.negative_slope);
    };
    if (!needs_gradient(features, master, epilogue.scale, epilogue.bias, epilogue.residual)) return forward(epilogue);
    const Rule rule = [descriptor](const Tensor& incoming, const Tensors& saved, const std::vector<bool>& wanted) {
      return listed(call_kernel<SparseConvBackward>(incoming, saved[0], saved[1], saved[2], Ints(descriptor),
                                                    std::array<bool, 3>{wanted[0], wanted[1], wanted[2]}));
    };
    return composed(master, epilogue, [&](const Tensor& w, const Tensor& bias) {
      return differentiable("sparse convolution", forward({epilogue.scale, bias}), {features, w, bias},
                            {features, w, map.memory}, rule);
    });
  }

  static Tensor pool(const SparseBackend&, const Map& map, const Tensor& features, Reduction reduction,
                     Activation activation) {
    const bool tracked = needs_gradient(features);
    const Tensor output = pool_with(map, features, reduction, tracked ? Activation::none : activation, false).first;
    return tracked ? activated(output, activation, Epilogue().negative_slope) : output;
  }

  static Tensor global_pool(const Frame& frame, const Sites& sites, const Tensor& features, Reduction reduction) {
    const Tensor output = at_sites(frame, sites, features, SitesForward::pooling(reduction));
    return with_owners("global pooling", features, output, sites.coordinates.select(1, 0), sites.count, reduction);
  }

  static Tensor to_dense(const Frame& frame, const Sites& sites, const Tensor& features, Layout layout) {
    const Tensor dense = at_sites(frame, sites, features,
                                  layout == Layout::contiguous ? AtSites::to_dense : AtSites::to_dense_channels_last);
    return with_adjoint("to_dense", sites, features, dense, AtSites::from_dense);
  }

  static Tensor from_dense(const Frame& frame, const Sites& sites, const Tensor& dense) {
    return with_adjoint("from_dense", sites, dense, at_sites(frame, sites, dense, AtSites::from_dense),
                        AtSites::to_dense);
  }

  static tenon::sparse::detail::RawVoxels<SparseBackend> voxelize(const Frame& frame, const Tensor& points,
                                                                  tenon::sparse::VoxelOptions options,
                                                                  const Tensor& offsets) {
    const bool tracked = needs_gradient(points) && options.max_points == 0;
    const at::ScalarType type = scalar_type_of(options.feature_dtype);
    if (tracked) options.with_point_voxels = true, options.feature_dtype = dtype(points);
    auto voxels = tenon::sparse::detail::make_voxels(frame, points, options, offsets);
    // libtorch's allocator can only follow tensors of its own across streams.
    for (Tensor* result : {&voxels.features, &voxels.points, &voxels.point_counts, &voxels.point_voxels})
      if (result->defined()) *result = result->clone();
    voxels.features =
        tracked ? with_owners("voxelize", points, voxels.features, voxels.point_voxels, {}, options.reduction).to(type)
                : without_gradient("hard voxelisation", voxels.features, {points});
    if (voxels.points.defined()) voxels.points = without_gradient("hard voxelisation", voxels.points, {points});
    return voxels;
  }

  static std::pair<Tensor, Tensor> pool_with_winners(const SparseBackend&, const Map& map, const Tensor& features) {
    return pool_with(map, features, Reduction::max, Activation::none, true);
  }

  static Tensor unpool(const SparseBackend&, const Map& map, const Tensor& features, const Tensor& winners) {
    const Shape descriptor = descriptor_of(map);
    const Tensor output =
        call_kernel<SparsePoolBackward>(features, map.memory, Ints(descriptor), static_cast<int64_t>(Reduction::max),
                                        Optional(), Optional(), Optional(winners));
    const Rule rule = [descriptor](const Tensor& incoming, const Tensors& saved, const std::vector<bool>&) {
      return Tensors{call_kernel<SparseSelect>(incoming, saved[0], Ints(descriptor), saved[1])};
    };
    return differentiable("unpooling", output, {features}, {map.memory, winners}, rule);
  }

  static Tensor interpolate(const Frame& frame, const Sites& sites, const Tensor& features, const Tensor& points,
                            const Tensor& batch_indices, const tenon::sparse::Sampling& sampling) {
    const auto kernel = [batch_size = sites.batch_size, shape = sites.spatial_shape, sampling](
                            const Tensor& values, const Tensors& saved, bool backward) {
      return call_kernel<AtPoints>(values, saved[0], if_defined(saved[1]), batch_size, Ints(shape), saved[2],
                                   if_defined(saved[3]), static_cast<int64_t>(sampling.method), sampling.origin,
                                   sampling.scale, backward);
    };
    const Tensors saved{sites.coordinates, sites.count, points, batch_indices};
    const Tensor output = is_traced(features) ? kernel(features, saved, false)
                                              : tenon::sparse::detail::at_points(frame, sites, features, points,
                                                                                 batch_indices, sampling, false);
    const Rule rule = [kernel](const Tensor& incoming, const Tensors& kept, const std::vector<bool>& wanted) {
      TENON_SUPPORTED(!wanted[1], "interpolation has no gradient for its points in Tenon; detach them");
      return Tensors{kernel(incoming, kept, true), Tensor()};
    };
    return differentiable("interpolation", output, {features, points}, saved, rule);
  }

 private:
  // The result, and the winners of a maximum if they are asked for.
  static std::pair<Tensor, Tensor> pool_with(const Map& map, const Tensor& features, Reduction reduction,
                                             Activation activation, bool with_winners) {
    const Shape descriptor = descriptor_of(map);
    const auto [output, winners] =
        call_kernel<SparsePoolForward>(features, map.memory, Ints(descriptor), static_cast<int64_t>(reduction),
                                       static_cast<int64_t>(activation), with_winners);
    const bool compares = reduction == Reduction::max && !with_winners;
    const Rule rule = [descriptor, reduction](const Tensor& incoming, const Tensors& saved, const std::vector<bool>&) {
      return Tensors{call_kernel<SparsePoolBackward>(incoming, saved[0], Ints(descriptor),
                                                     static_cast<int64_t>(reduction), if_defined(saved[1]),
                                                     if_defined(saved[2]), if_defined(saved[3]))};
    };
    return {differentiable("sparse pooling", output, {features},
                           {map.memory, compares ? features : Tensor(), compares ? output : Tensor(), winners}, rule),
            winners};
  }

  static Tensor at_sites(const Frame& frame, const Sites& sites, const Tensor& values, AtSites which) {
    if (!is_traced(values)) return SitesForward::in(frame, values, sites, which);
    return call_kernel<SitesForward>(values, sites.coordinates, if_defined(sites.count), sites.batch_size,
                                     Ints(sites.spatial_shape), static_cast<int64_t>(which), true);
  }

  static Tensor with_adjoint(const char* name, const Sites& sites, const Tensor& input, const Tensor& result,
                             AtSites adjoint) {
    const Rule rule = [batch_size = sites.batch_size, shape = sites.spatial_shape, adjoint](
                          const Tensor& incoming, const Tensors& saved, const std::vector<bool>&) {
      return Tensors{call_kernel<SitesForward>(incoming, saved[0], if_defined(saved[1]), batch_size, Ints(shape),
                                               static_cast<int64_t>(adjoint), false)};
    };
    return differentiable(name, result, {input}, {sites.coordinates, sites.count}, rule);
  }

  static Tensor with_owners(const char* name, const Tensor& input, const Tensor& result, const Tensor& owners,
                            const Tensor& count, Reduction reduction) {
    const Rule rule = [reduction](const Tensor& incoming, const Tensors& saved, const std::vector<bool>&) {
      return Tensors{call_kernel<ReduceBackward>(incoming, saved[0], if_defined(saved[1]),
                                                 static_cast<int64_t>(reduction), if_defined(saved[2]),
                                                 if_defined(saved[3]))};
    };
    const bool compares = reduction == Reduction::max;
    return differentiable(name, result, {input},
                          {owners, count, compares ? input : Tensor(), compares ? result : Tensor()}, rule);
  }
};

}  // namespace detail

// The names of <tenon/sparse.hpp>. Wherever they ask for a backend, pass an at::Device.
namespace sparse {

using tenon::sparse::Capacities, tenon::sparse::Kind, tenon::sparse::Reduction, tenon::sparse::VoxelOptions;
using tenon::sparse::from_dense, tenon::sparse::global_pool, tenon::sparse::pool, tenon::sparse::to_dense,
    tenon::sparse::voxelize;
using tenon::sparse::interpolate, tenon::sparse::Interpolation, tenon::sparse::OctreeOptions, tenon::sparse::Sampling;
using tenon::sparse::WeightLayout, tenon::sparse::Window;

// One pass through a network.
using Frame = ops::detail::SparseBackend::Frame;
// Occupied cells and their grid.
using Sites = ops::detail::SparseBackend::Sites;
// Features at sites, with the maps made so far.
using SparseTensor = tenon::sparse::BasicSparseTensor<ops::detail::SparseBackend>;
// A sparse convolution that takes part in autograd.
using Conv = tenon::sparse::BasicConv<ops::detail::SparseBackend>;
// What voxelize makes.
using Voxels = tenon::sparse::BasicVoxels<ops::detail::SparseBackend>;
// An octree with ocnn's keys and row order.
using Octree = tenon::sparse::BasicOctree<ops::detail::SparseBackend>;
// A convolution on an octree's nodes.
using OctreeConv = tenon::sparse::BasicOctreeConv<ops::detail::SparseBackend>;

}  // namespace sparse
}  // namespace tenon::ops
