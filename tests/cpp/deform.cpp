// The C++ layer without libtorch.
#include <optional>
#include <tenon/deform.hpp>

#include "check.hpp"
#include "driver.hpp"

using namespace tenon;
using Floats = std::vector<float>;

namespace {

// Two channels of 2x2 pixels, sampled half a pixel down and right, through a 1x1 kernel that swaps them.
struct Layer {
  Tensor input, offset, weight;

  Layer(const Context& context, DType dtype)
      : input(context.upload<float>({1, 2, 3, 4, -4, -8, -12, -16}, {1, 2, 2, 2}, dtype)),
        offset(context.upload(Floats(8, 0.5f), {1, 2, 2, 2}, dtype)),
        weight(context.upload<float>({0, 1, 1, 0}, {2, 2, 1, 1}, dtype)) {}

  Tensor operator()(const Context& context, const DeformConv2dOptions& options = {}) const {
    return deform_conv2d(context, input, offset, weight, options);
  }
};

const Floats kResult = {-10, -6, -7, -4, 2.5f, 1.5f, 1.75f, 1};

void the_first_call_can_be_captured(const Context& context) {
  const Layer layer(context, DType::float32);
  Tensor output;
  const Graph graph = context.capture([&] { output = layer(context); });
  // Memory taken after the capture must not be the graph's workspace.
  std::vector<Tensor> later;
  for (int64_t size = 64; size < 100000; size *= 2)
    later.push_back(context.upload(Floats(size_t(size), 7), {size}, DType::float32));
  graph.replay();
  CHECK_THAT(context.download<float>(output) == kResult);
  context.upload<float>({4, 4, 4, 4, 0, 0, 0, 0}, layer.input);
  graph.replay();
  CHECK_THAT(context.download<float>(output) == Floats{0, 0, 0, 0, 4, 2, 2, 1});
  for (const Tensor& tensor : later) CHECK_THAT(context.download<float>(tensor) == Floats(size_t(tensor.numel()), 7));
}

void a_failed_capture_leaves_the_stream_usable(const Context& context) {
  const Layer layer(context, DType::float32);
  CHECK_THAT(throws<Error>("weight is null",
                           [&] { context.capture([&] { deform_conv2d(context, layer.input, layer.offset, {}); }); }));
  CHECK_THAT(context.download<float>(layer(context)) == kResult);
}

bool is_allocated(const void* address) {
  unsigned kind = 0;
  const int wanted = 2;  // CU_POINTER_ATTRIBUTE_MEMORY_TYPE
  void* answer = &kind;
  CHECK_THAT(driver("cuPointerGetAttributes", 1u, &wanted, &answer, address) == 0);
  return kind != 0;
}

void a_capture_frees_its_tensors_whichever_goes_first(const Context& context) {
  const Layer layer(context, DType::float32);
  // Large, since the driver keeps small blocks together.
  const auto make = [&] { return layer(context), context.empty({1 << 22}, DType::float32); };
  Tensor output;
  context.capture([&] { output = make(); });
  const void* address = output.data();
  CHECK_THAT(is_allocated(address));
  output = Tensor();
  CHECK_THAT(!is_allocated(address));

  std::optional graph = context.capture([&] { address = make().data(); });
  CHECK_THAT(is_allocated(address));
  graph.reset();
  CHECK_THAT(!is_allocated(address));

  const auto fail = [&] { address = make().data(), throw std::runtime_error("given up"); };
  CHECK_THAT(throws<std::runtime_error>("given up", [&] { context.capture(fail); }));
  CHECK_THAT(!is_allocated(address));
}

void every_type_works(const Context& context) {
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16, DType::float64}) {
    CHECK_THAT(context.download<float>(Layer(context, dtype)(context)) == kResult);
  }
}

void the_result_follows_a_channels_last_input(const Context& context) {
  Layer layer(context, DType::float32);
  layer.input =
      context.upload<float>({1, -4, 2, -8, 3, -12, 4, -16}, {1, 2, 2, 2}, DType::float32).permute({0, 3, 1, 2});
  const Tensor output = layer(context);
  CHECK_THAT(output.strides() == Shape{8, 1, 4, 2} && context.download<float>(output) == kResult);
}

