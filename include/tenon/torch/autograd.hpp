// What the adapter's operators share in dealing with autograd and the dispatcher.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/functions/basic_ops.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/library.h>

#include <tenon/torch/bridge.hpp>

namespace tenon::ops::detail {

template <class... Tensors>
bool needs_gradient(const Tensors&... tensors) {
  return at::GradMode::is_enabled() && ((tensors.defined() && tensors.requires_grad()) || ...);
}

// Where an input requires a gradient, makes backward() through `result` fail rather than silently stop there.
template <class... Tensors>
at::Tensor without_gradient(const char* name, at::Tensor result, const Tensors&... inputs) {
  if (needs_gradient(inputs...)) {
    using Node = torch::autograd::Error;
    const std::string message =
        std::string(name) + " has no gradient in this version of Tenon; call it under no_grad, or detach its inputs";
    torch::autograd::set_history(result,
                                 std::make_shared<Node>(message, torch::autograd::collect_next_edges(inputs...)));
  }
  return result;
}

// Runs `define` unless some part of the program has already registered the operator `first`. The library is
// never destroyed, since other threads may use its operators while the process exits.
template <class Define>
void register_once(const char* first, Define define) {
  static torch::Library* const library = [&]() -> torch::Library* {
    if (c10::Dispatcher::singleton().findSchema({first, ""})) return nullptr;
    auto* fragment = new torch::Library(torch::Library::FRAGMENT, "tenon", c10::nullopt, __FILE__, __LINE__);
    define(*fragment);
    return fragment;
  }();
  static_cast<void>(library);
}

}  // namespace tenon::ops::detail
