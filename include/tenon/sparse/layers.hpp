// The sparse tensor, and the layers that networks are assembled from.
#pragma once

#include <cmath>
#include <functional>
#include <numeric>
#include <tenon/sparse/site_set.hpp>

namespace tenon::sparse {

// Features at some sites. A layer's result shares its sites and their maps with its copies and its submanifold
// successors. It is for one thread at a time.
template <class B>
class BasicSparseTensor {
 public:
  using Tensor = typename B::Tensor;

  // [rows, C].
  Tensor features;

  // Each layer that is given this tensor reads the coordinates as they are then.
  BasicSparseTensor(BasicFrame<B> frame, Tensor values, BasicSites<Tensor> sites)
      : BasicSparseTensor(std::move(values), std::make_shared<detail::SiteSet<B>>(std::move(frame), std::move(sites))) {
  }

  // Internal.
  BasicSparseTensor(Tensor values, typename detail::SiteSet<B>::Shared sites)
      : features(std::move(values)), sites_(std::move(sites)) {}

  // Those of a result are Tenon's own, and are only for reading.
  const BasicSites<Tensor>& sites() const { return sites_->sites(); }
  const BasicFrame<B>& frame() const { return sites_->frame; }
  BasicSparseTensor with_features(Tensor values) const { return {std::move(values), sites_}; }

  // How many rows are sites. In a no-wait frame this waits for the GPU.
  int64_t count() const {
    return sites().count.defined() ? static_cast<int64_t>(frame().backend().download(sites().count)[0])
                                   : sites().coordinates.size(0);
  }

  // Internal: runs `layer` on the map of `window`, onto `target`'s sites or else those that the window makes.
  template <class Layer>
  BasicSparseTensor through(const Window& window, const BasicSparseTensor* target, Layer layer) const {
    if (window.kind == Kind::inverse && !target)
      B::refuse("an inverse layer needs the tensor to return to: call onto(input, target)");
    detail::KernelMap<Tensor> map;
    auto output = sites_->through(window, target ? target->sites_.get() : nullptr, &map);
    return {layer(map), std::move(output)};
  }

 private:
  typename detail::SiteSet<B>::Shared sites_;
};

// A sparse convolution with its weights and its epilogue.
template <class B>
class BasicConv {
 public:
  using Tensor = typename B::Tensor;
  using SparseTensor = BasicSparseTensor<B>;

  Window window;
  // As it was given, so that the layer follows a parameter that is moved, loaded or trained.
  Tensor weight;
  WeightLayout layout;
  // A depthwise layer has as many as it has channels.
  int64_t groups;
  // Set its bias and activation here.
  BasicEpilogue<Tensor> epilogue{};

  BasicConv(Window geometry, Tensor stored, WeightLayout stored_as = WeightLayout::output_first,
            int64_t group_count = 1)
      : window(std::move(geometry)), weight(std::move(stored)), layout(stored_as), groups(group_count) {
    output_first();
  }

  // A view of the weight as [Co, kernel..., C / groups].
  Tensor output_first() const {
    const auto rank = static_cast<int64_t>(window.kernel.size()) + 2;
    const auto unfolded = [&](int64_t rows, int64_t columns) {
      Shape shape = window.kernel;
      shape.push_back(rows), shape.push_back(columns);
      return weight.view(shape);
    };
    const auto with_first = [rank](const Tensor& tensor, int64_t first) {
      Shape order{first};
      for (int64_t axis = 0; axis < rank; ++axis)
        if (axis != first) order.push_back(axis);
      return tensor.permute(order);
    };
    if (layout == WeightLayout::ocnn || layout == WeightLayout::ocnn_transposed) {
      const int64_t taps = std::accumulate(window.kernel.begin(), window.kernel.end(), int64_t{1}, std::multiplies());
      if (detail::size_or_zero(weight, 0) != taps || weight.dim() != 3)
        B::refuse("the weights must be [" + std::to_string(taps) + " taps, channels, channels]");
      return with_first(unfolded(weight.size(1), weight.size(2)), rank - (layout == WeightLayout::ocnn ? 1 : 2));
    }
    if (!weight.defined() || weight.dim() != rank)
      B::refuse("the weight must have " + std::to_string(rank) + " dimensions, as its window implies");
    const auto all_one = [](const Shape& sizes) {
      return std::all_of(sizes.begin(), sizes.end(), [](int64_t size) { return size == 1; });
    };
    if (layout == WeightLayout::spconv2 && groups == 1 && all_one(window.kernel) &&
        (window.kind == Kind::submanifold || window.kind == Kind::inverse || all_one(window.stride)))
      return with_first(unfolded(weight.size(rank - 1), weight.size(0)), rank - 1);
    return layout == WeightLayout::spconv1 ? with_first(weight, rank - 1) : weight;
  }

