// Deformable convolution on at::Tensor. Link Tenon::torch_deform.
#pragma once

#include <tenon/detail/deform_args.hpp>
#include <tenon/torch/autograd.hpp>

namespace tenon::ops {
namespace detail {

inline void copy_pair(const char* name, at::IntArrayRef values, int64_t (&pair)[2]) {
  TORCH_CHECK(values.size() == 1 || values.size() == 2, "deform_conv2d: ", name, " is ", values,
              "; it must be (height, width)");
  pair[0] = values.front(), pair[1] = values.back();
}

inline void set_window(tenon_deform_conv2d_args& args, at::IntArrayRef stride, at::IntArrayRef padding,
                       at::IntArrayRef dilation) {
  copy_pair("stride", stride, args.stride);
  copy_pair("dilation", dilation, args.dilation);
  const bool per_side = padding.size() == 4;
  copy_pair("padding", per_side ? padding.slice(0, 2) : padding, args.pad_begin);
  copy_pair("padding", per_side ? padding.slice(2) : padding, args.pad_end);
}

inline at::Tensor deform_conv2d_forward(const at::Tensor& input, const at::Tensor& offset, const at::Tensor& weight,
                                        const at::Tensor& mask, at::IntArrayRef stride, at::IntArrayRef padding,
                                        at::IntArrayRef dilation, const Epilogue& epilogue) {
  TORCH_CHECK(input.defined(), "deform_conv2d: input is undefined");
  const Argument raw_input = describe("input", input), raw_offset = describe("offset", offset);
  const Argument raw_weight = describe("weight", weight), raw_mask = describe("mask", mask);
  const auto raw_epilogue = describe(epilogue);
  auto args = sized<tenon_deform_conv2d_args>();
  args.input = raw_input, args.offset = raw_offset, args.weight = raw_weight, args.mask = raw_mask,
  args.epilogue = raw_epilogue;
  set_window(args, stride, padding, dilation);
  const auto format = input.dim() == 4 ? input.suggest_memory_format() : at::MemoryFormat::Contiguous;
  const at::Tensor output = at::empty(tenon::detail::complete(args), input.options(), format);
  const Argument raw_output = describe("output", output);
  args.output = raw_output;
  run(input.device(), tenon_deform_conv2d_forward_workspace, tenon_deform_conv2d_forward, args);
  return output;
}

}  // namespace detail

// The arguments of torchvision's Python function, and then the fused epilogue. Undefined tensors are absent.
// `padding` is (height, width), or (top, left, bottom, right). The result has the input's memory format.
inline at::Tensor deform_conv2d(const at::Tensor& input, const at::Tensor& offset, const at::Tensor& weight,
                                const at::Tensor& bias = {}, at::IntArrayRef stride = {1, 1},
                                at::IntArrayRef padding = {0, 0}, at::IntArrayRef dilation = {1, 1},
                                const at::Tensor& mask = {}, Epilogue epilogue = {}) {
  TORCH_CHECK(!bias.defined() || !epilogue.bias.defined(), "deform_conv2d: bias is given twice, once in the epilogue");
  if (bias.defined()) epilogue.bias = bias;
  return detail::without_gradient(
      "deform_conv2d", detail::deform_conv2d_forward(input, offset, weight, mask, stride, padding, dilation, epilogue),
      input, offset, weight, mask, epilogue.scale, epilogue.bias, epilogue.residual);
}

namespace detail {

inline at::Tensor deform_conv2d_op(const at::Tensor& input, const at::Tensor& offset, const at::Tensor& weight,
                                   const c10::optional<at::Tensor>& bias, at::IntArrayRef stride,
                                   at::IntArrayRef padding, at::IntArrayRef dilation,
                                   const c10::optional<at::Tensor>& mask, const c10::optional<at::Tensor>& scale,
                                   const c10::optional<at::Tensor>& residual, c10::string_view activation,
                                   double negative_slope) {
  return deform_conv2d(input, offset, weight, or_absent(bias), stride, padding, dilation, or_absent(mask),
                       {or_absent(scale), {}, or_absent(residual), activation_named(activation), negative_slope});
}

}  // namespace detail
}  // namespace tenon::ops

namespace tenon {

// Adds this header's operators to the dispatcher as tenon::*. Calling it again does nothing.
inline void register_deform_ops() {
  ops::detail::register_once("tenon::deform_conv2d", [](torch::Library& library) {
    library.def(
        "deform_conv2d(Tensor input, Tensor offset, Tensor weight, Tensor? bias=None, int[2] stride=1, int[] "
        "padding=[0, 0], "
        "int[2] dilation=1, Tensor? mask=None, Tensor? scale=None, Tensor? residual=None, str activation=\"none\", "
        "float negative_slope=0.01) -> Tensor",
        ops::detail::deform_conv2d_op);
  });
}

}  // namespace tenon
