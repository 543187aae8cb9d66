// torchvision's deformable convolution, on Tenon. Including this registers nothing. Link Tenon::torch_deform.
#pragma once

#include <torch/csrc/jit/runtime/operator.h>

#include <tenon/torch/deform.hpp>

namespace vision::ops {
// Keeps the symbol apart from libtorchvision's, which a program may also link.
inline namespace on_tenon {

// Without `use_mask` the mask is ignored. The result is contiguous.
inline at::Tensor deform_conv2d(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& offset,
                                const at::Tensor& mask, const at::Tensor& bias, int64_t stride_h, int64_t stride_w,
                                int64_t pad_h, int64_t pad_w, int64_t dilation_h, int64_t dilation_w, int64_t groups,
                                int64_t offset_groups, bool use_mask) {
  // Other ranks are left for the library to name.
  if (input.dim() == 4 && weight.dim() == 4 && offset.dim() == 4) {
    TENON_REQUIRE(groups > 0 && input.sym_size(1) / groups == weight.sym_size(1), "deform_conv2d: groups is ", groups,
                  ", but the input has ", input.sym_size(1), " channels and the weight takes ", weight.sym_size(1));
    TENON_REQUIRE(
        offset_groups > 0 && offset.sym_size(1) / offset_groups == weight.sym_size(2) * weight.sym_size(3) * 2,
        "deform_conv2d: offset_groups is ", offset_groups, ", but the offset has ", offset.sym_size(1),
        " channels for a weight of shape ", weight.sym_sizes());
  }
  TENON_REQUIRE(!use_mask || mask.dim() == 4,
                "deform_conv2d: use_mask is set, so mask must be [N, offset_groups * K, Ho, Wo]");
  return tenon::ops::deform_conv2d(input, offset, weight, bias, {stride_h, stride_w}, {pad_h, pad_w},
                                   {dilation_h, dilation_w}, use_mask ? mask : at::Tensor())
      .contiguous();
}

}  // namespace on_tenon
}  // namespace vision::ops

namespace tenon {
namespace ops::detail {

// Boxed, because the operator's C++ signature differs between torchvision's releases.
inline void torchvision_deform_conv2d(torch::jit::Stack& stack) {
  constexpr size_t kArguments = 14;
  const auto arguments = torch::jit::last(stack, kArguments);
  const auto tensor = [&](size_t at) -> const at::Tensor& { return arguments[at].toTensor(); };
  const auto number = [&](size_t at) { return arguments[at].toSymInt().guard_int(__FILE__, __LINE__); };
  at::Tensor output = vision::ops::on_tenon::deform_conv2d(tensor(0), tensor(1), tensor(2), tensor(3), tensor(4),
                                                           number(5), number(6), number(7), number(8), number(9),
                                                           number(10), number(11), number(12), arguments[13].toBool());
  torch::jit::drop(stack, kArguments);
  stack.emplace_back(std::move(output));
}

inline void dispatched_deform_conv2d(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  torchvision_deform_conv2d(*stack);
}

}  // namespace ops::detail

// Makes the operator torchvision::deform_conv2d run on Tenon, so that TorchScript models which use it load and run.
// Calling it again does nothing. torchvision may be loaded before or after.
inline void register_torchvision_ops() {
  register_deform_ops();
  // An operator of Tenon's marks that this has run, in whichever part of the program.
  ops::detail::register_once("tenon::_serves_torchvision", [](torch::Library& own) {
    own.def("_serves_torchvision() -> bool", [] { return true; });
    // Only TorchScript is told the schema: the dispatcher would abort when torchvision defined it again.
    if (!c10::Dispatcher::singleton().findSchema({"torchvision::deform_conv2d", ""})) {
      torch::jit::registerOperator(torch::jit::Operator(
          "torchvision::deform_conv2d(Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, SymInt "
          "stride_h, SymInt "
          "stride_w, SymInt pad_h, SymInt pad_w, SymInt dilation_h, SymInt dilation_w, SymInt groups, SymInt "
          "offset_groups, bool use_mask) -> Tensor",
          torch::jit::Operation([](torch::jit::Stack& stack) { ops::detail::torchvision_deform_conv2d(stack); }),
          c10::AliasAnalysisKind::FROM_SCHEMA));
    }
    static auto* const library =
        new torch::Library(torch::Library::IMPL, "torchvision", c10::nullopt, __FILE__, __LINE__);
    // These keys come before torchvision's own, so nothing is overridden. Inference mode reaches only the last.
    for (const auto key :
         {c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutogradCUDA, c10::DispatchKey::BackendSelect}) {
      library->impl(
          "deform_conv2d",
          torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<&ops::detail::dispatched_deform_conv2d>()));
    }
  });
}

}  // namespace tenon
