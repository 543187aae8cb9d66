// A second source file of the program that uses the adapter.
#include <tenon/torch/deform.hpp>

at::Tensor from_second_file(const at::Tensor& input, const at::Tensor& offset, const at::Tensor& weight) {
  tenon::register_deform_ops();
  return tenon::ops::deform_conv2d(input, offset, weight);
}