void the_options_reach_the_library(const Context& context) {
  DeformConv2dOptions options;
  options.mask = context.upload<float>({2, 2, 2, 0}, {1, 1, 2, 2}, DType::float32);
  options.epilogue.bias = context.upload<float>({13, 1}, {2}, DType::float32);
  options.epilogue.activation = Activation::relu;
  CHECK_THAT(context.download<float>(Layer(context, DType::float16)(context, options)) ==
             Floats{0, 1, 0, 13, 6, 4, 4.5f, 1});
}

void a_refusal_throws_its_status(const Context& context) {
  try {
    Layer(context, DType::float32)(context, DeformConv2dOptions().padding(1, 0));
    CHECK_THAT(false);
  } catch (const Error& error) {
    CHECK_THAT(error.status() == TENON_ERROR_INVALID_ARGUMENT);
    CHECK_THAT(std::string(error.what()).find("offset has shape [1, 2, 2, 2]; it must be [1, 2, 4, 2]") !=
               std::string::npos);
  }
  CHECK_THAT(throws<Error>("got 3 values for a tensor of 4",
                           [&] { context.upload<float>({1, 2, 3}, {2, 2}, DType::float32); }));
  CHECK_THAT(throws<Error>("cannot have size -1", [&] { context.empty({-1}, DType::uint8); }));
}

void memory_is_reused(const Context& context) {
  const void* first = context.empty({1000}, DType::float32).data();
  // This would take the same address if it had been freed.
  const Tensor other = Context(context.device()).empty({1000}, DType::float32);
  CHECK_THAT(context.empty({999}, DType::float32).data() == first);
}

void a_c_call_gets_a_workspace_either_way(const Context& context) {
  const Layer layer(context, DType::float32);
  const Tensor output = context.empty({1, 2, 2, 2}, DType::float32);
  const tenon_tensor raw[] = {layer.input.raw(), layer.weight.raw(), layer.offset.raw(), output.raw()};
  const tenon_deform_conv2d_args args{sizeof args, &raw[0], &raw[1], &raw[2], nullptr, &raw[3], nullptr,
                                      {1, 1},      {},      {},      {1, 1},  1,       1};
  context.run(context.device(), tenon_deform_conv2d_forward_workspace, tenon_deform_conv2d_forward, args);
  CHECK_THAT(context.download<float>(output) == kResult);
}

void half_conversions_round_to_nearest_even() {
  for (uint16_t bits = 0; bits < 0x7c00; ++bits) {
    const float value = detail::from_float16(bits),
                next = bits == 0x7bff ? 65536.f : detail::from_float16(uint16_t(bits + 1));
    CHECK_THAT(detail::to_float16(value) == bits &&
               detail::to_float16(-(value + next) / 2) == (0x8000 | (bits + bits % 2)));
  }
  CHECK_THAT(detail::from_float16(0x3c00) == 1 && detail::from_float16(1) == 0x1p-24f);
  CHECK_THAT(detail::to_bfloat16(257) == 0x4380 && detail::to_bfloat16(259) == 0x4382);
}

}  // namespace

int main(int argc, char** argv) {
  const Context context(wants_gpu(argc, argv, cuda_device_count() > 0) ? Device::cuda() : Device::cpu());
  if (context.device().is_cuda()) {
    the_first_call_can_be_captured(context);
    a_failed_capture_leaves_the_stream_usable(context);
    a_capture_frees_its_tensors_whichever_goes_first(context);
  }
  prepare_deform(context);
  every_type_works(context);
  the_result_follows_a_channels_last_input(context);
  the_options_reach_the_library(context);
  a_refusal_throws_its_status(context);
  memory_is_reused(context);
  a_c_call_gets_a_workspace_either_way(context);
  half_conversions_round_to_nearest_even();
}
