// Exact distances, nearest neighbours and matching on at::Tensor. Link Tenon::torch_distance.
#pragma once

#include <ATen/ExpandUtils.h>

#include <tenon/detail/distance_calls.hpp>
#include <tenon/torch/autograd.hpp>
#include <tenon/torch/backend.hpp>
#include <tenon/torch/dispatch.hpp>

namespace tenon::ops {

using tenon::Metric;
// What knn finds.
using Neighbors = BasicNeighbors<at::Tensor>;
// The tests that a match must pass.
using MatchOptions = BasicMatchOptions<at::Tensor>;
// What match finds.
using Matches = BasicMatches<at::Tensor>;

namespace detail {

inline Metric metric_of(int64_t kind, double p) {
  Metric metric(p);
  metric.kind = static_cast<int32_t>(kind);
  return metric;
}

// [broadcast leading sizes..., rows of a, columns].
inline at::Tensor empty_paired(const at::Tensor& a, const at::Tensor& b, const c10::SymInt& columns, DType type) {
  TENON_REQUIRE(a.dim() >= 2 && b.dim() >= 2, "both sides must be [..., rows, width]");
  const auto leading = [](const at::Tensor& rows) { return rows.sym_sizes().slice(0, rows.sym_sizes().size() - 2); };
  auto shape = at::infer_size_symint(leading(a), leading(b));
  shape.push_back(a.sym_size(-2)), shape.push_back(columns);
  return at::empty_symint(shape, a.options().dtype(scalar_type_of(type)));
}

inline DType distance_type(const at::Tensor& rows, bool wide = false) {
  return tenon::detail::distance_type<Backend>(rows, wide);
}

struct CdistForward {
  using Tensor = at::Tensor;
  static constexpr const char* kSchema = "_cdist(Tensor x1, Tensor x2, int kind, float p, bool wide) -> Tensor";

  static Tensor shapes(const Tensor& x1, const Tensor& x2, int64_t, double, bool wide) {
    return empty_paired(x1, x2, x2.sym_size(-2), distance_type(x1, wide));
  }

  static Tensor run(const Tensor& x1, const Tensor& x2, int64_t kind, double p, bool wide) {
    return tenon::detail::distance_matrix(Backend(x1.device()), x1, x2, metric_of(kind, p), distance_type(x1, wide));
  }
};

struct CdistBackward {
  using Tensor = at::Tensor;
  using Result = std::tuple<Tensor, Tensor>;
  static constexpr const char* kSchema =
      "_cdist_backward(Tensor grad, Tensor x1, Tensor x2, Tensor distances, int kind, float p, bool[2] wanted) -> "
      "(Tensor, Tensor)";

  static Result shapes(const Tensor&, const Tensor& x1, const Tensor& x2, const Tensor&, int64_t, double,
                       std::array<bool, 2> wanted) {
    return {empty_like_if(wanted[0], x1), empty_like_if(wanted[1], x2)};
  }

  static Result run(const Tensor& grad, const Tensor& x1, const Tensor& x2, const Tensor& distances, int64_t kind,
                    double p, std::array<bool, 2> wanted) {
    const Result result = shapes(grad, x1, x2, distances, kind, p, wanted);
    tenon::detail::distance_gradients(Backend(x1.device()), x1, x2, distances, grad, metric_of(kind, p),
                                      std::get<0>(result), std::get<1>(result));
    return result;
  }
};

struct KnnForward {
  using Tensor = at::Tensor;
  using Result = std::tuple<Tensor, Tensor>;
  static constexpr const char* kSchema =
      "_knn(Tensor queries, Tensor points, int k, int kind, float p, Tensor? query_count, Tensor? point_count) -> "
      "(Tensor, Tensor)";

  static Result shapes(const Tensor& queries, const Tensor& points, int64_t k, int64_t, double, const Optional&,
                       const Optional&) {
    return {empty_paired(queries, points, k, distance_type(queries)), empty_paired(queries, points, k, DType::int64)};
  }

