// Exact distances, nearest neighbours and matching in C++17, without libtorch. Link Tenon::distance.
// Shapes are those of <tenon/distance.h>. Failures throw tenon::Error.
#pragma once

#include <tenon/detail/backend.hpp>
#include <tenon/detail/distance_calls.hpp>
#include <tenon/distance/index.hpp>

namespace tenon {

// What knn finds.
using Neighbors = BasicNeighbors<Tensor>;
// The tests that a match must pass.
using MatchOptions = BasicMatchOptions<Tensor>;
// What match finds.
using Matches = BasicMatches<Tensor>;

// The result has the rows' type; with `wide`, float32 beside a half type, as cdist_backward needs.
inline Tensor cdist(const Context& context, const Tensor& x1, const Tensor& x2, const Metric& metric = {},
                    bool wide = false) {
  const DType type = detail::distance_type<detail::Backend>(x1, wide);
  return detail::distance_matrix(detail::Backend(context), x1, x2, metric, type);
}

// The gradients of x1 and x2.
inline std::pair<Tensor, Tensor> cdist_backward(const Context& context, const Tensor& x1, const Tensor& x2,
                                                const Tensor& distances, const Tensor& grad_distances,
                                                const Metric& metric = {}) {
  const std::pair gradients(context.empty(x1.shape(), x1.dtype()), context.empty(x2.shape(), x2.dtype()));
  detail::distance_gradients(detail::Backend(context), x1, x2, distances, grad_distances, metric, gradients.first,
                             gradients.second);
  return gradients;
}

// Each query's k nearest points, nearest first.
inline Neighbors knn(const Context& context, const Tensor& queries, const Tensor& points, int64_t k,
                     const Metric& metric = {}, const Tensor& query_count = {}, const Tensor& point_count = {}) {
  return detail::find_neighbors(detail::Backend(context), queries, points, k, metric, query_count, point_count);
}

// Matches each row of `a` to its nearest in `b`, if that passes the tests in `options`.
inline Matches match(const Context& context, const Tensor& a, const Tensor& b,
                     const MatchOptions& options = MatchOptions()) {
  return detail::find_matches(detail::Backend(context), a, b, options);
}

// Loads the library's kernels now rather than in the first call.
inline void prepare_distance(const Context& context) { context.prepare(tenon_distance_prepare); }

}  // namespace tenon
