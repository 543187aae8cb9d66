// Deformable convolution and sampling on at::Tensor. Link Tenon::torch_deform.
#pragma once

#include <tenon/detail/deform_args.hpp>
#include <tenon/torch/autograd.hpp>
#include <tenon/torch/dispatch.hpp>
#include <tenon/torch/sample.hpp>

namespace tenon::ops {
namespace detail {

inline void copy_pair(const char* name, at::IntArrayRef values, int64_t (&pair)[2]) {
  TENON_REQUIRE(values.size() == 1 || values.size() == 2, "deform_conv2d: ", name, " is ", values,
                "; it must be (height, width)");
  pair[0] = values.front(), pair[1] = values.back();
}

class DeformArguments {
 public:
  DeformArguments(const at::Tensor& input, const at::Tensor& offset, const at::Tensor& weight, const Optional& mask,
                  Ints stride, Ints padding, Ints dilation)
      : input_(describe("input", input)),
        offset_(describe("offset", offset)),
        weight_(describe("weight", weight)),
        mask_(describe("mask", or_absent(mask))) {
    raw.input = input_, raw.offset = offset_, raw.weight = weight_, raw.mask = mask_;
    copy_pair("stride", stride, raw.stride);
    copy_pair("dilation", dilation, raw.dilation);
    const bool per_side = padding.size() == 4;
    copy_pair("padding", per_side ? padding.slice(0, 2) : padding, raw.pad_begin);
    copy_pair("padding", per_side ? padding.slice(2) : padding, raw.pad_end);
    tenon::detail::complete(raw);
  }
  DeformArguments(const DeformArguments&) = delete;
  DeformArguments& operator=(const DeformArguments&) = delete;

  tenon_deform_conv2d_args raw = sized<tenon_deform_conv2d_args>();

 private:
  Argument input_, offset_, weight_, mask_;
};

struct DeformForward {
  using Tensor = at::Tensor;
  static constexpr const char* kSchema =
      "_deform_conv2d(Tensor input, Tensor offset, Tensor weight, Tensor? mask, int[] stride, int[] padding, int[] "
      "dilation, Tensor? scale, Tensor? bias, Tensor? residual, int activation, float negative_slope) -> Tensor";

  static std::array<c10::SymInt, 4> sizes(const Tensor& input, const Tensor& offset, const Tensor& weight) {
    return {size_or_zero(input, 0), size_or_zero(weight, 0), size_or_zero(offset, 2), size_or_zero(offset, 3)};
  }

  static at::MemoryFormat format(const Tensor& input) {
    return input.dim() == 4 ? input.suggest_memory_format() : at::MemoryFormat::Contiguous;
  }

  static Tensor shapes(const Tensor& input, const Tensor& offset, const Tensor& weight, const Optional&, Ints, Ints,
                       Ints, const Optional&, const Optional&, const Optional&, int64_t, double) {
    return at::empty_symint(sizes(input, offset, weight), input.options(), format(input));
  }

  static Tensor run(const Tensor& input, const Tensor& offset, const Tensor& weight, const Optional& mask, Ints stride,
                    Ints padding, Ints dilation, const Optional& scale, const Optional& bias, const Optional& residual,
                    int64_t activation, double negative_slope) {
    DeformArguments args(input, offset, weight, mask, stride, padding, dilation);
    const auto epilogue = describe(scale, bias, residual, activation, negative_slope);
    const auto output_sizes = sizes(input, offset, weight);
    const Tensor output = empty_beside(input, c10::asIntArrayRefUnchecked(output_sizes), format(input));
    const Argument raw_output = describe("output", output);
    args.raw.output = raw_output, args.raw.epilogue = epilogue;
    detail::run(input.device(), tenon_deform_conv2d_forward, args.raw);
    return output;
  }
};

// The gradients of the input, offset, weight, mask and bias. The weight, and so its gradient, may be float32 beside a
// half type.
struct DeformBackward {
  using Tensor = at::Tensor;
  using Result = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;
  static constexpr const char* kSchema =
      "_deform_conv2d_backward(Tensor grad, Tensor input, Tensor offset, Tensor weight, Tensor? mask, int[] stride, "
      "int[] padding, int[] dilation, bool[5] wanted) -> (Tensor, Tensor, Tensor, Tensor, Tensor)";

  static Result shapes(const Tensor& grad, const Tensor& input, const Tensor& offset, const Tensor& weight,
                       const Optional& mask, Ints, Ints, Ints, std::array<bool, 5> wanted) {
    return {empty_like_if(wanted[0], input), empty_like_if(wanted[1], offset), empty_like_if(wanted[2], weight),
            empty_like_if(wanted[3], or_absent(mask)), bias_gradient_if(wanted[4], grad)};
  }

