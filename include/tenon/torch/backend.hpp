// Tensors, memory and calls with libtorch, for the templates that the plain C++ layer shares.
#pragma once

#include <tenon/torch/bridge.hpp>

namespace tenon::ops::detail {

class Backend {
 public:
  using Tensor = at::Tensor;

  Backend(at::Device device)
      : device_(device.is_cuda() && !device.has_index() ? c10::impl::VirtualGuardImpl(at::kCUDA).getDevice() : device) {
  }
  Backend(at::DeviceType type) : Backend(at::Device(type)) {}

  static Argument describe(const char* name, const Tensor& tensor) { return detail::describe(name, tensor); }
  static tenon::detail::EpilogueArgument describe(const Epilogue& epilogue) { return detail::describe(epilogue); }
  static DType dtype(const Tensor& tensor) { return dtype_of("a tensor", tensor.scalar_type()); }
  [[noreturn]] static void refuse(const std::string& message) { fail(Status(TENON_ERROR_INVALID_ARGUMENT), message); }

  tenon_device device() const { return device_of(device_); }

  template <class Function, class Args>
  void run(Function function, const Args& args) const {
    detail::run(device_, function, args);
  }

  template <class Function, class Args>
  void run(const Tensor& beside, Function function, const Args& args) const {
    TENON_REQUIRE(beside.device() == device_, "a tensor is on ", beside.device(), " but the frame is on ", device_);
    run(function, args);
  }

  Tensor adopt(const std::shared_ptr<tenon_array>& array) const {
    if (!array) return {};
    const tenon_tensor& t = array->tensor;
    const auto rank = static_cast<size_t>(t.ndim);
    return at::for_blob(t.data, {t.shape, rank})
        .strides(at::IntArrayRef(t.strides, rank))
        .deleter([array](void*) {})
        .options(at::TensorOptions(device_).dtype(scalar_type_of(tenon::detail::dtype_of(t.dtype))))
        .target_device(device_)
        .make_tensor();
  }

  Tensor empty(const Shape& shape, DType type, Layout layout = Layout::contiguous) const {
    const auto options = at::TensorOptions(device_).dtype(scalar_type_of(type));
    return layout == Layout::contiguous ? at::empty(shape, options)
                                        : at::empty_strided(shape, dense_strides(shape, layout), options);
  }

  std::vector<double> download(const Tensor& tensor) const {
    const Tensor host = tensor.detach().cpu().to(at::kDouble).contiguous();
    return {host.data_ptr<double>(), host.data_ptr<double>() + host.numel()};
  }

  Tensor upload(const std::vector<double>& values, DType type) const {
    return at::tensor(values, at::kDouble).to(device_, scalar_type_of(type));
  }

 private:
  at::Device device_;
};

}  // namespace tenon::ops::detail
