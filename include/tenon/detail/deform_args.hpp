// What the C++ layer and the libtorch adapter share in turning torchvision-style arguments into C ones.
#pragma once

#include <tenon/deform.h>

#include <algorithm>
#include <array>
#include <tenon/error.hpp>

namespace tenon::detail {

// Takes the group counts from the shapes of `input`, `weight` and `offset`, as torchvision does, and returns
// the output's shape. Whatever does not fit is left for the library to name.
inline std::array<int64_t, 4> complete(tenon_deform_conv2d_args& args) {
  const auto size = [](const tenon_tensor* t, int axis) { return t && t->ndim == 4 ? t->shape[axis] : 0; };
  const auto ratio = [](int64_t a, int64_t b) { return b > 0 ? std::max<int64_t>(a / b, 1) : 1; };
  args.groups = ratio(size(args.input, 1), size(args.weight, 1));
  args.offset_groups = ratio(ratio(size(args.offset, 1) / 2, size(args.weight, 2)), size(args.weight, 3));
  return {size(args.input, 0), size(args.weight, 0), size(args.offset, 2), size(args.offset, 3)};
}

}  // namespace tenon::detail
