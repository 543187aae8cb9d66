// Exact distances, nearest neighbours and matching on at::Tensor. Link Tenon::torch_distance.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include <tenon/detail/distance_calls.hpp>
#include <tenon/torch/autograd.hpp>
#include <tenon/torch/backend.hpp>

namespace tenon::ops {

using tenon::Metric;
using Neighbors = BasicNeighbors<at::Tensor>;
using MatchOptions = BasicMatchOptions<at::Tensor>;
using Matches = BasicMatches<at::Tensor>;

namespace detail {

// Its result is at least float32, which the gradient needs.
struct Cdist : torch::autograd::Function<Cdist> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x1, const at::Tensor& x2,
                            const Metric& metric) {
    const DType type = x1.scalar_type() == at::kDouble ? DType::float64 : DType::float32;
    const at::Tensor distances = tenon::detail::distance_matrix(Backend(x1.device()), x1, x2, metric, type);
    context->save_for_backward({x1, x2, distances});
    context->saved_data["kind"] = metric.kind, context->saved_data["p"] = metric.p;
    return distances;
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& incoming) {
    const auto saved = context->get_saved_variables();
    Metric metric(context->saved_data["p"].toDouble());
    metric.kind = static_cast<int32_t>(context->saved_data["kind"].toInt());
    torch::autograd::variable_list gradients(3);
    for (size_t side = 0; side < 2; ++side) {
      if (context->needs_input_grad(side)) gradients[side] = at::empty(saved[side].sizes(), saved[side].options());
    }
    tenon::detail::distance_gradients(Backend(saved[0].device()), saved[0], saved[1], saved[2],
                                      incoming[0].resolve_neg(), metric, gradients[0], gradients[1]);
    for (at::Tensor& gradient : gradients) {
      if (gradient.defined())
        gradient = without_gradient("the gradient of cdist", gradient, saved[0], saved[1], incoming[0]);
    }
    return gradients;
  }
};

}  // namespace detail

// Differentiable once.
inline at::Tensor cdist(const at::Tensor& x1, const at::Tensor& x2, const Metric& metric = {}) {
  if (detail::needs_gradient(x1, x2)) return detail::Cdist::apply(x1, x2, metric).to(x1.scalar_type());
  return tenon::detail::distance_matrix(detail::Backend(x1.device()), x1, x2, metric,
                                        tenon::detail::distance_type<detail::Backend>(x1));
}

inline Neighbors knn(const at::Tensor& queries, const at::Tensor& points, int64_t k, const Metric& metric = {},
                     const at::Tensor& query_count = {}, const at::Tensor& point_count = {}) {
  TORCH_CHECK(k >= 0, "knn: k is ", k, "; it cannot be negative");
  const Neighbors found = tenon::detail::find_neighbors(detail::Backend(queries.device()), queries, points, k, metric,
                                                        query_count, point_count);
  return {detail::without_gradient("knn", found.distances, queries, points), found.indices};
}

inline Matches match(const at::Tensor& a, const at::Tensor& b, const MatchOptions& options = MatchOptions()) {
  const Matches found = tenon::detail::find_matches(detail::Backend(a.device()), a, b, options);
  return {found.matches, detail::without_gradient("match", found.distances, a, b), found.indices};
}

namespace detail {

struct DistanceOps {
  using Tensor = at::Tensor;
  using Optional = c10::optional<Tensor>;

  static Metric metric_named(c10::string_view name, double p) {
    if (name == "sqeuclidean") return Metric::squared_euclidean();
    if (name == "cosine") return Metric::cosine();
    if (name == "hamming") return Metric::hamming();
    TORCH_CHECK(name == "minkowski" || name == "euclidean", "metric is '", name,
                "'; it must be minkowski, euclidean, sqeuclidean, cosine or hamming");
    return name == "euclidean" ? 2 : p;
  }

  static Tensor cdist(const Tensor& x1, const Tensor& x2, double p, c10::string_view metric) {
    return ops::cdist(x1, x2, metric_named(metric, p));
  }

  static std::tuple<Tensor, Tensor> knn(const Tensor& queries, const Tensor& points, int64_t k, double p,
                                        c10::string_view metric, const Optional& query_count,
                                        const Optional& point_count) {
    const Neighbors found =
        ops::knn(queries, points, k, metric_named(metric, p), or_absent(query_count), or_absent(point_count));
    return {found.distances, found.indices};
  }

  static std::tuple<Tensor, Tensor, Tensor> match(const Tensor& a, const Tensor& b, c10::string_view metric,
                                                  double ratio, bool mutual, c10::optional<double> max_distance,
                                                  const Optional& positions_a, const Optional& positions_b,
                                                  double radius, const Optional& count_a, const Optional& count_b) {
    const auto limit = max_distance ? std::optional(*max_distance) : std::nullopt;
    const Matches found = ops::match(a, b,
                                     {metric_named(metric, 2), ratio, mutual, limit, or_absent(positions_a),
                                      or_absent(positions_b), radius, or_absent(count_a), or_absent(count_b)});
    return {found.matches, found.distances, found.indices};
  }
};

}  // namespace detail
}  // namespace tenon::ops

namespace tenon {

// Adds this header's operators to the dispatcher as tenon::*. Calling it again does nothing.
inline void register_distance_ops() {
  ops::detail::register_once("tenon::cdist", [](torch::Library& library) {
    using Ops = ops::detail::DistanceOps;
    library.def("cdist(Tensor x1, Tensor x2, float p=2., str metric=\"minkowski\") -> Tensor", Ops::cdist);
    library.def(
        "knn(Tensor queries, Tensor points, int k, float p=2., str metric=\"minkowski\", Tensor? query_count=None, "
        "Tensor? point_count=None) -> (Tensor, Tensor)",
        Ops::knn);
    library.def(
        "match(Tensor a, Tensor b, str metric, float ratio, bool mutual, float? max_distance, Tensor? positions_a, "
        "Tensor? positions_b, float radius, Tensor? count_a, Tensor? count_b) -> (Tensor, Tensor, Tensor)",
        Ops::match);
  });
}

}  // namespace tenon
