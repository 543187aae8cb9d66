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
  static void* data(const Tensor& tensor) { return tensor.data_ptr(); }
  [[noreturn]] static void refuse(const std::string& message) { TORCH_CHECK(false, message); }

  template <class... Arguments>
  static void call(Arguments... arguments) {
    detail::call(arguments...);
  }

  template <class... Arguments>
  void run(const Tensor& beside, const Arguments&... arguments) const {
    TORCH_CHECK(beside.device() == device_, "a tensor is on ", beside.device(), " but the frame is on ", device_);
    detail::run(device_, arguments...);
  }

  tenon_exec exec() const { return exec_for(device_); }

  Tensor empty(const Shape& shape, DType type, Layout layout = Layout::contiguous) const {
    const auto options = at::TensorOptions(device_).dtype(scalar_type_of(type));
    return layout == Layout::contiguous ? at::empty(shape, options)
                                        : at::empty_strided(shape, dense_strides(shape, layout), options);
  }

  Tensor first_rows(const Tensor& tensor, int64_t rows) const { return tensor.narrow(0, 0, rows).clone(); }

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
