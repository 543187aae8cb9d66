// The sparse kernels, in the sense of dispatch.hpp.
#pragma once

#include <tenon/sparse/calls.hpp>
#include <tenon/torch/backend.hpp>
#include <tenon/torch/dispatch.hpp>

namespace tenon::ops::detail {

using Map = tenon::sparse::detail::KernelMap<at::Tensor>;
using tenon::sparse::Reduction;

// The dispatcher takes a map as its memory and these numbers: its input and output rows, and then its state.
inline Shape descriptor_of(const Map& map) {
  Shape descriptor{map.input_rows, map.output_rows};
  descriptor.insert(descriptor.end(), std::begin(map.raw.state), std::end(map.raw.state));
  return descriptor;
}

// Without its address, which a traced tensor lacks.
inline Map map_of(const at::Tensor& memory, Ints descriptor) {
  Map map{memory, {}, 0, 0};
  TENON_REQUIRE(descriptor.size() == 2 + std::size(map.raw.state) && memory.is_contiguous(),
                "the map is not one that Tenon returned");
  map.input_rows = descriptor[0], map.output_rows = descriptor[1];
  std::copy(descriptor.begin() + 2, descriptor.end(), map.raw.state);
  return map;
}

inline Map map_for(const at::Tensor& features, const at::Tensor& memory, Ints descriptor) {
  TENON_REQUIRE(memory.device() == features.device(), "the features are on ", features.device(),
                " but their sites are on ", memory.device());
  Map map = map_of(memory, descriptor);
  map.raw.data = memory.data_ptr(), map.raw.bytes = memory.nbytes();
  return map;
}

inline at::Tensor empty_rows(const c10::SymInt& rows, const c10::SymInt& columns, const at::TensorOptions& options) {
  return at::empty_symint({rows, columns}, options);
}

struct SparseConvForward {
  using Tensor = at::Tensor;
  static constexpr const char* kSchema =
      "_sparse_conv(Tensor features, Tensor weight, Tensor map, int[] descriptor, Tensor? scale, Tensor? bias, Tensor? "
      "residual, int activation, float negative_slope) -> Tensor";

  static Tensor shapes(const Tensor& features, const Tensor& weight, const Tensor&, Ints descriptor, const Optional&,
                       const Optional&, const Optional&, int64_t, double) {
    return empty_rows(descriptor.at(1), size_or_zero(weight, 0), features.options());
  }

  static Tensor run(const Tensor& features, const Tensor& weight, const Tensor& map, Ints descriptor,
                    const Optional& scale, const Optional& bias, const Optional& residual, int64_t activation,
                    double negative_slope) {
    const Epilogue epilogue{or_absent(scale), or_absent(bias), or_absent(residual), static_cast<Activation>(activation),
                            negative_slope};
    return tenon::sparse::detail::convolve(Backend(features.device()), map_for(features, map, descriptor), features,
                                           weight, epilogue);
  }
};

// The gradients of the features, the weight and the bias. The weight may be float32 beside a half type.
struct SparseConvBackward {
  using Tensor = at::Tensor;
  using Result = std::tuple<Tensor, Tensor, Tensor>;
  static constexpr const char* kSchema =
      "_sparse_conv_backward(Tensor grad, Tensor features, Tensor weight, Tensor map, int[] descriptor, bool[3] "
      "wanted) -> (Tensor, Tensor, Tensor)";

  static Result shapes(const Tensor& grad, const Tensor& features, const Tensor& weight, const Tensor&, Ints,
                       std::array<bool, 3> wanted) {
    return {empty_like_if(wanted[0], features), empty_like_if(wanted[1], weight), bias_gradient_if(wanted[2], grad)};
  }

  static Result run(const Tensor& grad, const Tensor& features, const Tensor& weight, const Tensor& memory,
                    Ints descriptor, std::array<bool, 3> wanted) {
    const Map map = map_for(features, memory, descriptor);
    const Result result = shapes(grad, features, weight, memory, descriptor, wanted);
    const Tensor narrowed = weight.to(features.scalar_type());
    const Argument raw[] = {
        describe("features", features),    describe("weight", narrowed),      describe("grad", grad),
        describe("", std::get<0>(result)), describe("", std::get<1>(result)), describe("", std::get<2>(result))};
    auto forward = sized<tenon_sparse_conv_args>();
    forward.map = &map.raw, forward.features = raw[0], forward.weight = raw[1];
    forward.groups = tenon::sparse::detail::groups_of(features, weight);
    auto args = sized<tenon_sparse_conv_backward_args>();
    args.forward = &forward, args.grad_output = raw[2], args.grad_features = raw[3], args.grad_weight = raw[4],
    args.grad_bias = raw[5];
    detail::run(features.device(), tenon_sparse_conv_backward, args);
    return result;
  }
};

// The result, and its winners if they are asked for.
struct SparsePoolForward {
  using Tensor = at::Tensor;
  using Result = std::tuple<Tensor, Tensor>;
  static constexpr const char* kSchema =
      "_sparse_pool(Tensor features, Tensor map, int[] descriptor, int reduction, int activation, bool winners) -> "
      "(Tensor, Tensor)";

