// Sampling a feature map at points, on at::Tensor. Link Tenon::torch_deform.
#pragma once

#include <tenon/deform.h>

#include <tenon/torch/autograd.hpp>
#include <tenon/torch/dispatch.hpp>

namespace tenon::ops {
namespace detail {

struct SampleForward {
  static constexpr const char* kSchema = "_sample(Tensor input, Tensor points, int size) -> Tensor";

  static at::Tensor shapes(const at::Tensor& input, const at::Tensor& points, int64_t size) {
    return at::empty_symint({size_or_zero(input, 0), size_or_zero(points, 1), size_or_zero(input, 1), size, size},
                            input.options());
  }

  static at::Tensor run(const at::Tensor& input, const at::Tensor& points, int64_t size) {
    const at::Tensor output = shapes(input, points, size);
    const Argument raw[] = {describe("input", input), describe("points", points), describe("", output)};
    auto args = sized<tenon_deform_sample_args>();
    args.input = raw[0], args.points = raw[1], args.output = raw[2];
    detail::run(input.device(), tenon_deform_sample_forward, args);
    return output;
  }
};

struct SampleBackward {
  using Result = std::tuple<at::Tensor, at::Tensor>;
  static constexpr const char* kSchema =
      "_sample_backward(Tensor grad, Tensor input, Tensor points, bool[2] wanted) -> (Tensor, Tensor)";

  static Result shapes(const at::Tensor&, const at::Tensor& input, const at::Tensor& points,
                       std::array<bool, 2> wanted) {
    return {empty_like_if(wanted[0], input), empty_like_if(wanted[1], points)};
  }

  static Result run(const at::Tensor& grad, const at::Tensor& input, const at::Tensor& points,
                    std::array<bool, 2> wanted) {
    const Result result = shapes(grad, input, points, wanted);
    const Argument raw[] = {describe("input", input), describe("points", points), describe("grad", grad),
                            describe("", std::get<0>(result)), describe("", std::get<1>(result))};
    auto forward = sized<tenon_deform_sample_args>();
    auto args = sized<tenon_deform_sample_backward_args>();
    forward.input = raw[0], forward.points = raw[1];
    args.forward = &forward, args.grad_output = raw[2], args.grad_input = raw[3], args.grad_points = raw[4];
    detail::run(input.device(), tenon_deform_sample_backward, args);
    return result;
  }
};

}  // namespace detail

// [N, P, C, size, size] from `input` [N, C, H, W] around `points` [N, P, 2] as (x, y); see tenon_deform_sample_args.
// [C, H, W] and [P, 2] give [P, C, size, size].
inline at::Tensor sample_patches(const at::Tensor& input, const at::Tensor& points, int64_t size) {
  using namespace detail;
  TENON_REQUIRE(input.defined() && points.defined(), "sampling: the input and the points must be defined");
  TENON_REQUIRE(size >= 1, "the patch size is ", size, "; it must be at least 1");
  if (input.dim() == 3 && points.dim() == 2)
    return sample_patches(input.unsqueeze(0), points.unsqueeze(0), size).squeeze(0);
  return differentiable("sampling", call_kernel<SampleForward>(input, points, size), {input, points}, {input, points},
                        [](const at::Tensor& incoming, const Tensors& saved, const std::vector<bool>& wanted) {
                          return listed(call_kernel<SampleBackward>(incoming, saved[0], saved[1],
                                                                    std::array<bool, 2>{wanted[0], wanted[1]}));
                        });
}

// The same for single samples: [N, P, C], or [P, C].
inline at::Tensor sample_points(const at::Tensor& input, const at::Tensor& points) {
  return sample_patches(input, points, 1).flatten(-3);
}

}  // namespace tenon::ops
