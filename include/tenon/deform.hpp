// Deformable convolution and sampling in C++17, without libtorch. Link Tenon::deform. Failures throw tenon::Error.
#pragma once

#include <tenon/context.hpp>
#include <tenon/detail/deform_args.hpp>
#include <tenon/epilogue.hpp>

namespace tenon {

// Pairs are (height, width). The group counts follow from the tensors' shapes.
struct DeformConv2dOptions {
  std::array<int64_t, 2> stride{1, 1};
  // Above and to the left, then below and to the right.
  std::array<int64_t, 2> pad_begin{0, 0}, pad_end{0, 0};
  std::array<int64_t, 2> dilation{1, 1};
  Tensor mask{};
  Epilogue epilogue{};

  // The same padding on opposite sides.
  DeformConv2dOptions& padding(int64_t height, int64_t width) {
    pad_begin = pad_end = {height, width};
    return *this;
  }
};

// Shapes are those of tenon_deform_conv2d_args. Without `output`, the result is new and has the input's layout.
inline Tensor deform_conv2d(const Context& context, const Tensor& input, const Tensor& offset, const Tensor& weight,
                            const DeformConv2dOptions& options = {}, Tensor output = {}) {
  const detail::Argument raw_input(input), raw_offset(offset), raw_weight(weight), raw_mask(options.mask);
  const detail::EpilogueArgument epilogue(options.epilogue);
  auto args = detail::sized<tenon_deform_conv2d_args>();
  args.input = raw_input, args.offset = raw_offset, args.weight = raw_weight, args.mask = raw_mask,
  args.epilogue = epilogue;
  for (size_t axis = 0; axis < 2; ++axis) {
    args.stride[axis] = options.stride[axis], args.dilation[axis] = options.dilation[axis];
    args.pad_begin[axis] = options.pad_begin[axis], args.pad_end[axis] = options.pad_end[axis];
  }
  const auto shape = detail::complete(args);
  if (!output.defined()) {
    const bool channels_last = !input.has_layout(Layout::contiguous) && input.has_layout(Layout::channels_last);
    output = context.empty({shape.begin(), shape.end()}, input.dtype(),
                           channels_last ? Layout::channels_last : Layout::contiguous);
  }
  const detail::Argument raw_output(output);
  args.output = raw_output;
  context.run(input.device(), tenon_deform_conv2d_forward, args);
  return output;
}

namespace detail {

// Reads `input` [N, C, H, W] at `points` [N, P, 2] as (x, y), into `output`; see tenon_deform_sample_args.
inline Tensor sample_into(const Context& context, const Tensor& input, const Tensor& points, const Tensor& output) {
  const detail::Argument raw_input(input), raw_points(points), raw_output(output);
  auto args = detail::sized<tenon_deform_sample_args>();
  args.input = raw_input, args.points = raw_points, args.output = raw_output;
  context.run(input.device(), tenon_deform_sample_forward, args);
  return output;
}

}  // namespace detail

// [N, P, C, size, size].
inline Tensor sample_patches(const Context& context, const Tensor& input, const Tensor& points, int64_t size) {
  if (input.dim() != 4 || points.dim() != 3)
    detail::refuse("sampling needs an input [N, C, H, W] and points [N, P, 2]");
  if (size < 1) detail::refuse("the patch size is " + std::to_string(size) + "; it must be at least 1");
  return detail::sample_into(context, input, points,
                             context.empty({input.size(0), points.size(1), input.size(1), size, size}, input.dtype()));
}

// [N, P, C].
inline Tensor sample_points(const Context& context, const Tensor& input, const Tensor& points) {
  const Tensor patches = sample_patches(context, input, points, 1);
  return patches.view({patches.size(0), patches.size(1), patches.size(2)});
}

// Loads the library's kernels now rather than in the first call.
inline void prepare_deform(const Context& context) { context.prepare(tenon_deform_prepare); }

}  // namespace tenon
