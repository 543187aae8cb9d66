// The libtorch adapter, used at once from two source files and a shared library.
#include <tenon/torch.hpp>

#include "check.hpp"

at::Tensor from_second_file(const at::Tensor& input, const at::Tensor& offset, const at::Tensor& weight);
at::Tensor from_plugin(const at::Tensor& input, const at::Tensor& offset, const at::Tensor& weight);

namespace {

bool is_registered() { return c10::Dispatcher::singleton().findSchema({"tenon::deform_conv2d", ""}).has_value(); }

void check_deform(at::Device device) {
  // With zero offsets it is an ordinary convolution.
  const at::Tensor input = at::randn({2, 6, 9, 8}), weight = at::randn({4, 3, 3, 3}),
                   expected = at::conv2d(input, weight, {}, 1, at::IntArrayRef{0}, 1, 2);
  const at::Tensor x = input.to(device), offset = at::zeros({2, 18, 7, 6}).to(device), w = weight.to(device);
  const auto matches = [&](const at::Tensor& got) {
    return got.device() == x.device() && at::allclose(got.cpu(), expected, 1e-4, 1e-4);
  };

  CHECK_THAT(matches(tenon::ops::deform_conv2d(x, offset, w)) && !is_registered());
  CHECK_THAT(matches(from_plugin(x, offset, w)) && is_registered());
  CHECK_THAT(matches(from_second_file(x, offset, w)));
  tenon::register_ops();

  CHECK_THAT(throws<c10::Error>("stride is [0, 1]", [&] { tenon::ops::deform_conv2d(x, offset, w, {}, {0, 1}); }));
  const auto status_of = [](auto work) -> tenon_status {
    try {
      work();
    } catch (const c10::Error& error) {
      return tenon::ops::status_of(error);
    }
    return TENON_OK;
  };
  CHECK_THAT(status_of([&] { tenon::ops::deform_conv2d(x, offset, w, {}, {0, 1}); }) == TENON_ERROR_INVALID_ARGUMENT);
  CHECK_THAT(status_of([&] { tenon::ops::deform_conv2d(x, offset.to(at::kBool), w); }) == TENON_ERROR_UNSUPPORTED);
  // The result is small, but the rows are packed first.
  const auto huge = [&](at::IntArrayRef shape) { return at::zeros({1}, x.options()).expand(shape); };
  CHECK_THAT(status_of([&] { tenon::ops::cdist(huge({1 << 20, 1 << 22}), huge({1, 1 << 22})); }) ==
             TENON_ERROR_OUT_OF_MEMORY);
  {
    const auto key = device.is_cuda() ? c10::DispatchKey::AutocastCUDA : c10::DispatchKey::AutocastCPU;
    c10::impl::tls_set_dispatch_key_excluded(key, false);
    const at::Tensor large = tenon::ops::deform_conv2d(x * 3e4, offset, w);
    c10::impl::tls_set_dispatch_key_excluded(key, true);
    CHECK_THAT(large.scalar_type() == at::kFloat && matches(large / 3e4));
  }
  const at::Tensor tracked = w.clone().requires_grad_(), plain = weight.clone().requires_grad_();
  tenon::ops::deform_conv2d(x, offset, tracked).sum().backward();
  at::conv2d(input, plain, {}, 1, at::IntArrayRef{0}, 1, 2).sum().backward();
  CHECK_THAT(at::allclose(tracked.grad().cpu(), plain.grad(), 1e-4, 1e-4));
}

void check_sparse(at::Device device) {
  using namespace tenon::ops::sparse;
  const at::Tensor dense = at::randn({2, 4, 6, 7, 8}) * (at::rand({2, 1, 6, 7, 8}) < 0.2),
                   weight = at::randn({5, 4, 3, 3, 3});
  const at::Tensor gamma = at::rand({5}), beta = at::randn({5}), mean = at::randn({5}), variance = at::rand({5}) + 1;
  Conv conv(Window::regular({3, 3, 3}, {2}, {1}), weight.permute({2, 3, 4, 1, 0}).contiguous().to(device),
            WeightLayout::spconv1);
  conv.fold_batch_norm(device, gamma, beta, mean, variance, 1e-3);
  const at::Tensor got = to_dense(conv(from_dense(Frame(device), dense.to(device)))).cpu();
  const at::Tensor sums = at::conv3d(dense, weight, {}, 2, 1);
  const at::Tensor expected = at::batch_norm(sums, gamma, beta, mean, variance, false, 0, 1e-3, false) * (sums != 0);
  CHECK_THAT(at::allclose(got, expected, 1e-4, 1e-4));

  // A frame that does not wait has rows past its counts, which must add nothing to a gradient.
  conv.weight = conv.weight.clone().requires_grad_(), conv.epilogue.activation = tenon::Activation::relu;
  const auto gradient = [&](const Frame& frame) {
    conv.weight.mutable_grad().reset();
    global_pool(conv(from_dense(frame, dense.to(device))), Reduction::mean).square().sum().backward();
    return conv.weight.grad();
  };
  Capacities capacities;
  const at::Tensor exact = gradient(Frame::calibrating(device, capacities));
  CHECK_THAT(exact.any().item<bool>() && at::allclose(gradient(Frame::no_wait(device, capacities)), exact, 1e-4, 1e-5));

  const SparseTensor twice(Frame(device), at::ones({2, 4}).to(device),
                           {at::ones({2, 4}, at::kInt).to(device), 2, {8, 8, 8}});
  const SparseTensor once(Frame(device), at::full({1, 4}, 2.0).to(device),
                          {at::ones({1, 4}, at::kInt).to(device), 2, {8, 8, 8}});
  CHECK_THAT(at::equal(to_dense(twice), to_dense(once)) && at::equal(conv(twice).features, conv(once).features));
  twice.sites().coordinates[1][3] = 7;
  CHECK_THAT(conv(twice).count() == 12);
}

void check_octree(at::Device device) {
  using namespace tenon::ops::sparse;
  const at::Tensor points = (at::rand({300, 3}) * 2 - 1).to(device),
                   weights = at::randn({8, 3, 3}).to(device).requires_grad_();
  const OctreeConv down("222", 2, false, weights), up = OctreeConv::deconvolution("222", 2, false, weights);
  const auto read_back = [&](const Octree& octree) {
    const at::Tensor x = octree.pad(octree.leaves(), 5);
    const auto [pooled, winners] = octree.max_pool(x, 5, false);
    return octree.at_points(up(down(x, octree, 5), octree, 4) + octree.max_unpool(pooled, winners, 4, false), 5, false,
                            points, Interpolation::nearest);
  };
  Capacities capacities;
  const Octree octree(Frame::calibrating(device, capacities), points, {5});
  const at::Tensor exact = read_back(octree);
  std::vector<at::Tensor> keys;
  for (int64_t depth = 0; depth <= 5; ++depth) keys.push_back(octree.keys(depth, true));
  CHECK_THAT(at::equal(Octree::from_keys(Frame(device), keys, 2, 1).neighbors(5, false), octree.neighbors(5, false)));
  CHECK_THAT(at::allclose(read_back(Octree(Frame::no_wait(device, capacities), points, {5})), exact, 1e-4, 1e-3));

  // A deconvolution is the adjoint of the convolution with the same weights.
  const at::Tensor fine = at::randn({octree.keys(5, false).size(0), 3}).to(device),
                   coarse = at::randn({octree.keys(4, false).size(0), 3}).to(device);
  CHECK_THAT(at::allclose((down(fine, octree, 5) * coarse).sum(), (up(coarse, octree, 4) * fine).sum(), 1e-3, 1e-3));
  exact.sum().backward();
  CHECK_THAT(weights.grad().any().item<bool>());
  CHECK_THAT(throws<c10::Error>("depth is 6; this octree has depths 0 to 5", [&] { up(fine, octree, 5); }));

  // Module::to and torch::load swap a parameter's storage.
  const at::Tensor before = down(fine, octree, 5).detach();
  weights.set_data(2 * weights.detach());
  CHECK_THAT(at::allclose(down(fine, octree, 5), 2 * before, 1e-4, 1e-4));

  // A batch norm shifts empty parents too, so it cannot be folded into a layer that pads them.
  const at::Tensor gamma = at::rand({3}), beta = at::randn({3}), mean = at::randn({3}), variance = at::rand({3}) + 1;
  OctreeConv folded = down, norm("111", 1, false, at::ones({1, 1, 3}).to(device), 3);
  for (OctreeConv* layer : {&folded, &norm}) layer->conv.fold_batch_norm(device, gamma, beta, mean, variance, 1e-5);
  CHECK_THAT(throws<c10::Error>("a batch norm cannot be folded", [&] { folded(fine, octree, 5); }));
  CHECK_THAT(at::allclose(norm(before, octree, 4).cpu(),
                          at::batch_norm(before.cpu(), gamma, beta, mean, variance, false, 0, 1e-5, false), 1e-4,
                          1e-4));
}

void check_distances(at::Device device) {
  const at::Tensor a = at::tensor({0.f, 0.f, 3.f, 4.f}).view({2, 2}).to(device).requires_grad_(),
                   b = at::zeros({1, 2}).to(device);
  tenon::ops::cdist(a, b).sum().backward();
  CHECK_THAT(at::allclose(a.grad().cpu(), at::tensor({0.f, 0.f, .6f, .8f}).view({2, 2})));
  CHECK_THAT(tenon::ops::knn(b, a, 1).indices.item<int64_t>() == 0 &&
             tenon::ops::match(b, a).matches.item<int64_t>() == 0);
}

}  // namespace

int main(int argc, char** argv) {
  const at::Device device = wants_gpu(argc, argv, at::hasCUDA()) ? at::kCUDA : at::kCPU;
  check_deform(device);
  check_sparse(device);
  check_octree(device);
  check_distances(device);
}
