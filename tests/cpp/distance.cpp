// The distance C++ layer without libtorch.
#include <tenon/distance.hpp>

#include "check.hpp"

using namespace tenon;
using Floats = std::vector<float>;
using Indices = std::vector<int64_t>;

static void check_index(const Context& context) {
  const auto points = [&](const Floats& values) {
    return context.upload(values, {static_cast<int64_t>(values.size() / 2), 2}, DType::float32);
  };
  const auto indices = [&](const Tensor& tensor) { return context.download<int64_t>(tensor); };
  Index index(context, points({0, 0, 3, 4, 9, 9}));
  const Tensor queries = points({0, 0, 8, 9});
  index.add(points({0, 1}));
  CHECK_THAT(indices(index.knn(queries, 2).indices) == Indices{0, 3, 2, 1});
  CHECK_THAT(indices(index.on(Context(context.device())).knn(queries, 2, 1.0).indices) == Indices{0, 3, 2, -1});
  const Index::Within near = index.within(queries, 5);
  CHECK_THAT(indices(near.offsets) == Indices{0, 3, 4} && indices(near.indices) == Indices{0, 3, 1, 2} &&
             context.download<float>(near.distances) == Floats{0, 1, 5, 1});
  CHECK_THAT(index.remove({0, 0}, {1, 0}) == 1 && index.remove_outside({0, 0}, {5, 5}, 0) == 1 && index.size() == 2);
  CHECK_THAT(context.download<float>(index.points(index.knn(queries, 1).indices)) == Floats{0, 1, 3, 4});
  CHECK_THAT(throws<Error>("must each have 2 coordinates", [&] { index.remove_outside({0}, {9}); }));
  CHECK_THAT(throws<Error>("radius is -1", [&] { index.within(queries, -1); }));
}

void check_captured_index(const Context& context) {
  const Tensor points = context.upload<float>({0, 0, 9, 9}, {2, 2}, DType::float32),
               query = context.upload<float>({8, 8}, {1, 2}, DType::float32);
  Index lasting(context, points);
  std::optional<Index> recorded;
  Tensor of_lasting, of_recorded;
  const auto graph = context.capture([&] {
    recorded.emplace(context, points);
    of_recorded = recorded->knn(query, 1).indices, of_lasting = lasting.knn(query, 1).indices;
  });
  context.upload<float>({7, 7, 1, 1}, points);
  graph.replay();
  CHECK_THAT(context.download<int64_t>(of_recorded) == Indices{0} &&
             context.download<int64_t>(of_lasting) == Indices{1});
  CHECK_THAT(throws<Error>("exists only in that graph", [&] { recorded->knn(query, 1); }));
  CHECK_THAT(throws<Error>("can no longer change", [&] { lasting.add(points); }));
  CHECK_THAT(throws<Error>("cannot wait", [&] { context.capture([&] { lasting.within(query, 1); }); }));
}

int main(int argc, char** argv) {
  const Context context(wants_gpu(argc, argv, cuda_device_count() > 0) ? Device::cuda() : Device::cpu());
  const Tensor a = context.upload<float>({0, 0, 5, 5}, {2, 2}, DType::float16);
  const Tensor b = context.upload<float>({1, 2, 5, 4, 0, 1}, {3, 2}, DType::float16);

  // One capture serves any count.
  MatchOptions options;
  options.metric = 1, options.mutual = true, options.count_b = context.empty({1}, DType::int32);
  Matches found;
  const auto record = [&] { found = match(context, a, b, options); };
  const auto graph = context.device().is_cuda() ? std::optional(context.capture(record)) : std::nullopt;
  for (const auto& [count, expected] : {std::pair{3, Indices{2, 1}}, {1, {0, -1}}, {0, {-1, -1}}}) {
    context.upload<int>({count}, options.count_b);
    graph ? graph->replay() : record();
    CHECK_THAT(context.download<int64_t>(found.matches) == expected);
  }

  prepare_distance(context);
  CHECK_THAT(context.download<float>(cdist(context, a, b, Metric::squared_euclidean())) == Floats{5, 41, 1, 25, 1, 41});
  CHECK_THAT(context.download<int64_t>(knn(context, a, b, 4).indices) == Indices{2, 0, 1, -1, 1, 0, 2, -1});
  const Tensor ones = context.upload(Floats(6, 1), {2, 3}, DType::float32);
  const auto [grad_a, grad_b] = cdist_backward(context, a, b, cdist(context, a, b, 1, true), ones, 1);
  CHECK_THAT(context.download<float>(grad_a) == Floats{-2, -3, 2, 3} &&
             context.download<float>(grad_b) == Floats{0, 0, 1, 0, -1, 0});
  CHECK_THAT(context.download<int64_t>(knn(context, a, b, 129).indices)[129] == 1);
  check_index(context);
  if (context.device().is_cuda()) check_captured_index(context);
  CHECK_THAT(throws<Error>("it must be from 0 to", [&] { knn(context, a, b, int64_t{1} << 40); }));
  static_assert(!std::is_convertible_v<bool, Metric> && std::is_convertible_v<int, Metric>);
  CHECK_THAT(throws<Error>("undefined", [&] { context.clone({}); }));
  CHECK_THAT(throws<Error>("undefined", [&] { context.upload(Floats{1}, Tensor()); }));
}