  static Result run(const Tensor& queries, const Tensor& points, int64_t k, int64_t kind, double p,
                    const Optional& query_count, const Optional& point_count) {
    const Neighbors found =
        tenon::detail::find_neighbors(Backend(queries.device()), queries, points, k, metric_of(kind, p),
                                      or_absent(query_count), or_absent(point_count));
    return {found.distances, found.indices};
  }
};

struct MatchForward {
  using Tensor = at::Tensor;
  using Result = std::tuple<Tensor, Tensor, Tensor>;
  static constexpr const char* kSchema =
      "_match(Tensor a, Tensor b, int kind, float p, float ratio, bool mutual, float? max_distance, Tensor? "
      "positions_a, Tensor? positions_b, float radius, Tensor? count_a, Tensor? count_b) -> (Tensor, Tensor, Tensor)";

  static Result shapes(const Tensor& a, const Tensor& b, int64_t, double, double, bool, c10::optional<double>,
                       const Optional&, const Optional&, double, const Optional&, const Optional&) {
    return {at::empty_symint({size_or_zero(a, 0)}, a.options().dtype(at::kLong)),
            empty_paired(a, b, 2, distance_type(a)), empty_paired(a, b, 2, DType::int64)};
  }

  static Result run(const Tensor& a, const Tensor& b, int64_t kind, double p, double ratio, bool mutual,
                    c10::optional<double> max_distance, const Optional& positions_a, const Optional& positions_b,
                    double radius, const Optional& count_a, const Optional& count_b) {
    const MatchOptions options{metric_of(kind, p),
                               ratio,
                               mutual,
                               max_distance ? std::optional(*max_distance) : std::nullopt,
                               or_absent(positions_a),
                               or_absent(positions_b),
                               radius,
                               or_absent(count_a),
                               or_absent(count_b)};
    const Matches found = tenon::detail::find_matches(Backend(a.device()), a, b, options);
    return {found.matches, found.distances, found.indices};
  }
};

}  // namespace detail

// Differentiable once. Under autocast, half types are widened to float32.
inline at::Tensor cdist(const at::Tensor& x1, const at::Tensor& x2, const Metric& metric = {}) {
  using namespace detail;
  const Autocast cast(x1);
  const at::Tensor a = cast.wide(x1), b = cast.wide(x2);
  const bool tracked = needs_gradient(a, b);
  const at::Tensor distances = call_kernel<CdistForward>(a, b, int64_t{metric.kind}, metric.p, tracked);
  if (!tracked) return distances;
  const Rule rule = [metric](const at::Tensor& incoming, const Tensors& saved, const std::vector<bool>& wanted) {
    return listed(call_kernel<CdistBackward>(incoming, saved[0], saved[1], saved[2], int64_t{metric.kind}, metric.p,
                                             std::array<bool, 2>{wanted[0], wanted[1]}));
  };
  return differentiable("cdist", distances, {a, b}, {a, b, distances}, rule).to(a.scalar_type());
}

// The distances are differentiable once.
inline Neighbors knn(const at::Tensor& queries, const at::Tensor& points, int64_t k, const Metric& metric = {},
                     const at::Tensor& query_count = {}, const at::Tensor& point_count = {}) {
  using namespace detail;
  const auto [distances, indices] = call_kernel<KnnForward>(queries, points, k, int64_t{metric.kind}, metric.p,
                                                            if_defined(query_count), if_defined(point_count));
  if (!needs_gradient(queries, points)) return {distances, indices};
  // The gradient of the matrix between each query and its own neighbours. Rows that are missing or do not count are
  // zeros.
  const at::Tensor found = indices >= 0, rows = (indices + 1).flatten(-2).unsqueeze(-1);
  auto shape = rows.sym_sizes().vec();
  shape.back() = points.sym_size(-1);
  const at::Tensor wide_rows = rows.expand_symint(shape);
  shape.end()[-2] = points.sym_size(-2) + 1;
  const at::Tensor gathered = at::constant_pad_nd(points, {0, 0, 1, 0}).expand_symint(shape).gather(-2, wide_rows);
  shape.end()[-2] = indices.sym_size(-2), shape.insert(shape.end() - 1, k);
  const at::Tensor near = gathered.view_symint(shape), own = at::where(found.any(-1, true), queries, 0).unsqueeze(-2);
  const Rule rule = [metric](const at::Tensor& incoming, const Tensors& saved, const std::vector<bool>& wanted) {
    const int64_t kind = metric.kind;
    const at::Tensor lengths = saved[2].element_size() == 2
                                   ? call_kernel<CdistForward>(saved[0], saved[1], kind, metric.p, true)
                                   : saved[2].unsqueeze(-2);
    const at::Tensor kept = at::where(saved[3], incoming, 0).unsqueeze(-2).to(lengths.scalar_type());
    return listed(call_kernel<CdistBackward>(kept, saved[0], saved[1], lengths, kind, metric.p,
                                             std::array<bool, 2>{wanted[0], wanted[1]}));
  };
  return {differentiable("knn", distances, {own, near}, {own, near, distances, found}, rule), indices};
}

// Matches each row of `a` to its nearest in `b`, if that passes the tests in `options`.
inline Matches match(const at::Tensor& a, const at::Tensor& b, const MatchOptions& options = MatchOptions()) {
  using namespace detail;
  const auto limit = options.max_distance ? c10::optional<double>(*options.max_distance) : c10::nullopt;
  const auto [matches, distances, indices] =
      call_kernel<MatchForward>(a, b, int64_t{options.metric.kind}, options.metric.p, options.ratio, options.mutual,
                                limit, if_defined(options.positions_a), if_defined(options.positions_b), options.radius,
                                if_defined(options.count_a), if_defined(options.count_b));
  return {matches, without_gradient("match", distances, {a, b}), indices};
}

namespace detail {

struct DistanceOps {
  using Tensor = at::Tensor;

