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
  const at::Tensor tracked = tenon::ops::deform_conv2d(x, offset, w.clone().requires_grad_());
  CHECK_THAT(matches(tracked) && throws<std::exception>("has no gradient", [&] { tracked.sum().backward(); }));
}

}  // namespace

int main(int argc, char** argv) {
  const at::Device device = wants_gpu(argc, argv, at::hasCUDA()) ? at::kCUDA : at::kCPU;
  check_deform(device);
}
