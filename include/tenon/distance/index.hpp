// A spatial index. It is part of <tenon/distance.hpp>.
#pragma once

#include <string>
#include <tenon/detail/backend.hpp>
#include <tenon/detail/distance_calls.hpp>
#include <vector>

namespace tenon {

// Exact Euclidean searches among points [N, 2 or 3] or [clouds, N, 2 or 3], float32 or float64. The n-th
// row that a cloud was ever given has the index n. A `count` is int32: how many rows count, in all clouds or in each.
// Copies share the points, and any number of threads may query them.
class Index {
 public:
  // Query q's results are those from offsets[q] up to offsets[q + 1], nearest first.
  struct Within {
    Tensor offsets, indices, distances;
  };

  // A corner of a box, with as many coordinates as the points.
  using Corner = std::vector<double>;

  // It keeps its own copy of the points.
  Index(const Context& context, const Tensor& points, const Tensor& count = {}) : context_(context) {
    const detail::Argument given[] = {points, count};
    tenon_distance_index* made = nullptr;
    run(tenon_distance_index_create, given[0], given[1], &made);
    handle_ = {made, tenon_distance_index_destroy};
    dimensions_ = static_cast<size_t>(points.size(points.dim() - 1));
  }

  // The same index on another thread's context.
  Index on(const Context& context) const {
    Index copy = *this;
    copy.context_ = context;
    return copy;
  }

  // How many points all its clouds hold.
  int64_t size() const {
    int64_t points = 0;
    run(tenon_distance_index_size, handle_.get(), &points);
    return points;
  }

  // The points take the next indices.
  void add(const Tensor& points, const Tensor& count = {}) {
    const detail::Argument given[] = {points, count};
    run(tenon_distance_index_add, handle_.get(), given[0], given[1]);
  }

  // Removes the points in a box, from one cloud or from all, and returns how many went.
  int64_t remove(const Corner& lower, const Corner& upper, std::optional<int64_t> cloud = {}) {
    return remove_where(0, lower, upper, cloud);
  }

  // The same for those outside it.
  int64_t remove_outside(const Corner& lower, const Corner& upper, std::optional<int64_t> cloud = {}) {
    return remove_where(TENON_DISTANCE_INDEX_OUTSIDE, lower, upper, cloud);
  }

  // Each query's k nearest points within `radius`, as from tenon::knn.
  BasicNeighbors<Tensor> knn(const Tensor& queries, int64_t k, std::optional<double> radius = {},
                             const Tensor& count = {}) const {
    const detail::Argument given[] = {queries, count};
    Results results;
    run(tenon_distance_index_knn, handle_.get(), given[0], given[1], k, radius.value_or(0),
        uint64_t{radius ? TENON_DISTANCE_INDEX_RADIUS : 0u}, &results.made[0], &results.made[1]);
    return {adopt(results, 0), adopt(results, 1)};
  }

  // All the points up to `radius` from each query.
  Within within(const Tensor& queries, double radius, const Tensor& count = {}) const {
    const detail::Argument given[] = {queries, count};
    Results results;
    run(tenon_distance_index_within, handle_.get(), given[0], given[1], radius, &results.made[0], &results.made[1],
        &results.made[2]);
    return {adopt(results, 0), adopt(results, 2), adopt(results, 1)};
  }

  // The coordinates of points by their int64 indices, or NaN for one that it does not hold.
  Tensor points(const Tensor& indices) const {
    Results results;
    run(tenon_distance_index_points, handle_.get(), detail::Argument(indices), &results.made[0]);
    return adopt(results, 0);
  }

 private:
  // Releases whatever has not been adopted.
  struct Results {
    tenon_array* made[3] = {};
    ~Results() {
      for (tenon_array* array : made) {
        if (array) array->release(array);
      }
    }
  };

  template <class Args, class... Fields>
  void run(tenon_status (*function)(const tenon_exec*, const Args*, tenon_error*), const Fields&... fields) const {
    context_.run(context_.device(), function, Args{sizeof(Args), fields...});
  }

  Tensor adopt(Results& results, size_t which) const {
    return detail::Backend(context_).adopt(detail::held(std::exchange(results.made[which], nullptr)));
  }

  int64_t remove_where(uint64_t flags, const Corner& lower, const Corner& upper, std::optional<int64_t> cloud) {
    if (lower.size() != dimensions_ || upper.size() != dimensions_) {
      detail::refuse("lower and upper must each have " + std::to_string(dimensions_) + " coordinates, like the points");
    }
    int64_t removed = 0;
    auto args = detail::sized<tenon_distance_index_remove_args>();
    std::copy(lower.begin(), lower.end(), args.lower), std::copy(upper.begin(), upper.end(), args.upper);
    args.index = handle_.get(), args.cloud = cloud.value_or(0), args.removed = &removed;
    args.flags = cloud ? flags | TENON_DISTANCE_INDEX_ONE_CLOUD : flags;
    context_.run(context_.device(), tenon_distance_index_remove, args);
    return removed;
  }

  Context context_;
  size_t dimensions_ = 0;
  std::shared_ptr<tenon_distance_index> handle_;
};

}  // namespace tenon
