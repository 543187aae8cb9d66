// The sparse operators on a backend's tensors, with their results allocated.
#pragma once

#include <tenon/epilogue.hpp>
#include <tenon/sparse/frame.hpp>

namespace tenon::sparse {

// See tenon_sparse_sites.
template <class Tensor>
struct BasicSites {
  Tensor coordinates;
  int64_t batch_size;
  // None means an unbounded grid.
  Shape spatial_shape;
  // Undefined when every row is a site.
  Tensor count;
  int64_t expected_count;

  BasicSites(Tensor rows, int64_t batch, Shape shape = Shape(), Tensor used = Tensor(), int64_t expected = 0)
      : coordinates(std::move(rows)),
        batch_size(batch),
        spatial_shape(std::move(shape)),
        count(std::move(used)),
        expected_count(expected) {}
};

namespace detail {

using tenon::detail::Argument;
using tenon::detail::sized;

template <class Tensor>
int64_t size_or_zero(const Tensor& tensor, int64_t axis) {
  return tensor.defined() && axis >= 0 && axis < tensor.dim() ? tensor.size(axis) : 0;
}

template <class B>
using Sites = BasicSites<typename B::Tensor>;

template <class B>
class SitesArgument {
 public:
  explicit SitesArgument(const Sites<B>& sites)
      : coordinates_(B::describe("coordinates", sites.coordinates)), count_(B::describe("count", sites.count)) {
    const Shape& shape = sites.spatial_shape;
    if (size_or_zero(sites.coordinates, 1) < 2 || sites.coordinates.dim() != 2)
      B::refuse("coordinates must have the shape [rows, 1 + D]");
    if (shape.size() > 4 || std::count(shape.begin(), shape.end(), 0) > 0)
      B::refuse("spatial_shape must have 1 to 4 positive sizes, or none");
    raw_.coordinates = coordinates_, raw_.count = count_, raw_.batch_size = sites.batch_size,
    raw_.expected_count = sites.expected_count;
    std::copy(shape.begin(), shape.end(), raw_.spatial_shape);
  }
  SitesArgument(const SitesArgument&) = delete;
  SitesArgument& operator=(const SitesArgument&) = delete;
  operator const tenon_sparse_sites*() const { return &raw_; }

