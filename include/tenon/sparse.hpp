// Voxelisation and sparse layers in C++17, without libtorch. Link Tenon::sparse. Failures throw tenon::Error.
#pragma once

#include <tenon/context.hpp>
#include <tenon/sparse/layers.hpp>

namespace tenon {
namespace sparse {
namespace detail {

class ContextBackend : public ForwardOperators<ContextBackend, tenon::Tensor> {
 public:
  using Tensor = tenon::Tensor;

  ContextBackend(Context context) : context_(std::move(context)) {}

  static Argument describe(const char*, const Tensor& tensor) { return tensor; }
  static tenon::detail::EpilogueArgument describe(const Epilogue& epilogue) {
    return tenon::detail::EpilogueArgument(epilogue);
  }
  static DType dtype(const Tensor& tensor) { return tensor.dtype(); }
  static void* data(const Tensor& tensor) { return tensor.data(); }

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

}  // namespace detail

// Wherever these ask for a backend, pass a tenon::Context.
using Frame = BasicFrame<detail::ContextBackend>;
using Sites = BasicSites<Tensor>;
using SparseTensor = BasicSparseTensor<detail::ContextBackend>;
using Conv = BasicConv<detail::ContextBackend>;
using Voxels = BasicVoxels<detail::ContextBackend>;

}  // namespace sparse

// Loads the library's kernels now rather than in the first call.
inline void prepare_sparse(const Context& context) {
  const tenon_exec exec = context.exec();
  call(tenon_sparse_prepare, &exec, context.device().raw());
}

}  // namespace tenon