  static Result run(const Tensor& grad, const Tensor& input, const Tensor& offset, const Tensor& weight,
                    const Optional& mask, Ints stride, Ints padding, Ints dilation, std::array<bool, 5> wanted) {
    const Tensor narrowed = weight.to(input.scalar_type());
    const DeformArguments forward(input, offset, narrowed, mask, stride, padding, dilation);
    const Result result = shapes(grad, input, offset, weight, mask, {}, {}, {}, wanted);
    const Argument raw[] = {describe("grad", grad),
                            describe("", std::get<0>(result)),
                            describe("", std::get<1>(result)),
                            describe("", std::get<2>(result)),
                            describe("", std::get<3>(result)),
                            describe("", std::get<4>(result))};
    auto args = sized<tenon_deform_conv2d_backward_args>();
    args.forward = &forward.raw, args.grad_output = raw[0], args.grad_input = raw[1], args.grad_offset = raw[2];
    args.grad_weight = raw[3], args.grad_mask = raw[4], args.grad_bias = raw[5];
    detail::run(input.device(), tenon_deform_conv2d_backward, args);
    return result;
  }
};

// `master` is what `weight` was cast from, which gets its gradient.
inline at::Tensor deform_conv2d_after_casts(const at::Tensor& input, const at::Tensor& offset, const at::Tensor& weight,
                                            const at::Tensor& master, const at::Tensor& mask, Ints stride, Ints padding,
                                            Ints dilation, const Epilogue& epilogue) {
  const auto forward = [&](const Epilogue& e) {
    return call_kernel<DeformForward>(input, offset, weight, if_defined(mask), stride, padding, dilation,
                                      if_defined(e.scale), if_defined(e.bias), if_defined(e.residual),
                                      static_cast<int64_t>(e.activation), e.negative_slope);
  };
  if (!needs_gradient(input, offset, master, mask, epilogue.scale, epilogue.bias, epilogue.residual))
    return forward(epilogue);
  const Rule rule = [window = std::array{stride.vec(), padding.vec(), dilation.vec()}](
                        const at::Tensor& incoming, const Tensors& saved, const std::vector<bool>& wanted) {
    return listed(call_kernel<DeformBackward>(
        incoming, saved[0], saved[1], saved[2], if_defined(saved[3]), Ints(window[0]), Ints(window[1]), Ints(window[2]),
        std::array<bool, 5>{wanted[0], wanted[1], wanted[2], wanted[3], wanted[4]}));
  };
  return composed(master, epilogue, [&](const at::Tensor& w, const at::Tensor& bias) {
    return differentiable("deform_conv2d", forward({epilogue.scale, bias}), {input, offset, w, mask, bias},
                          {input, offset, w, mask}, rule);
  });
}

}  // namespace detail

// The arguments of torchvision's Python function, and then the fused epilogue. Undefined tensors are absent.
// `padding` is (height, width), or (top, left, bottom, right). The result has the input's memory format.
inline at::Tensor deform_conv2d(const at::Tensor& input, const at::Tensor& offset, const at::Tensor& weight,
                                const at::Tensor& bias = {}, at::IntArrayRef stride = {1, 1},
                                at::IntArrayRef padding = {0, 0}, at::IntArrayRef dilation = {1, 1},
                                const at::Tensor& mask = {}, Epilogue epilogue = {}) {
  TENON_REQUIRE(!bias.defined() || !epilogue.bias.defined(),
                "deform_conv2d: bias is given twice, once in the epilogue");
  if (bias.defined()) epilogue.bias = bias;
  TENON_REQUIRE(input.defined() && offset.defined() && weight.defined(),
                "deform_conv2d: the input, the offset and the weight must be defined");
  const bool placeholder = mask.defined() && mask.dim() == 2 && mask.sym_size(1) <= 1;
  // As in torchvision, autocast leaves the input's type to the result.
  const detail::Autocast cast(input, true);
  return detail::deform_conv2d_after_casts(input, cast.either(offset), cast.narrow(weight), cast.either(weight),
                                           placeholder ? at::Tensor() : cast.either(mask), stride, padding, dilation,
                                           cast(epilogue));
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
    ops::detail::define_kernels<ops::detail::DeformForward, ops::detail::DeformBackward, ops::detail::SampleForward,
                                ops::detail::SampleBackward>(library);
    library.def("sample_points(Tensor input, Tensor points) -> Tensor", ops::sample_points);
    library.def("sample_patches(Tensor input, Tensor points, int size) -> Tensor", ops::sample_patches);
    library.def(
        "deform_conv2d(Tensor input, Tensor offset, Tensor weight, Tensor? bias=None, int[2] stride=1, int[] "
        "padding=[0, 0], "
        "int[2] dilation=1, Tensor? mask=None, Tensor? scale=None, Tensor? residual=None, str activation=\"none\", "
        "float negative_slope=0.01) -> Tensor",
        ops::detail::deform_conv2d_op);
  });
}

}  // namespace tenon