 private:
  Argument coordinates_, count_;
  tenon_sparse_sites raw_ = sized<tenon_sparse_sites>();
};

template <class Tensor>
struct KernelMap {
  Tensor memory;
  tenon_sparse_map raw;
  int64_t input_rows, output_rows;
};

// Fills in the fields that convolution and pooling share, and makes the call.
template <class B, class Function, class Args, class Tensor = typename B::Tensor>
Tensor gather(const B& backend, Function function, Args args, const KernelMap<Tensor>& map, const Tensor& features,
              int64_t channels, const BasicEpilogue<Tensor>& epilogue) {
  const Argument raw_features = B::describe("features", features);
  const Tensor output = backend.empty({map.output_rows, channels}, B::dtype(features));
  const Argument raw_output = B::describe("output", output);
  const auto raw_epilogue = B::describe(epilogue);
  args.map = &map.raw, args.features = raw_features, args.output = raw_output, args.epilogue = raw_epilogue;
  backend.run(features, function, args);
  return output;
}

// `weight` is [Co, kernel..., C / groups].
template <class Tensor>
int64_t groups_of(const Tensor& features, const Tensor& weight) {
  return std::max<int64_t>(size_or_zero(features, 1) / std::max<int64_t>(size_or_zero(weight, weight.dim() - 1), 1), 1);
}

template <class B, class Tensor = typename B::Tensor>
Tensor convolve(const B& backend, const KernelMap<Tensor>& map, const Tensor& features, const Tensor& weight,
                const BasicEpilogue<Tensor>& epilogue) {
  const Argument raw_weight = B::describe("weight", weight);
  auto args = sized<tenon_sparse_conv_args>();
  args.weight = raw_weight, args.groups = groups_of(features, weight);
  return gather(backend, tenon_sparse_conv_forward, args, map, features, size_or_zero(weight, 0), epilogue);
}

// See tenon_sparse_pool_args for `winners`.
template <class B, class Tensor = typename B::Tensor>
Tensor pool(const B& backend, const KernelMap<Tensor>& map, const Tensor& features, Reduction reduction,
            Activation activation, const Tensor& winners = {}) {
  const Argument raw_winners = B::describe("winners", winners);
  auto args = sized<tenon_sparse_pool_args>();
  args.reduction = static_cast<int32_t>(reduction), args.winners = raw_winners;
  return gather(backend, tenon_sparse_pool_forward, args, map, features, size_or_zero(features, 1),
                BasicEpilogue<Tensor>{{}, {}, {}, activation});
}

// The gradient of pooling, and with `winners` an unpooling; see tenon_sparse_pool_backward_args.
template <class B, class Tensor = typename B::Tensor>
Tensor spread(const B& backend, const KernelMap<Tensor>& map, const Tensor& incoming, Reduction reduction,
              const Tensor& features, const Tensor& output, const Tensor& winners) {
  const Tensor result = backend.empty({map.input_rows, size_or_zero(incoming, 1)}, B::dtype(incoming));
  const Argument raw[] = {B::describe("features", features), B::describe("output", output),
                          B::describe("winners", winners), B::describe("grad_output", incoming),
                          B::describe("", result)};
  auto forward = sized<tenon_sparse_pool_args>();
  forward.map = &map.raw, forward.features = raw[0], forward.output = raw[1], forward.winners = raw[2];
  forward.reduction = static_cast<int32_t>(reduction);
  auto args = sized<tenon_sparse_pool_backward_args>();
  args.forward = &forward, args.grad_output = raw[3], args.grad_features = raw[4];
  backend.run(incoming, tenon_sparse_pool_backward, args);
  return result;
}

// int32 [output rows, taps].
template <class B, class Tensor = typename B::Tensor>
Tensor neighbors_in(const B& backend, const KernelMap<Tensor>& map, int64_t taps) {
  const Tensor table = backend.empty({map.output_rows, taps}, DType::int32);
  const Argument raw_table = B::describe("", table);
  auto args = sized<tenon_sparse_neighbors_args>();
  args.map = &map.raw, args.neighbors = raw_table;
  backend.run(table, tenon_sparse_neighbors, args);
  return table;
}

// From the sites' values to the points', or for the gradient the other way.
template <class B, class Tensor = typename B::Tensor>
Tensor at_points(const BasicFrame<B>& frame, const Sites<B>& sites, const Tensor& values, const Tensor& points,
                 const Tensor& batch_indices, const Sampling& sampling, bool backward) {
  const Tensor result = frame.backend().empty(
      {size_or_zero(backward ? sites.coordinates : points, 0), size_or_zero(values, 1)}, B::dtype(values));
  const SitesArgument<B> raw_sites(sites);
  const Argument raw[] = {B::describe("points", points), B::describe("batch_indices", batch_indices),
                          B::describe("features", values), B::describe("", result), B::describe("", frame.report())};
  auto args = sized<tenon_sparse_interpolate_args>();
  args.sites = raw_sites, args.points = raw[0], args.batch_indices = raw[1], args.report = raw[4];
  args.features = raw[backward ? 3 : 2], args.output = raw[backward ? 2 : 3];
  args.origin = sampling.origin, args.scale = sampling.scale, args.method = static_cast<int32_t>(sampling.method);
  frame.backend().run(values, backward ? tenon_sparse_interpolate_backward : tenon_sparse_interpolate_forward, args);
  return result;
}

template <class B, class Tensor = typename B::Tensor>
Tensor global_pool(const BasicFrame<B>& frame, const Sites<B>& sites, const Tensor& features, Reduction reduction) {
  const Tensor output = frame.backend().empty({sites.batch_size, size_or_zero(features, 1)}, B::dtype(features));
  const SitesArgument<B> raw_sites(sites);
  const Argument raw_features = B::describe("features", features), raw_output = B::describe("output", output);
  const Argument report = B::describe("report", frame.report());
  auto args = sized<tenon_sparse_global_pool_args>();
  args.sites = raw_sites, args.features = raw_features, args.output = raw_output, args.report = report;
  args.reduction = static_cast<int32_t>(reduction);
  frame.backend().run(features, tenon_sparse_global_pool_forward, args);
  return output;
}

template <class B, class Function, class Tensor = typename B::Tensor>
void convert(const BasicFrame<B>& frame, Function function, const Sites<B>& sites, const Tensor& features,
             const Tensor& dense) {
  const SitesArgument<B> raw_sites(sites);
  const Argument raw_features = B::describe("features", features), raw_dense = B::describe("dense", dense);
  const Argument report = B::describe("report", frame.report());
  auto args = sized<tenon_sparse_dense_args>();
  args.sites = raw_sites, args.features = raw_features, args.dense = raw_dense, args.report = report;
  frame.backend().run(dense, function, args);
}

// [batch, C, spatial_shape...], stored in `layout`.
template <class B, class Tensor = typename B::Tensor>
Tensor to_dense(const BasicFrame<B>& frame, const Sites<B>& sites, const Tensor& features, Layout layout) {
  Shape shape{sites.batch_size, size_or_zero(features, 1)};
  for (const int64_t size : sites.spatial_shape) shape.push_back(size);
  const Tensor dense = frame.backend().empty(shape, B::dtype(features), layout);
  convert(frame, tenon_sparse_to_dense, sites, features, dense);
  return dense;
}

template <class B, class Tensor = typename B::Tensor>
Tensor from_dense(const BasicFrame<B>& frame, const Sites<B>& sites, const Tensor& dense) {
  const Tensor features =
      frame.backend().empty({size_or_zero(sites.coordinates, 0), size_or_zero(dense, 1)}, B::dtype(dense));
  convert(frame, tenon_sparse_from_dense, sites, features, dense);
  return features;
}

}  // namespace detail
}  // namespace tenon::sparse
