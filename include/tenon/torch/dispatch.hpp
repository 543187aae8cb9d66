// The adapter and libtorch's dispatcher.
//
// A public operator is a plain function that applies autocast, calls a kernel and attaches a gradient. A kernel is a
// struct with a `kSchema`, a `run` and a `shapes`, which only allocates. Real tensors reach `run` directly. Those of a
// tracer, such as torch.compile's, go through the dispatcher, where the kernel is an operator of its own.
#pragma once

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <cstring>
#include <tenon/torch/bridge.hpp>

namespace tenon::ops::detail {

using Optional = c10::optional<at::Tensor>;
using Ints = at::IntArrayRef;

inline Optional if_defined(const at::Tensor& tensor) { return tensor.defined() ? Optional(tensor) : Optional(); }

inline tenon::detail::EpilogueArgument describe(const Optional& scale, const Optional& bias, const Optional& residual,
                                                int64_t activation, double negative_slope) {
  return describe(Epilogue{or_absent(scale), or_absent(bias), or_absent(residual), static_cast<Activation>(activation),
                           negative_slope});
}

inline bool is_traced(const at::Tensor& tensor) { return tensor.defined() && at::isTensorSubclassLike(tensor); }
inline bool is_traced(const Optional& tensor) { return tensor && is_traced(*tensor); }
template <class Other>
bool is_traced(const Other&) {
  return false;
}

template <class Kernel>
std::string name_of() {
  return {Kernel::kSchema, std::strchr(Kernel::kSchema, '(')};
}

template <class Kernel, class... Arguments>
auto call_kernel(const Arguments&... arguments) {
  if (!(is_traced(arguments) || ...)) return Kernel::run(arguments...);
  static const auto op = [] {
    const auto found = c10::Dispatcher::singleton().findSchema({"tenon::" + name_of<Kernel>(), ""});
    TENON_REQUIRE(found,
                  "meta and traced tensors need Tenon's operators in the dispatcher; call tenon::register_ops()");
    return found->template typed<decltype(Kernel::run)>();
  }();
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return op.call(arguments...);
}

template <class... Kernels>
void define_kernels(torch::Library& library) {
  const auto define = [&](const char* schema, const std::string& name, torch::CppFunction run,
                          torch::CppFunction shapes) {
    library.def(schema);
    library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, std::move(run)));
    library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::Meta, std::move(shapes)));
  };
  (define(Kernels::kSchema, name_of<Kernels>(), torch::CppFunction(&Kernels::run),
          torch::CppFunction(&Kernels::shapes)),
   ...);
}

// Runs `define` unless some part of the program, or the Python package, has already registered the operator `first`.
// The library is never destroyed, since other threads may use its operators while the process exits.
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

// Sizes that do not fit are left for the library to name.
inline c10::SymInt size_or_zero(const at::Tensor& tensor, int64_t axis) {
  return tensor.defined() && axis < tensor.dim() ? tensor.sym_size(axis) : 0;
}

inline at::Tensor empty_like_if(bool wanted, const at::Tensor& tensor) {
  return wanted && tensor.defined() ? at::empty_like(tensor) : at::Tensor();
}

// In the type of the sums; autograd rounds it to the bias's own.
inline at::Tensor bias_gradient_if(bool wanted, const at::Tensor& incoming) {
  const auto options = incoming.options().dtype(incoming.scalar_type() == at::kDouble ? at::kDouble : at::kFloat);
  return wanted ? at::empty_symint({size_or_zero(incoming, 1)}, options) : at::Tensor();
}

}  // namespace tenon::ops::detail
