// Tensors without a framework: a view of any memory, which may also keep that memory alive.
#pragma once

#include <memory>
#include <tenon/error.hpp>
#include <utility>
#include <vector>

namespace tenon {

// The type of a tensor's elements.
enum class DType { float32, float16, bfloat16, float64, uint8, int32, int64 };

// The same type as the C ABI names it.
inline tenon_dtype to_c(DType dtype) {
  constexpr tenon_dtype kTypes[] = {{TENON_DTYPE_FLOAT, 32, 1}, {TENON_DTYPE_FLOAT, 16, 1}, {TENON_DTYPE_BFLOAT, 16, 1},
                                    {TENON_DTYPE_FLOAT, 64, 1}, {TENON_DTYPE_UINT, 8, 1},   {TENON_DTYPE_INT, 32, 1},
                                    {TENON_DTYPE_INT, 64, 1}};
  return kTypes[static_cast<int>(dtype)];
}

// Of one element, in bytes.
inline size_t size_of(DType dtype) { return to_c(dtype).bits / 8u; }

// The CPU, or one GPU.
class Device {
 public:
  static Device cpu() { return Device({TENON_DEVICE_CPU, 0}); }
  static Device cuda(int index = 0) { return Device({TENON_DEVICE_CUDA, index}); }

  bool is_cuda() const { return raw_.device_type == TENON_DEVICE_CUDA; }
  int index() const { return raw_.device_id; }
  std::string name() const { return is_cuda() ? "GPU " + std::to_string(index()) : "CPU"; }
  tenon_device raw() const { return raw_; }

  friend bool operator==(Device a, Device b) { return a.is_cuda() == b.is_cuda() && a.index() == b.index(); }
  friend bool operator!=(Device a, Device b) { return !(a == b); }

 private:
  explicit Device(tenon_device raw) : raw_(raw) {}
  tenon_device raw_;
};

// Sizes or strides, outermost axis first.
using Shape = std::vector<int64_t>;

// How a new tensor is stored. Its shape is in NCHW order either way.
enum class Layout { contiguous, channels_last };

// In elements, for a tensor without gaps.
inline Shape dense_strides(const Shape& shape, Layout layout = Layout::contiguous) {
  Shape strides(shape.size());
  const bool channels_last = layout == Layout::channels_last && shape.size() > 2;
  uint64_t stride = 1;  // unsigned, so that a shape which the library will refuse cannot overflow here
  const auto place = [&](size_t axis) {
    strides[axis] = static_cast<int64_t>(stride);
    stride *= static_cast<uint64_t>(shape[axis]);
  };
  if (channels_last) place(1);
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (!channels_last || axis != 1) place(axis);
  }
  return strides;
}

// Copies share their elements. A default-constructed tensor stands for an absent argument.
class Tensor {
 public:
  Tensor() = default;

  // Strides are in elements; none means contiguous. `owner` is kept for as long as any copy of the tensor.
  Tensor(const void* data, DType dtype, Shape shape, Device device = Device::cpu(), Shape strides = {},
         std::shared_ptr<void> owner = nullptr)
      : defined_(true),
        data_(const_cast<void*>(data)),
        dtype_(dtype),
        device_(device),
        shape_(std::move(shape)),
        strides_(strides.empty() ? dense_strides(shape_) : std::move(strides)),
        owner_(std::move(owner)) {
    if (strides_.size() != shape_.size()) detail::refuse("a tensor needs one stride for each of its dimensions");
  }

  bool defined() const { return defined_; }
  void* data() const { return data_; }
  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  const Shape& shape() const { return shape_; }
  const Shape& strides() const { return strides_; }
  int64_t dim() const { return static_cast<int64_t>(shape_.size()); }
  int64_t size(int64_t axis) const { return shape_[checked(axis)]; }

  int64_t numel() const {
    int64_t count = 1;
    for (const int64_t size : shape_) count *= size;
    return count;
  }

  bool has_layout(Layout layout) const {
    const Shape dense = dense_strides(shape_, layout);
    for (size_t axis = 0; axis < shape_.size(); ++axis) {
      if (shape_[axis] > 1 && strides_[axis] != dense[axis]) return numel() == 0;
    }
    return true;
  }

  // A view of `count` entries of one axis.
  Tensor narrow(int64_t axis, int64_t first, int64_t count) const {
    if (first < 0 || count < 0 || first > size(axis) - count) {
      detail::refuse("narrow: " + std::to_string(count) + " entries from " + std::to_string(first) +
                     " do not fit an axis of " + std::to_string(size(axis)));
    }
    Tensor view = *this;
    view.shape_[checked(axis)] = count;
    if (data_)
      view.data_ = static_cast<char*>(data_) + first * strides_[checked(axis)] * static_cast<int64_t>(size_of(dtype_));
    return view;
  }

  // A view whose axis i is this tensor's axis order[i].
  Tensor permute(const Shape& order) const {
    Tensor view = *this;
    std::vector<bool> used(shape_.size());
    for (size_t axis = 0; axis < shape_.size(); ++axis) {
      if (order.size() != shape_.size() || used[checked(order[axis])])
        detail::refuse("permute: the order must name each axis once");
      const size_t from = checked(order[axis]);
      used[from] = true, view.shape_[axis] = shape_[from], view.strides_[axis] = strides_[from];
    }
    return view;
  }

  // A contiguous tensor's elements under another shape.
  Tensor view(Shape shape) const {
    Tensor viewed(data_, dtype_, std::move(shape), device_, {}, owner_);
    if (!has_layout(Layout::contiguous) || viewed.numel() != numel()) {
      detail::refuse("view: the tensor must be contiguous, and the new shape must have as many elements");
    }
    return viewed;
  }

  // Valid while this object is unchanged.
  tenon_tensor raw() const {
    return {data_, device_.raw(), static_cast<int32_t>(dim()), to_c(dtype_), shape_.data(), strides_.data(), 0};
  }

 private:
  size_t checked(int64_t axis) const {
    if (axis < 0 || axis >= dim())
      detail::refuse("a tensor of " + std::to_string(dim()) + " dimensions has no axis " + std::to_string(axis));
    return static_cast<size_t>(axis);
  }

  bool defined_ = false;
  void* data_ = nullptr;
  DType dtype_ = DType::float32;
  Device device_ = Device::cpu();
  Shape shape_, strides_;
  std::shared_ptr<void> owner_;
};

namespace detail {

inline DType dtype_of(tenon_dtype raw) {
  auto dtype = DType::float32;
  while (to_c(dtype).code != raw.code || to_c(dtype).bits != raw.bits)
    dtype = static_cast<DType>(static_cast<int>(dtype) + 1);
  return dtype;
}

// Takes over an array that a library has returned, or null.
inline std::shared_ptr<tenon_array> held(tenon_array* array) {
  return array ? std::shared_ptr<tenon_array>(array, array->release) : nullptr;
}

// A tensor as the C ABI takes it: a pointer, null if the tensor is absent. The libtorch adapter makes these too.
class Argument {
 public:
  Argument() = default;
  Argument(const tenon_tensor& raw) : raw_(raw), present_(true) {}
  Argument(const Tensor& tensor) : raw_(tensor.raw()), present_(tensor.defined()) {}
  operator const tenon_tensor*() const { return present_ ? &raw_ : nullptr; }

 private:
  tenon_tensor raw_{};
  bool present_ = false;
};

}  // namespace detail
}  // namespace tenon