  // Makes a following batch norm, with its stored statistics, part of the epilogue.
  void fold_batch_norm(const B& backend, const Tensor& gamma, const Tensor& beta, const Tensor& mean,
                       const Tensor& variance, double epsilon) {
    const int64_t channels = output_first().size(0);
    const auto values = [&](const Tensor& tensor, double absent) {
      if (tensor.defined() && tensor.numel() != channels)
        B::refuse("fold_batch_norm: each tensor needs " + std::to_string(channels) + " values");
      return tensor.defined() ? backend.download(tensor) : std::vector<double>(static_cast<size_t>(channels), absent);
    };
    auto scale = values(epilogue.scale, 1), bias = values(epilogue.bias, 0);
    const auto g = values(gamma, 1), b = values(beta, 0), m = values(mean, 0), v = values(variance, 1);
    for (size_t c = 0; c < scale.size(); ++c) {
      const double factor = g[c] / std::sqrt(v[c] + epsilon);
      scale[c] *= factor, bias[c] = (bias[c] - m[c]) * factor + b[c];
    }
    const DType dtype = B::dtype(weight) == DType::float64 ? DType::float64 : DType::float32;
    epilogue.scale = backend.upload(scale, dtype), epilogue.bias = backend.upload(bias, dtype);
  }

  SparseTensor operator()(const SparseTensor& input) const { return run(input, nullptr, epilogue); }

  // Adds `residual` before the activation. The result has its sites.
  SparseTensor operator()(const SparseTensor& input, const SparseTensor& residual) const {
    BasicEpilogue<Tensor> with_residual = epilogue;
    with_residual.residual = residual.features;
    return run(input, &residual, with_residual);
  }

  // Computes the layer at `target`'s sites, as an inverse layer must.
  SparseTensor onto(const SparseTensor& input, const SparseTensor& target) const {
    return run(input, &target, epilogue);
  }

 private:
  template <class>
  friend class BasicOctreeConv;

  Tensor convolve(const B& backend, const detail::KernelMap<Tensor>& map, const Tensor& features,
                  const BasicEpilogue<Tensor>& finish) const {
    const Tensor turned = output_first();
    const int64_t channels = detail::size_or_zero(features, 1), each = turned.size(turned.dim() - 1);
    if (groups < 1 || channels % groups != 0 || channels / groups != each) {
      B::refuse("the features have " + std::to_string(channels) + " channels; this layer takes " +
                std::to_string(each) + " for each group, and its groups is " + std::to_string(groups));
    }
    return B::convolve(backend, map, features, turned, finish);
  }