  static Tensor winners_if(bool wanted, const Tensor& features, Ints descriptor) {
    return wanted ? empty_rows(descriptor.at(1), size_or_zero(features, 1), features.options().dtype(at::kInt))
                  : Tensor();
  }

  static Result shapes(const Tensor& features, const Tensor&, Ints descriptor, int64_t, int64_t, bool with_winners) {
    return {empty_rows(descriptor.at(1), size_or_zero(features, 1), features.options()),
            winners_if(with_winners, features, descriptor)};
  }

  static Result run(const Tensor& features, const Tensor& map, Ints descriptor, int64_t reduction, int64_t activation,
                    bool with_winners) {
    const Tensor winners = winners_if(with_winners, features, descriptor);
    return {
        tenon::sparse::detail::pool(Backend(features.device()), map_for(features, map, descriptor), features,
                                    static_cast<Reduction>(reduction), static_cast<Activation>(activation), winners),
        winners};
  }
};

// The inputs that `winners` names.
struct SparseSelect {
  using Tensor = at::Tensor;
  static constexpr const char* kSchema =
      "_sparse_select(Tensor features, Tensor map, int[] descriptor, Tensor winners) -> Tensor";

  static Tensor shapes(const Tensor& features, const Tensor&, Ints descriptor, const Tensor&) {
    return empty_rows(descriptor.at(1), size_or_zero(features, 1), features.options());
  }

  static Tensor run(const Tensor& features, const Tensor& map, Ints descriptor, const Tensor& winners) {
    return tenon::sparse::detail::pool(Backend(features.device()), map_for(features, map, descriptor), features,
                                       static_cast<Reduction>(TENON_SPARSE_REDUCE_WINNER), Activation::none, winners);
  }
};

struct SparsePoolBackward {
  using Tensor = at::Tensor;
  static constexpr const char* kSchema =
      "_sparse_pool_backward(Tensor grad, Tensor map, int[] descriptor, int reduction, Tensor? features, Tensor? "
      "output, Tensor? winners) -> Tensor";

  static Tensor shapes(const Tensor& grad, const Tensor&, Ints descriptor, int64_t, const Optional&, const Optional&,
                       const Optional&) {
    return empty_rows(descriptor.at(0), size_or_zero(grad, 1), grad.options());
  }

  static Tensor run(const Tensor& grad, const Tensor& map, Ints descriptor, int64_t reduction, const Optional& features,
                    const Optional& output, const Optional& winners) {
    return tenon::sparse::detail::spread(Backend(grad.device()), map_for(grad, map, descriptor), grad,
                                         static_cast<Reduction>(reduction), or_absent(features), or_absent(output),
                                         or_absent(winners));
  }
};

struct ReduceBackward {
  using Tensor = at::Tensor;
  static constexpr const char* kSchema =
      "_sparse_reduce_backward(Tensor grad, Tensor owners, Tensor? count, int reduction, Tensor? features, Tensor? "
      "output) -> Tensor";

  static Tensor shapes(const Tensor& grad, const Tensor& owners, const Optional&, int64_t, const Optional&,
                       const Optional&) {
    return empty_rows(size_or_zero(owners, 0), size_or_zero(grad, 1), grad.options());
  }

