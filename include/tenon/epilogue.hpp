// How a convolution finishes: activation(scale * sum + bias + residual).
#pragma once

#include <tenon/tensor.hpp>

namespace tenon {

// The last step of an epilogue.
enum class Activation : int32_t {
  none = TENON_ACTIVATION_NONE,
  relu = TENON_ACTIVATION_RELU,
  leaky_relu = TENON_ACTIVATION_LEAKY_RELU,
  selu = TENON_ACTIVATION_SELU,
  silu = TENON_ACTIVATION_SILU,
};

// Every part is optional. Scale and bias have one value for each output channel.
template <class TensorType>
struct BasicEpilogue {
  TensorType scale{}, bias{}, residual{};
  Activation activation = Activation::none;
  double negative_slope = 0.01;
};

// What a layer does to its sums before it stores them.
using Epilogue = BasicEpilogue<Tensor>;

namespace detail {

class EpilogueArgument {
 public:
  EpilogueArgument(Argument scale, Argument bias, Argument residual, Activation activation, double negative_slope)
      : scale_(scale), bias_(bias), residual_(residual), raw_(sized<tenon_epilogue>()) {
    raw_.scale = scale_, raw_.bias = bias_, raw_.residual = residual_;
    raw_.activation = static_cast<int32_t>(activation), raw_.negative_slope = negative_slope;
  }
  explicit EpilogueArgument(const Epilogue& e)
      : EpilogueArgument(e.scale, e.bias, e.residual, e.activation, e.negative_slope) {}
  EpilogueArgument(const EpilogueArgument&) = delete;
  EpilogueArgument& operator=(const EpilogueArgument&) = delete;
  operator const tenon_epilogue*() const { return &raw_; }

 private:
  Argument scale_, bias_, residual_;
  tenon_epilogue raw_;
};

}  // namespace detail
}  // namespace tenon
