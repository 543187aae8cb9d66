// Tensors, memory and calls without libtorch, for the templates that the libtorch adapter shares.
#pragma once

#include <tenon/context.hpp>
#include <tenon/epilogue.hpp>

namespace tenon::detail {

class Backend {
 public:
  using Tensor = tenon::Tensor;

  Backend(Context context) : context_(std::move(context)) {}

  static Argument describe(const char*, const Tensor& tensor) { return tensor; }
  static EpilogueArgument describe(const Epilogue& epilogue) { return EpilogueArgument(epilogue); }
  static DType dtype(const Tensor& tensor) { return tensor.dtype(); }
  [[noreturn]] static void refuse(const std::string& message) { detail::refuse(message); }

  tenon_device device() const { return context_.device().raw(); }

  // Makes a C call on handles.
  template <class Function, class Args>
  void run(Function function, const Args& args) const {
    context_.run(context_.device(), function, args);
  }

  // The same on tensors, of which `beside` must be on this device.
  template <class Function, class Args>
  void run(const Tensor& beside, Function function, const Args& args) const {
    context_.run(beside.device(), function, args);
  }

  Tensor adopt(const std::shared_ptr<tenon_array>& array) const {
    if (!array) return {};
    const tenon_tensor& t = array->tensor;
    return {t.data, dtype_of(t.dtype), {t.shape, t.shape + t.ndim}, context_.device(), {t.strides, t.strides + t.ndim},
            array};
  }

  Tensor empty(const Shape& shape, DType type, Layout layout = Layout::contiguous) const {
    return context_.empty(shape, type, layout);
  }
  std::vector<double> download(const Tensor& tensor) const { return context_.download<double>(tensor); }
  Tensor upload(const std::vector<double>& values, DType type) const {
    return context_.upload(values, {static_cast<int64_t>(values.size())}, type);
  }

 private:
  Context context_;
};

}  // namespace tenon::detail