  static Tensor run(const Tensor& grad, const Tensor& owners, const Optional& count, int64_t reduction,
                    const Optional& features, const Optional& output) {
    const Tensor result = shapes(grad, owners, {}, 0, {}, {});
    const Argument raw[] = {describe("owners", owners),
                            describe("count", or_absent(count)),
                            describe("features", or_absent(features)),
                            describe("output", or_absent(output)),
                            describe("grad", grad),
                            describe("", result)};
    auto args = sized<tenon_sparse_reduce_backward_args>();
    args.owners = raw[0], args.count = raw[1], args.features = raw[2], args.output = raw[3], args.grad_output = raw[4];
    args.grad_features = raw[5], args.reduction = static_cast<int32_t>(reduction);
    detail::run(grad.device(), tenon_sparse_reduce_backward, args);
    return result;
  }
};

// From the sites' values to the points', or for the gradient the other way.
struct AtPoints {
  using Tensor = at::Tensor;
  static constexpr const char* kSchema =
      "_sparse_at_points(Tensor values, Tensor coordinates, Tensor? count, int batch_size, int[] spatial_shape, Tensor "
      "points, Tensor? batch_indices, int method, float origin, float scale, bool backward) -> Tensor";

  static Tensor shapes(const Tensor& values, const Tensor& coordinates, const Optional&, int64_t, Ints,
                       const Tensor& points, const Optional&, int64_t, double, double, bool backward) {
    return empty_rows(size_or_zero(backward ? coordinates : points, 0), size_or_zero(values, 1), values.options());
  }

  static Tensor run(const Tensor& values, const Tensor& coordinates, const Optional& count, int64_t batch_size,
                    Ints shape, const Tensor& points, const Optional& batch_indices, int64_t method, double origin,
                    double scale, bool backward) {
    using Frame = tenon::sparse::BasicFrame<Backend>;
    const Frame frame = backward ? Frame::no_wait(values.device(), {}) : Frame(values.device());
    return tenon::sparse::detail::at_points(
        frame, {coordinates, batch_size, shape.vec(), or_absent(count)}, values, points, or_absent(batch_indices),
        {static_cast<tenon::sparse::Interpolation>(method), origin, scale}, backward);
  }
};

// What takes sites rather than a map.
enum class AtSites : int64_t { to_dense, to_dense_channels_last, from_dense, sum, mean, max };

struct SitesForward {
  using Tensor = at::Tensor;
  using Sites = tenon::sparse::BasicSites<Tensor>;
  static constexpr const char* kSchema =
      "_sparse_at_sites(Tensor values, Tensor coordinates, Tensor? count, int batch_size, int[] spatial_shape, int "
      "operation, bool check) -> Tensor";

  static AtSites pooling(Reduction reduction) {
    return static_cast<AtSites>(static_cast<int64_t>(reduction) + kBeforeReductions);
  }

  static Tensor shapes(const Tensor& values, const Tensor& coordinates, const Optional&, int64_t batch_size, Ints shape,
                       int64_t operation, bool) {
    const auto which = static_cast<AtSites>(operation);
    if (which >= AtSites::from_dense)
      return empty_rows(which == AtSites::from_dense ? size_or_zero(coordinates, 0) : batch_size,
                        size_or_zero(values, 1), values.options());
    const bool last = which == AtSites::to_dense_channels_last;
    std::vector<c10::SymInt> sizes(shape.begin(), shape.end());
    sizes.insert(last ? sizes.end() : sizes.begin(), size_or_zero(values, 1));
    sizes.insert(sizes.begin(), batch_size);
    return at::empty_symint(sizes, values.options()).movedim(last ? -1 : 1, 1);
  }

  template <class Frame>
  static Tensor in(const Frame& frame, const Tensor& values, const Sites& sites, AtSites which) {
    namespace calls = tenon::sparse::detail;
    if (which == AtSites::from_dense) return calls::from_dense(frame, sites, values);
    if (which < AtSites::from_dense)
      return calls::to_dense(frame, sites, values,
                             which == AtSites::to_dense ? Layout::contiguous : Layout::channels_last);
    return calls::global_pool(frame, sites, values,
                              static_cast<Reduction>(static_cast<int64_t>(which) - kBeforeReductions));
  }

  static Tensor run(const Tensor& values, const Tensor& coordinates, const Optional& count, int64_t batch_size,
                    Ints shape, int64_t operation, bool check) {
    using Frame = tenon::sparse::BasicFrame<Backend>;
    const Frame frame = check ? Frame(values.device()) : Frame::no_wait(values.device(), {});
    return in(frame, values, {coordinates, batch_size, shape.vec(), or_absent(count)}, static_cast<AtSites>(operation));
  }

 private:
  static constexpr int64_t kBeforeReductions = static_cast<int64_t>(AtSites::sum) - TENON_SPARSE_REDUCE_SUM;
};

}  // namespace tenon::ops::detail
