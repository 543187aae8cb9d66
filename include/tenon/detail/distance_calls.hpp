// The distance calls on any tensor type, shared by <tenon/distance.hpp> and the libtorch adapter.
#pragma once

#include <tenon/distance.h>

#include <algorithm>
#include <optional>
#include <tenon/tensor.hpp>
#include <type_traits>

namespace tenon {

struct Metric {
  int32_t kind = TENON_DISTANCE_MINKOWSKI;
  double p = 2;

  // The p-norm of the difference, for p from 0 to infinity.
  Metric(double power = 2) : p(power) {}
  // Otherwise a flag in the metric's place would mean p = 1.
  template <class Flag, std::enable_if_t<std::is_same_v<Flag, bool>, int> = 0>
  Metric(Flag) = delete;
  static Metric squared_euclidean() { return of(TENON_DISTANCE_SQUARED_EUCLIDEAN); }
  static Metric cosine() { return of(TENON_DISTANCE_COSINE); }
  // For uint8 rows of packed bits.
  static Metric hamming() { return of(TENON_DISTANCE_HAMMING); }

 private:
  static Metric of(int32_t which) {
    Metric metric;
    metric.kind = which;
    return metric;
  }
};

// [..., P, k] each, nearest first. Indices are int64; a missing neighbour is -1 at infinite distance.
template <class Tensor>
struct BasicNeighbors {
  Tensor distances, indices;
};

// See tenon_distance_match_args.
template <class Tensor>
struct BasicMatchOptions {
  Metric metric;
  // 0 means no ratio test.
  double ratio = 0;
  bool mutual = false;
  std::optional<double> max_distance;
  Tensor positions_a, positions_b;
  double radius = 0;
  Tensor count_a, count_b;
};

template <class Tensor>
struct BasicMatches {
  // int64 [P]: the row of b, or -1.
  Tensor matches;
  // The best and second best, [P, 2], whether or not they passed.
  Tensor distances, indices;
};

namespace detail {

// [broadcast leading sizes..., rows of a, columns]. Whatever does not fit is left for the library to name.
inline Shape paired_shape(const tenon_tensor* a, const tenon_tensor* b, int64_t columns) {
  const auto from_end = [](const tenon_tensor* t, int back) {
    return t && back <= t->ndim ? t->shape[t->ndim - back] : 1;
  };
  Shape shape;
  for (int back = std::max(a ? a->ndim : 0, b ? b->ndim : 0); back > 2; --back) {
    shape.push_back(from_end(a, back) == 1 ? from_end(b, back) : from_end(a, back));
  }
  shape.push_back(from_end(a, 2)), shape.push_back(columns < 0 ? from_end(b, 2) : columns);
  return shape;
}

template <class Args>
Args with_metric(const Metric& metric) {
  auto args = sized<Args>();
  args.metric = metric.kind, args.p = metric.p;
  return args;
}

template <class B, class Tensor>
DType distance_type(const Tensor& rows, bool wide = false) {
  return B::dtype(rows) == DType::uint8 || (wide && size_of(B::dtype(rows)) == 2) ? DType::float32 : B::dtype(rows);
}

template <class B, class Tensor>
Tensor distance_matrix(const B& backend, const Tensor& x1, const Tensor& x2, const Metric& metric, DType type) {
  const Argument a = B::describe("x1", x1), b = B::describe("x2", x2);
  const Tensor output = backend.empty(paired_shape(a, b, -1), type);
  const Argument raw_output = B::describe("output", output);
  auto args = with_metric<tenon_distance_cdist_args>(metric);
  args.x1 = a, args.x2 = b, args.output = raw_output;
  backend.run(x1, tenon_distance_cdist_forward, args);
  return output;
}

// Writes whichever of the two gradients are defined.
template <class B, class Tensor>
void distance_gradients(const B& backend, const Tensor& x1, const Tensor& x2, const Tensor& distances,
                        const Tensor& incoming, const Metric& metric, const Tensor& grad_x1, const Tensor& grad_x2) {
  const Argument raw[] = {B::describe("x1", x1),
                          B::describe("x2", x2),
                          B::describe("distances", distances),
                          B::describe("grad_distances", incoming),
                          B::describe("grad_x1", grad_x1),
                          B::describe("grad_x2", grad_x2)};
  auto args = with_metric<tenon_distance_cdist_backward_args>(metric);
  args.x1 = raw[0], args.x2 = raw[1], args.distances = raw[2], args.grad_distances = raw[3], args.grad_x1 = raw[4],
  args.grad_x2 = raw[5];
  backend.run(x1, tenon_distance_cdist_backward, args);
}

template <class B, class Tensor>
BasicNeighbors<Tensor> find_neighbors(const B& backend, const Tensor& queries, const Tensor& points, int64_t k,
                                      const Metric& metric, const Tensor& query_count, const Tensor& point_count) {
  const Argument a = B::describe("queries", queries), b = B::describe("points", points);
  // Here, because the results of a huge k could not be allocated.
  if (k < 0 || k > INT32_MAX) B::refuse("knn: k is " + std::to_string(k) + "; it must be from 0 to 2^31 - 1");
  const Shape shape = paired_shape(a, b, k);
  const BasicNeighbors<Tensor> found{backend.empty(shape, distance_type<B>(queries)),
                                     backend.empty(shape, DType::int64)};
  const Argument raw[] = {B::describe("query_count", query_count), B::describe("point_count", point_count),
                          B::describe("distances", found.distances), B::describe("indices", found.indices)};
  auto args = with_metric<tenon_distance_knn_args>(metric);
  args.queries = a, args.points = b, args.query_count = raw[0], args.point_count = raw[1], args.distances = raw[2],
  args.indices = raw[3];
  backend.run(queries, tenon_distance_knn, args);
  return found;
}

template <class B, class Tensor>
BasicMatches<Tensor> find_matches(const B& backend, const Tensor& a, const Tensor& b,
                                  const BasicMatchOptions<Tensor>& options) {
  const int64_t rows = a.defined() && a.dim() > 0 ? a.size(0) : 0;
  const BasicMatches<Tensor> found{backend.empty({rows}, DType::int64), backend.empty({rows, 2}, distance_type<B>(a)),
                                   backend.empty({rows, 2}, DType::int64)};
  const Argument raw[] = {B::describe("a", a),
                          B::describe("b", b),
                          B::describe("count_a", options.count_a),
                          B::describe("count_b", options.count_b),
                          B::describe("positions_a", options.positions_a),
                          B::describe("positions_b", options.positions_b),
                          B::describe("matches", found.matches),
                          B::describe("distances", found.distances),
                          B::describe("indices", found.indices)};
  auto args = with_metric<tenon_distance_match_args>(options.metric);
  args.a = raw[0], args.b = raw[1], args.count_a = raw[2], args.count_b = raw[3], args.positions_a = raw[4],
  args.positions_b = raw[5];
  args.matches = raw[6], args.distances = raw[7], args.indices = raw[8];
  args.radius = options.radius, args.ratio = options.ratio, args.max_distance = options.max_distance.value_or(0);
  if (options.mutual) args.flags |= TENON_DISTANCE_MATCH_MUTUAL;
  if (options.max_distance) args.flags |= TENON_DISTANCE_MATCH_MAX_DISTANCE;
  backend.run(a, tenon_distance_match, args);
  return found;
}

}  // namespace detail
}  // namespace tenon