  SparseTensor run(const SparseTensor& input, const SparseTensor* target, const BasicEpilogue<Tensor>& finish) const {
    return input.through(window, target, [&](const auto& map) {
      return convolve(input.frame().backend(), map, input.features, finish);
    });
  }
};

// A ReLU after the maximum gives spconv's max pool.
template <class B>
BasicSparseTensor<B> pool(const BasicSparseTensor<B>& input, const Window& window, Reduction reduction,
                          Activation activation = Activation::none) {
  return input.through(window, nullptr, [&](const auto& map) {
    return B::pool(input.frame().backend(), map, input.features, reduction, activation);
  });
}

// [N, C]: the features at `points`; see tenon_sparse_interpolate_args.
template <class B>
typename B::Tensor interpolate(const BasicSparseTensor<B>& input, const typename B::Tensor& points,
                               const Sampling& sampling = {}, const typename B::Tensor& batch_indices = {}) {
  return B::interpolate(input.frame(), input.sites(), input.features, points, batch_indices, sampling);
}

// [batch_size, C].
template <class B>
typename B::Tensor global_pool(const BasicSparseTensor<B>& input, Reduction reduction) {
  return B::global_pool(input.frame(), input.sites(), input.features, reduction);
}

// [batch_size, C, spatial_shape...].
template <class B>
typename B::Tensor to_dense(const BasicSparseTensor<B>& input, Layout layout = Layout::contiguous) {
  return B::to_dense(input.frame(), input.sites(), input.features, layout);
}

// The cells of [batch, C, spatial_shape...] where some channel is not zero.
template <class B>
BasicSparseTensor<B> from_dense(const BasicFrame<B>& frame, const typename B::Tensor& dense) {
  const auto sites = detail::dense_sites(frame, dense);
  return {B::from_dense(frame, sites->sites(), dense), sites};
}

// The last three are defined if VoxelOptions asks for them.
template <class B>
struct BasicVoxels {
  BasicSparseTensor<B> tensor;
  typename B::Tensor points, point_counts, point_voxels;
};

// `points` is [N, F] and `batch_offsets` int32 [batch_size + 1]; see tenon_sparse_voxelize_args.
template <class B>
BasicVoxels<B> voxelize(const BasicFrame<B>& frame, const typename B::Tensor& points, const VoxelOptions& options,
                        const typename B::Tensor& batch_offsets = {}) {
  const auto raw = B::voxelize(frame, points, options, batch_offsets);
  return {{raw.features, raw.sites}, raw.points, raw.point_counts, raw.point_voxels};
}

namespace detail {

// The operators that carry values, as a backend without gradients has them. One with gradients hides these.
template <class B, class Tensor>
struct ForwardOperators {
  static Tensor convolve(const B& backend, const KernelMap<Tensor>& map, const Tensor& features, const Tensor& weight,
                         const BasicEpilogue<Tensor>& epilogue) {
    return detail::convolve(backend, map, features, weight, epilogue);
  }
  static Tensor pool(const B& backend, const KernelMap<Tensor>& map, const Tensor& features, Reduction reduction,
                     Activation activation) {
    return detail::pool(backend, map, features, reduction, activation);
  }
  static std::pair<Tensor, Tensor> pool_with_winners(const B& backend, const KernelMap<Tensor>& map,
                                                     const Tensor& features) {
    const Tensor winners = backend.empty({map.output_rows, size_or_zero(features, 1)}, DType::int32);
    return {detail::pool(backend, map, features, Reduction::max, Activation::none, winners), winners};
  }
  static Tensor unpool(const B& backend, const KernelMap<Tensor>& map, const Tensor& features, const Tensor& winners) {
    return spread(backend, map, features, Reduction::max, Tensor(), Tensor(), winners);
  }
  static Tensor interpolate(const BasicFrame<B>& frame, const BasicSites<Tensor>& sites, const Tensor& features,
                            const Tensor& points, const Tensor& batch_indices, const Sampling& sampling) {
    return at_points(frame, sites, features, points, batch_indices, sampling, false);
  }
  static Tensor global_pool(const BasicFrame<B>& frame, const BasicSites<Tensor>& sites, const Tensor& features,
                            Reduction reduction) {
    return detail::global_pool(frame, sites, features, reduction);
  }
  static Tensor to_dense(const BasicFrame<B>& frame, const BasicSites<Tensor>& sites, const Tensor& features,
                         Layout layout) {
    return detail::to_dense(frame, sites, features, layout);
  }
  static Tensor from_dense(const BasicFrame<B>& frame, const BasicSites<Tensor>& sites, const Tensor& dense) {
    return detail::from_dense(frame, sites, dense);
  }
  static RawVoxels<B> voxelize(const BasicFrame<B>& frame, const Tensor& points, const VoxelOptions& options,
                               const Tensor& offsets) {
    return detail::make_voxels(frame, points, options, offsets);
  }
};

}  // namespace detail
}  // namespace tenon::sparse
