// ALIKED's get_patches, on Tenon. Link Tenon::torch_deform.
#pragma once

#include <tenon/torch/sample.hpp>

namespace custom_ops {
// Keeps the symbol apart from that of a vendored copy.
inline namespace on_tenon {

// `map` [C, H, W] and int64 `points` [N, 2] as (x, y) give [N, C, kernel_size, kernel_size].
inline at::Tensor get_patches_forward(const at::Tensor& map, const at::Tensor& points, int64_t kernel_size) {
  return tenon::ops::sample_patches(map, points, kernel_size);
}

}  // namespace on_tenon
}  // namespace custom_ops
