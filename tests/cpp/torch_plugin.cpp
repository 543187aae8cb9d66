// A shared library with its own copy of the adapter.
#include <tenon/torch/deform.hpp>

__attribute__((visibility("default"))) at::Tensor from_plugin(const at::Tensor& input, const at::Tensor& offset,
                                                              const at::Tensor& weight) {
  tenon::register_deform_ops();
  return tenon::ops::deform_conv2d(input, offset, weight);
}
