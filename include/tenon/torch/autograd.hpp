// What the adapter's operators share in dealing with autograd and autocast.
#pragma once

#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/custom_function.h>

#include <functional>
#include <tenon/torch/bridge.hpp>

namespace tenon::ops::detail {

using Tensors = std::vector<at::Tensor>;

// Every operator asks this of its inputs, so it is also where a tangent, which would be dropped, is refused.
template <class... Inputs>
bool needs_gradient(const Inputs&... inputs) {
  TENON_SUPPORTED(!((inputs.defined() && inputs._fw_grad(0).defined()) || ...),
                  "Tenon has no forward-mode derivatives");
  return at::GradMode::is_enabled() && ((inputs.defined() && inputs.requires_grad()) || ...);
}

template <class... Results>
Tensors listed(const std::tuple<Results...>& results) {
  return std::apply([](const auto&... each) { return Tensors{each...}; }, results);
}

// Gives a gradient for each input that is wanted.
using Rule = std::function<Tensors(const at::Tensor& incoming, const Tensors& saved, const std::vector<bool>& wanted)>;

inline at::Tensor differentiable(const char* name, const at::Tensor& result, const Tensors& inputs,
                                 const Tensors& saved, Rule rule);

// Where an input requires a gradient, makes backward() through `result` fail rather than silently stop there.
inline at::Tensor without_gradient(const std::string& name, const at::Tensor& result, const Tensors& inputs) {
  return differentiable("", result, inputs, {}, [name](const auto&...) -> Tensors {
    fail(Status(TENON_ERROR_UNSUPPORTED),
         name + " has no gradient in Tenon; call it under no_grad, or detach its inputs");
  });
}

// One node serves every operator, because each kind of node takes seconds to compile.
struct Node : torch::autograd::Function<Node> {
  struct State : torch::CustomClassHolder {
    const char* name;
    Rule rule;
    std::vector<bool> tracked;
  };
  struct Call {
    c10::intrusive_ptr<State> state;
    const at::Tensor& result;
    const Tensors& saved;
  };

  static at::Tensor forward(torch::autograd::AutogradContext* context, at::TensorList, const Call& call) {
    context->save_for_backward(call.saved);
    context->saved_data["state"] = c10::IValue::make_capsule(call.state);
    return call.result;
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& incoming) {
    const auto& state = static_cast<const State&>(*context->saved_data["state"].toCapsule());
    Tensors saved = context->get_saved_variables(), gradients;
    std::vector<bool> wanted = state.tracked;
    for (size_t i = 0, edge = 0; i < wanted.size(); ++i) wanted[i] = wanted[i] && context->needs_input_grad(edge++);
    const Tensors all = state.rule(incoming[0].resolve_neg(), saved, wanted);
    saved.push_back(incoming[0]);
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (!state.tracked[i]) continue;
      const bool watched = wanted[i] && at::GradMode::is_enabled();
      gradients.push_back(watched ? without_gradient("the gradient of " + std::string(state.name), all[i], saved)
                                  : all[i]);
    }
    gradients.emplace_back();
    return gradients;
  }
};

// Attaches `rule` to a result that was just computed from `inputs`. It is differentiable once.
inline at::Tensor differentiable(const char* name, const at::Tensor& result, const Tensors& inputs,
                                 const Tensors& saved, Rule rule) {
  Tensors tracked;
  std::copy_if(inputs.begin(), inputs.end(), std::back_inserter(tracked), needs_gradient<at::Tensor>);
  if (tracked.empty()) return result;
  const auto state = c10::make_intrusive<Node::State>();
  state->name = name, state->rule = std::move(rule);
  for (const at::Tensor& input : inputs) state->tracked.push_back(needs_gradient(input));
  return Node::apply(at::TensorList(tracked), Node::Call{state, result, saved});
}

inline at::Tensor activated(const at::Tensor& x, Activation activation, double negative_slope = 0) {
  switch (activation) {
    case Activation::relu: return at::relu(x);
    case Activation::leaky_relu: return at::leaky_relu(x, negative_slope);
    case Activation::selu: return at::selu(x);
    case Activation::silu: return at::silu(x);
    default: return x;
  }
}

// An epilogue from libtorch's operators, around `convolve(weight, bias)`, which attaches a gradient to the fused sum,
// scale and bias. For that the scale goes into the weight, whose first axis is the outputs, so that rows past a count
// add nothing.
template <class Convolve>
at::Tensor composed(const at::Tensor& weight, const Epilogue& e, Convolve convolve) {
  at::Tensor scaled = weight;
  if (e.scale.defined()) {
    TENON_REQUIRE(weight.dim() > 0 && e.scale.dim() == 1 && e.scale.sym_size(0) == weight.sym_size(0),
                  "scale has shape ", e.scale.sym_sizes(), "; it needs one value for each output channel");
    // The product's gradient may not fit a half type where those of its factors do.
    scaled =
        (weight.to(c10::promoteTypes(weight.scalar_type(), at::kFloat)).transpose(0, -1) * e.scale).transpose(0, -1);
  }
  const at::Tensor sums = convolve(scaled, e.bias);
  if (!e.residual.defined()) return activated(sums, e.activation, e.negative_slope);
  TENON_REQUIRE(e.residual.sym_sizes() == sums.sym_sizes() && e.residual.scalar_type() == sums.scalar_type(),
                "residual has shape ", e.residual.sym_sizes(), " and type ", e.residual.scalar_type(),
                "; it must be like the output");
  return activated(sums + e.residual, e.activation, e.negative_slope);
}

// The casts of an autocast region on the device of one tensor. Outside of one, and for float64, they do nothing.
class Autocast {
 public:
  // With `keeps_type`, `narrow` casts to the type of `main` instead of the region's.
  explicit Autocast(const at::Tensor& main, bool keeps_type = false) {
    if (!main.defined() || !main.is_floating_point() || main.scalar_type() == at::kDouble) return;
    const bool cuda = main.is_cuda();
    device_ = cuda ? at::kCUDA : at::kCPU;
    enabled_ =
        !c10::impl::tls_is_dispatch_key_excluded(cuda ? c10::DispatchKey::AutocastCUDA : c10::DispatchKey::AutocastCPU);
#if TENON_TORCH_AT_LEAST(4)
    type_ = at::autocast::get_autocast_dtype(device_);
#else
    type_ = cuda ? at::autocast::get_autocast_gpu_dtype() : at::autocast::get_autocast_cpu_dtype();
#endif
    if (keeps_type) type_ = main.scalar_type();
  }

  at::Tensor narrow(const at::Tensor& tensor) const { return cast(type_, tensor); }
  at::Tensor wide(const at::Tensor& tensor) const { return cast(at::kFloat, tensor); }
  // For what may be float32 beside a half type.
  at::Tensor either(const at::Tensor& tensor) const {
    return tensor.defined() && tensor.scalar_type() != type_ ? wide(tensor) : tensor;
  }
  Epilogue operator()(const Epilogue& e) const {
    return {either(e.scale), either(e.bias), narrow(e.residual), e.activation, e.negative_slope};
  }

 private:
  at::Tensor cast(at::ScalarType type, const at::Tensor& tensor) const {
    return enabled_ && tensor.defined() ? at::autocast::cached_cast(type, tensor, device_) : tensor;
  }

  bool enabled_ = false;
  at::DeviceType device_ = at::kCPU;
  at::ScalarType type_ = at::kFloat;
};

}  // namespace tenon::ops::detail
