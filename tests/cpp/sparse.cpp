// The sparse C++ layer without libtorch.
#include <optional>
#include <random>
#include <tenon/sparse.hpp>

#include "check.hpp"

using namespace tenon;
using namespace tenon::sparse;
using Floats = std::vector<float>;

// Compiles the members that no example calls.
template class tenon::sparse::BasicOctree<tenon::sparse::detail::ContextBackend>;

namespace {

// Three sites on a line, at 0, 1 and 5, with features 1, 10 and 100.
SparseTensor line(const Context& context, const Frame& frame, std::vector<int> coordinates = {0, 0, 0, 1, 0, 5}) {
  return {frame,
          context.upload<float>({1, 10, 100}, {3, 1}, DType::float32),
          {context.upload(coordinates, {3, 2}, DType::int32), 1, {8}}};
}

Conv conv(const Context& context, const Window& window, const Floats& taps) {
  return {window, context.upload(taps, {1, static_cast<int64_t>(taps.size()), 1}, DType::float32)};
}

void every_kind_of_layer_works(const Context& context) {
  const auto values = [&](const SparseTensor& x) { return context.download<float>(x.features); };
  const SparseTensor x = line(context, Frame(context));
  const Conv same = conv(context, Window::submanifold({3}), {1, 2, 3});
  CHECK_THAT(values(same(x)) == Floats{32, 21, 200} && values(same(x, x)) == Floats{33, 31, 300});

  const Window halving = Window::regular({2}, {2});
  const SparseTensor coarse = conv(context, halving, {1, 2})(x);
  CHECK_THAT(values(coarse) == Floats{21, 200} && coarse.count() == 2 && coarse.sites().spatial_shape == Shape{4});
  const SparseTensor own = same(x), pooled = pool(own, halving, Reduction::max);
  CHECK_THAT(pool(own, halving, Reduction::sum).sites().coordinates.data() == pooled.sites().coordinates.data());
  CHECK_THAT(values(same(coarse, pooled)) == Floats{74, 600});
  CHECK_THAT(throws<Error>("the other tensor has others", [&] { same(x, line(context, x.frame())); }));
  CHECK_THAT(values(pool(x, halving, Reduction::mean)) == Floats{5.5f, 100});
  CHECK_THAT(values(conv(context, halving.inverse(), {1, 2}).onto(coarse, x)) == Floats{21, 42, 400});
  const Window doubling = Window::transposed({2}, {2});
  const SparseTensor fine = conv(context, doubling, {1, 2})(coarse);
  CHECK_THAT(values(fine) == Floats{21, 42, 200, 400});
  CHECK_THAT(values(conv(context, doubling.inverse(), {1, 2}).onto(fine, coarse)) == Floats{105, 1000});
  CHECK_THAT(values(conv(context, same.window.inverse(), {3, 2, 1}).onto(x, x)) == values(same(x)));
  CHECK_THAT(context.download<float>(global_pool(x, Reduction::sum)) == Floats{111});
  CHECK_THAT(context.download<float>(to_dense(x)) == Floats{1, 10, 0, 0, 0, 100, 0, 0});
  CHECK_THAT(values(from_dense(x.frame(), to_dense(x))) == values(x));
  CHECK_THAT(throws<Error>("needs the tensor to return to", [&] { conv(context, halving.inverse(), {1, 2})(coarse); }));
  CHECK_THAT(throws<Error>("has 3 entries, but the sites have 1",
                           [&] { pool(x, Window::regular({2, 2, 2}, {2}), Reduction::max); }));
}

void weight_layouts_and_batch_norm_are_honoured(const Context& context) {
  const auto vector = [&](const Floats& values) {
    return context.upload(values, {static_cast<int64_t>(values.size())}, DType::float32);
  };
  const SparseTensor x = line(context, Frame(context)).with_features(vector({1, 0, 0, 1, 1, 1}).view({3, 2}));
  const auto with = [&](const Shape& shape, WeightLayout layout) {
    return Conv(Window::submanifold({1}), vector({1, 2, 3, 4}).view(shape), layout);
  };
  const auto values = [&](const Conv& layer) { return context.download<float>(layer(x).features); };
  CHECK_THAT(values(with({2, 1, 2}, WeightLayout::output_first)) == Floats{1, 3, 2, 4, 3, 7});
  CHECK_THAT(values(with({2, 1, 2}, WeightLayout::spconv2)) == Floats{1, 2, 3, 4, 4, 6});
  const Conv grouped(Window::submanifold({1}), vector({1, 2, 3, 4, 5, 6, 7, 8}).view({4, 1, 2}), WeightLayout::spconv2,
                     2);
  const SparseTensor wide = x.with_features(vector({1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0}).view({3, 4}));
  CHECK_THAT(context.download<float>(grouped(wide).features) == Floats{1, 3, 0, 0, 2, 4, 0, 0, 0, 0, 5, 7});
  Conv layer = with({1, 2, 2}, WeightLayout::spconv1);
  layer.epilogue.bias = vector({1, 0});
  layer.fold_batch_norm(context, vector({4, 1}), vector({0, 10}), vector({3, 0}), vector({3, 0}), 1);
  CHECK_THAT(values(layer) == Floats{-2, 12, 2, 14, 4, 16});

  Conv depthwise(Window::submanifold({1}), vector({2, 3}).view({2, 1, 1}));
  CHECK_THAT(throws<Error>("have 2 channels; this layer takes 1 for each group", [&] { depthwise(x); }));
  depthwise.groups = 2;
  CHECK_THAT(values(depthwise) == Floats{2, 0, 0, 3, 2, 3});
}

void rows_at_one_site_are_summed(const Context& context) {
  const auto values = [&](const Tensor& x) { return context.download<float>(x); };
  const SparseTensor x = line(context, Frame(context), {0, 4, 0, 3, 0, 4});
  Conv same = conv(context, Window::submanifold({3}), {1, 2, 3});
  CHECK_THAT(values(same(x).features) == Floats{212, 323, 212});
  CHECK_THAT(values(to_dense(x)) == Floats{0, 0, 0, 10, 101, 0, 0, 0});
  CHECK_THAT(values(pool(x, Window::regular({8}, {8}), Reduction::max).features) == Floats{101});

  const Tensor two = context.upload<int>({2}, {1}, DType::int32);
  const SparseTensor counted(x.frame(), x.features,
                             {context.upload<int>({0, 4, 0, 4, 0, 3}, {3, 2}, DType::int32), 1, {8}, two});
  CHECK_THAT(values(same(counted).features) == Floats{22, 22, 0});

  same.epilogue.bias = context.upload<float>({-250}, {1}, DType::float32), same.epilogue.activation = Activation::relu;
  CHECK_THAT(values(same(x, x).features) == Floats{0, 83, 62});

  const Frame no_wait = Frame::no_wait(context, {});
  same(line(context, no_wait, {0, 4, 0, 3, 0, 4}));
  CHECK_THAT(throws<Error>("rows 0 and 2", [&] { no_wait.check(); }));
}

void faults_are_thrown_at_once_or_by_check(const Context& context) {
  const Conv same = conv(context, Window::submanifold({3}), {1, 2, 3});
  const Frame exact(context), no_wait = Frame::no_wait(context, {});
  CHECK_THAT(throws<Error>("row 2 of", [&] { same(line(context, exact, {0, 4, 0, 4, 0, 9})); }));
  CHECK_THAT(same(line(context, exact)).count() == 3);
  same(line(context, no_wait, {0, 4, 0, 1, 0, 9}));
  CHECK_THAT(throws<Error>("row 2 of input.coordinates is [0, 9]", [&] { no_wait.check(); }));
  CHECK_THAT(throws<Error>("calibrate them",
                           [&] { pool(line(context, no_wait), Window::regular({2}, {2}), Reduction::max); }));
}

void each_layer_reads_the_callers_sites_anew(const Context& context) {
  const Conv same = conv(context, Window::submanifold({3}), {1, 2, 3});
  const SparseTensor x = line(context, Frame(context)), before = same(x);
  context.upload<int>({0, 5, 0, 1, 0, 0}, x.sites().coordinates);
  CHECK_THAT(context.download<float>(same(x).features) == Floats{2, 120, 230});
  // A result keeps the sites that it was computed on.
  CHECK_THAT(context.download<int>(before.sites().coordinates) == std::vector<int>{0, 0, 0, 1, 0, 5});
  CHECK_THAT(context.download<float>(same(before.with_features(x.features)).features) == Floats{32, 21, 200});
  if (!context.device().is_cuda()) return;

  const SparseTensor waiting = line(context, Frame::no_wait(context, {}));
  Tensor replayed, of_owned = same(waiting).features;
  const SparseTensor owned = from_dense(x.frame(), to_dense(before.with_features(x.features)));
  const Graph graph = context.capture([&] { replayed = same(waiting).features, of_owned = same(owned).features; });
  // The graph has not run, so its map must not serve this call.
  CHECK_THAT(context.download<float>(same(owned).features) == Floats{32, 21, 200});
  context.upload<int>({0, 5, 0, 1, 0, 0}, waiting.sites().coordinates);
  graph.replay();
  CHECK_THAT(context.download<float>(replayed) == Floats{2, 120, 230});
  CHECK_THAT(context.download<float>(of_owned) == Floats{32, 21, 200});
}

// One capture, from points to a dense map, serves scans of any size up to its capacities.
void a_no_wait_frame_gives_the_exact_result(const Context& context) {
  std::mt19937 random(1);
  const auto draw = [&](size_t count) {
    Floats values(count);
    for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random);
    return values;
  };
  const Tensor points = context.empty({6000, 3}, DType::float32), offsets = context.empty({3}, DType::int32);
  const auto load = [&](int count) {
    context.upload(draw(18000), points), context.upload<int>({0, count / 3, count}, offsets);
  };
  const Conv first(Window::submanifold({3, 3, 3}), context.upload(draw(16 * 27 * 3), {16, 3, 3, 3, 3}, DType::float32));
  const Conv down(Window::regular({3, 3, 3}, {2}, {1}),
                  context.upload(draw(8 * 27 * 16), {8, 3, 3, 3, 16}, DType::float32));
  const auto network = [&](const Frame& frame) {
    return to_dense(
        down(first(voxelize(frame, points, {{0.05, 0.05, 0.05}, {-1, -1, -1}, {1, 1, 1}, 4}, offsets).tensor)));
  };

