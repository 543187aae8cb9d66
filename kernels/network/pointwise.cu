// output = function(scale * input + bias + residual), a thread for each element. Channels are axis 1.
//
// It serves what no convolution's epilogue has absorbed, and copies between types and layouts.
#include "common/elements.cuh"
#include "network_params.h"

namespace tenon {

// Past 20, log(1 + e^x) rounds to x.
TENON_DEVICE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// Comparisons let NaN through, which fminf and fmaxf would not.
TENON_DEVICE float clip(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

// As `Function::apply` in `crates/tenon-network/src/pointwise.rs`.
TENON_DEVICE float apply(const Function& f, float x) {
  switch (f.code) {
    case FUNCTION_RELU: return x < 0 ? 0 : x;
    case FUNCTION_LEAKY_RELU: return x < 0 ? x * f.constants[0] : x;
    case FUNCTION_SELU: return 1.050701f * (x < 0 ? 1.6732632f * expm1f(x) : x);
    case FUNCTION_SILU: return x / (1 + expf(-x));
    case FUNCTION_SIGMOID: return 1 / (1 + expf(-x));
    case FUNCTION_TANH: return tanhf(x);
    case FUNCTION_GELU: return x / 2 * (1 + erff(x * 0.70710678f));
    case FUNCTION_GELU_BY_TANH: return x / 2 * (1 + tanhf(0.7978846f * (x + 0.044715f * x * x * x)));
    case FUNCTION_ELU: return x < 0 ? f.constants[0] * expm1f(x) : x;
    case FUNCTION_CLIP: return clip(x, f.constants[0], f.constants[1]);
    case FUNCTION_HARD_SWISH: return x * clip(x + 3, 0, 6) / 6;
    case FUNCTION_SOFTPLUS: return softplus(x);
    case FUNCTION_MISH: return x * tanhf(softplus(x));
    default: return x;
  }
}

}  // namespace tenon

TENON_KERNEL(network_pointwise, PointwiseParams) {
  using namespace tenon;
  for_each_item(p.count, [&](int64_t item) {
    int64_t input = 0, residual = 0, output = 0;
    uint32_t channel = 0;
#pragma unroll
    for (int axis = 5; axis >= 0; --axis) {
      if (axis >= p.rank) continue;
      const int64_t index = axis == 0 ? item : take(item, p.sizes[axis]);
      input += index * p.input.strides[axis], residual += index * p.residual.strides[axis];
      output += index * p.output.strides[axis];
      if (axis == 1) channel = index;
    }
    float value = load_any(p.input, input);
    if (p.scale) value *= p.scale[channel];
    if (p.bias) value += p.bias[channel];
    if (p.residual.data) value += float(load_any(p.residual, residual));
    store_any(p.output, output, apply(p.function, value));
  });
}
