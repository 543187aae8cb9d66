// A LightGlue-style program on the compatibility headers. A fixture in tests/conftest.py makes its files.
//
//   front_end cpu|gpu FOLDER [with-torchvision]
#include <torch/script.h>

#include <tenon/compat/aliked.hpp>
#include <tenon/compat/torchvision.hpp>

#include "check.hpp"
#include "common/safetensors.hpp"

namespace {

bool is_defined() { return c10::Dispatcher::singleton().findSchema({"torchvision::deform_conv2d", ""}).has_value(); }

void check_calls(at::Device device) {
  const at::Tensor x = at::randn({2, 6, 9, 8}), weight = at::randn({4, 3, 3, 3}).requires_grad_(),
                   bias = at::randn({4});
  const at::Tensor expected = at::conv2d(x, weight, bias, {2, 1}, at::IntArrayRef{1, 0}, 1, 2);
  const auto call = [&](const at::Tensor& mask, int64_t groups, bool use_mask) {
    return vision::ops::deform_conv2d(x.to(device).contiguous(at::MemoryFormat::ChannelsLast), weight.to(device),
                                      at::zeros({2, 18, 5, 6}).to(device), mask, bias.to(device), 2, 1, 1, 0, 1, 1,
                                      groups, 1, use_mask);
  };
  for (const at::Tensor& placeholder : {at::zeros({2, 0}), at::zeros({2, 1}).requires_grad_(), at::zeros({1})}) {
    const at::Tensor got = call(placeholder, 2, false);
    CHECK_THAT(got.is_contiguous() && got.requires_grad() && at::allclose(got.cpu(), expected, 1e-4, 1e-4));
  }
  CHECK_THAT(at::allclose(call(at::zeros({2, 9, 5, 6}).to(device), 2, true).cpu(), bias.view({4, 1, 1})));
  CHECK_THAT(throws<c10::Error>("groups is 0", [&] { call({}, 0, false); }));

  const at::Tensor patches =
      custom_ops::get_patches_forward(x[0].to(device), at::tensor({int64_t{4}, int64_t{2}}).view({1, 2}).to(device), 3);
  CHECK_THAT(at::equal(patches.cpu(), x.slice(0, 0, 1).slice(2, 1, 4).slice(3, 3, 6)));
}

void check_script(const std::string& path, const demo::Safetensors& file, at::Device device) {
  const auto stored = [&](const char* name) { return at::tensor(file[name].values).view(file[name].shape).to(device); };
  torch::jit::Module model = torch::jit::load(path, device);
  const auto run = [&](const at::Tensor& input) { return model.forward({input, stored("offset")}).toTensor(); };
  for (const bool inference : {false, true}) {
    const c10::InferenceMode mode(inference);
    const at::Tensor got = run(stored("input"));
    CHECK_THAT(got.requires_grad() != inference && at::allclose(got, stored("output"), 1e-4, 1e-4));
    // The message is Tenon's.
    CHECK_THAT(
        throws<std::exception>("weight is float32; it must be float64", [&] { run(stored("input").to(at::kDouble)); }));
  }
}

}  // namespace

int main(int argc, char** argv) {
  CHECK_THAT(argc > 2);
  const at::Device device = wants_gpu(2, argv, at::hasCUDA()) ? at::kCUDA : at::kCPU;
  const std::string folder = argv[2];

  check_calls(device);
  CHECK_THAT(is_defined() == (argc > 3));
  tenon::register_torchvision_ops();
  tenon::register_torchvision_ops();
  for (const char* name : {"/scripted.pt", "/traced.pt"})
    check_script(folder + name, demo::Safetensors(folder + "/layer"), device);
}
