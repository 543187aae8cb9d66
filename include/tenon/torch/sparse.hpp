// Voxelisation and sparse layers on at::Tensor. Link Tenon::torch_sparse.
#pragma once

#include <tenon/sparse/layers.hpp>
#include <tenon/torch/autograd.hpp>

namespace tenon::ops {
namespace detail {

class SparseBackend {
 public:
  using Tensor = at::Tensor;
  using Frame = tenon::sparse::BasicFrame<SparseBackend>;
  using Sites = tenon::sparse::BasicSites<Tensor>;
  using Map = tenon::sparse::detail::KernelMap<Tensor>;

  SparseBackend(at::Device device)
      : device_(device.is_cuda() && !device.has_index() ? c10::impl::VirtualGuardImpl(at::kCUDA).getDevice() : device) {
  }
  SparseBackend(at::DeviceType type) : SparseBackend(at::Device(type)) {}

  static Argument describe(const char* name, const Tensor& tensor) { return detail::describe(name, tensor); }
  static tenon::detail::EpilogueArgument describe(const Epilogue& epilogue) { return detail::describe(epilogue); }
  static DType dtype(const Tensor& tensor) { return dtype_of("a tensor", tensor.scalar_type()); }
  static void* data(const Tensor& tensor) { return tensor.data_ptr(); }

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

  static Tensor convolve(const SparseBackend& backend, const Map& map, const Tensor& features, const Tensor& weight,
                         const Epilogue& e) {
    return without_gradient("sparse convolution", tenon::sparse::detail::convolve(backend, map, features, weight, e),
                            features, weight, e.scale, e.bias, e.residual);
  }
  static Tensor pool(const SparseBackend& backend, const Map& map, const Tensor& features,
                     tenon::sparse::Reduction reduction, Activation activation) {
    return without_gradient(
        "sparse pooling",
        tenon::sparse::detail::pool(backend, map, features, reduction, Epilogue{{}, {}, {}, activation}), features);
  }
  static Tensor global_pool(const Frame& frame, const Sites& sites, const Tensor& features,
                            tenon::sparse::Reduction reduction) {
    return without_gradient("global pooling", tenon::sparse::detail::global_pool(frame, sites, features, reduction),
                            features);
  }
  static Tensor to_dense(const Frame& frame, const Sites& sites, const Tensor& features, Layout layout) {
    return without_gradient("to_dense", tenon::sparse::detail::to_dense(frame, sites, features, layout), features);
  }
  static Tensor from_dense(const Frame& frame, const Sites& sites, const Tensor& dense) {
    return without_gradient("from_dense", tenon::sparse::detail::from_dense(frame, sites, dense), dense);
  }
  static tenon::sparse::detail::RawVoxels<Tensor> voxelize(const Frame& frame, const Tensor& points,
                                                           const tenon::sparse::VoxelOptions& options,
                                                           const Tensor& offsets) {
    auto voxels = tenon::sparse::detail::make_voxels(frame, points, options, offsets);
    voxels.features = without_gradient("voxelize", voxels.features, points);
    return voxels;
  }

 private:
  at::Device device_;
};

}  // namespace detail

// The names of <tenon/sparse.hpp>. Wherever they ask for a backend, pass an at::Device.
namespace sparse {

using tenon::sparse::Capacities, tenon::sparse::Kind, tenon::sparse::Reduction, tenon::sparse::VoxelOptions;
using tenon::sparse::from_dense, tenon::sparse::global_pool, tenon::sparse::pool, tenon::sparse::to_dense,
    tenon::sparse::voxelize;
using tenon::sparse::WeightLayout, tenon::sparse::Window;

using Frame = ops::detail::SparseBackend::Frame;
using Sites = ops::detail::SparseBackend::Sites;
using SparseTensor = tenon::sparse::BasicSparseTensor<ops::detail::SparseBackend>;
using Conv = tenon::sparse::BasicConv<ops::detail::SparseBackend>;
using Voxels = tenon::sparse::BasicVoxels<ops::detail::SparseBackend>;

}  // namespace sparse
}  // namespace tenon::ops
