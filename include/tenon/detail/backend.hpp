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
  static void* data(const Tensor& tensor) { return tensor.data(); }
  [[noreturn]] static void refuse(const std::string& message) { detail::refuse(message); }

  template <class... Arguments>
  static void call(Arguments... arguments) {
    tenon::call(arguments...);
  }

  template <class... Arguments>
  void run(const Tensor& beside, const Arguments&... arguments) const {
    context_.run(beside.device(), arguments...);
  }

  tenon_exec exec() const { return context_.exec(); }
  Tensor empty(const Shape& shape, DType type, Layout layout = Layout::contiguous) const {
    return context_.empty(shape, type, layout);
  }
  Tensor first_rows(const Tensor& tensor, int64_t rows) const { return context_.clone(tensor.narrow(0, 0, rows)); }
  std::vector<double> download(const Tensor& tensor) const { return context_.download<double>(tensor); }
  Tensor upload(const std::vector<double>& values, DType type) const {
    return context_.upload(values, {static_cast<int64_t>(values.size())}, type);
  }

 private:
  Context context_;
};

}  // namespace tenon::detail