  Capacities capacities;
  for (const int count : {3000, 500}) load(count), network(Frame::calibrating(context, capacities));
  CHECK_THAT(capacities.counts.size() == 2 && capacities.counts[0] > 2900 && capacities.counts[0] <= 3000);
  std::optional<Frame> frame;
  Tensor dense;
  const auto record = [&] { dense = network(*(frame = Frame::no_wait(context, capacities))); };
  const auto graph = context.device().is_cuda() ? std::optional(context.capture(record)) : std::nullopt;
  for (const int count : {3300, 0, 6000, 40, 1700}) {
    load(count);
    graph ? graph->replay() : record();
    if (count == 6000) {
      CHECK_THAT(throws<Error>("sparse_voxelize: coordinates has a capacity of", [&] { frame->check(); }));
      continue;
    }
    frame->check();
    const Floats got = context.download<float>(dense), expected = context.download<float>(network(Frame(context)));
    CHECK_THAT(std::equal(got.begin(), got.end(), expected.begin(), expected.end(),
                          [](float a, float b) { return std::fabs(a - b) < 1e-4; }));
    CHECK_THAT((std::count(got.begin(), got.end(), 0.f) == dense.numel()) == (count == 0));
  }
}

}  // namespace

int main(int argc, char** argv) {
  const Context context(wants_gpu(argc, argv, cuda_device_count() > 0) ? Device::cuda() : Device::cpu());
  a_no_wait_frame_gives_the_exact_result(context);
  prepare_sparse(context);
  every_kind_of_layer_works(context);
  weight_layouts_and_batch_norm_are_honoured(context);
  rows_at_one_site_are_summed(context);
  faults_are_thrown_at_once_or_by_check(context);
  each_layer_reads_the_callers_sites_anew(context);
}