  static Metric metric_named(c10::string_view name, double p) {
    TENON_REQUIRE(p == 2 || name == "minkowski", "p is ", p, ", but only the minkowski metric takes one, not ", name);
    if (name == "sqeuclidean") return Metric::squared_euclidean();
    if (name == "cosine") return Metric::cosine();
    if (name == "hamming") return Metric::hamming();
    TENON_REQUIRE(name == "minkowski" || name == "euclidean", "metric is '", name,
                  "'; it must be minkowski, euclidean, sqeuclidean, cosine or hamming");
    return p;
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

  static std::tuple<Tensor, Tensor, Tensor> match(const Tensor& a, const Tensor& b, double p, c10::string_view metric,
                                                  double ratio, bool mutual, c10::optional<double> max_distance,
                                                  const Optional& positions_a, const Optional& positions_b,
                                                  double radius, const Optional& count_a, const Optional& count_b) {
    const auto limit = max_distance ? std::optional(*max_distance) : std::nullopt;
    const Matches found = ops::match(a, b,
                                     {metric_named(metric, p), ratio, mutual, limit, or_absent(positions_a),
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
    using namespace ops::detail;
    using Ops = DistanceOps;
    define_kernels<CdistForward, CdistBackward, KnnForward, MatchForward>(library);
    library.def("cdist(Tensor x1, Tensor x2, float p=2., str metric=\"minkowski\") -> Tensor", Ops::cdist);
    library.def(
        "knn(Tensor queries, Tensor points, int k, float p=2., str metric=\"minkowski\", Tensor? query_count=None, "
        "Tensor? point_count=None) -> (Tensor, Tensor)",
        Ops::knn);
    library.def(
        "match(Tensor a, Tensor b, float p, str metric, float ratio, bool mutual, float? max_distance, Tensor? "
        "positions_a, "
        "Tensor? positions_b, float radius, Tensor? count_a, Tensor? count_b) -> (Tensor, Tensor, Tensor)",
        Ops::match);
  });
}

}  // namespace tenon
