// Where and how calls run. A Context owns their workspace and results; use one for each thread or stream.
#pragma once

#include <tenon/runtime.h>

#include <algorithm>
#include <cstring>
#include <tenon/detail/half.hpp>
#include <tenon/tensor.hpp>

namespace tenon {

// Zero without a working driver.
inline int cuda_device_count() { return tenon_runtime_device_count(); }

// GPU 0 if a library can run there, and otherwise the CPU. `prepare` is its `tenon_*_prepare`, which loads its kernels.
template <class Prepare>
Device best_device(Prepare prepare) {
  auto exec = detail::sized<tenon_exec>();
  exec.flags = TENON_FLAG_NO_CUBLAS;
  return prepare(&exec, Device::cuda().raw(), nullptr) == TENON_ERROR_CUDA_UNAVAILABLE ? Device::cpu() : Device::cuda();
}

// GPU work recorded by Context::capture.
class Graph {
 public:
  // Queues the work again on its context's stream, with the same tensors.
  void replay() const { call(tenon_runtime_graph_replay, handle_.get()); }

 private:
  friend class Context;
  explicit Graph(tenon_runtime_graph* handle) : handle_(handle, tenon_runtime_graph_destroy) {}
  std::shared_ptr<tenon_runtime_graph> handle_;
};

// A device with its stream and its memory, on which calls run.
class Context {
 public:
  // TENON_FLAG_* bits.
  uint32_t flags = 0;
  // The most CPU threads to use; 0 means all cores.
  int threads = 0;

  // On a GPU, with a new stream of its own.
  explicit Context(Device device = Device::cpu()) : Context(device, nullptr, 0) {}

  // On the caller's cudaStream_t or CUstream; null is the legacy default stream.
  Context(Device device, void* stream) : Context(device, stream, TENON_RUNTIME_USE_STREAM) {}

  Device device() const { return device_; }
  void* stream() const { return lent_.stream; }

  // Its memory is reused, in this context's stream order, once the last copy of the tensor is gone.
  Tensor empty(const Shape& shape, DType dtype, Layout layout = Layout::contiguous) const {
    size_t bytes = size_of(dtype);
    for (const int64_t size : shape) {
      if (size < 0 || __builtin_mul_overflow(bytes, static_cast<size_t>(size), &bytes) || bytes >> 48) {
        detail::refuse("a tensor cannot have size " + std::to_string(size) +
                       "; sizes are not negative, and it holds under 2^48 bytes");
      }
    }
    const auto memory = allocate(bytes);
    return {memory.get(), dtype, shape, device_, dense_strides(shape, layout), memory};
  }

  // A new tensor from row-major host values, converted to `dtype`.
  template <class T>
  Tensor upload(const std::vector<T>& values, const Shape& shape, DType dtype) const {
    const Tensor tensor = empty(shape, dtype);
    upload(values, tensor);
    return tensor;
  }

  // Overwrites a contiguous tensor, after the work queued so far. Waits until that is done.
  template <class T>
  void upload(const std::vector<T>& values, const Tensor& target) const {
    if (!target.defined()) detail::refuse("upload: the tensor is undefined");
    if (!target.has_layout(Layout::contiguous) || static_cast<int64_t>(values.size()) != target.numel()) {
      detail::refuse("upload: got " + std::to_string(values.size()) + " values for a tensor of " +
                     std::to_string(target.numel()) + ", which must be contiguous");
    }
    with_codec(target.dtype(), [&](auto encode, auto) {
      std::vector<decltype(encode(T{}))> stored(values.size());
      std::transform(values.begin(), values.end(), stored.begin(), encode);
      copy(target.data(), stored.data(), stored.size() * sizeof stored[0], target.device());
    });
  }

  // The tensor's values in row-major order, converted to T. Waits for the work queued so far.
  template <class T>
  std::vector<T> download(const Tensor& tensor) const {
    std::vector<T> values(tensor.defined() ? static_cast<size_t>(tensor.numel()) : 0);
    if (values.empty()) return values;
    const Shape &shape = tensor.shape(), &strides = tensor.strides();
    int64_t lowest = 0, highest = 0;
    for (size_t axis = 0; axis < shape.size(); ++axis)
      (strides[axis] < 0 ? lowest : highest) += (shape[axis] - 1) * strides[axis];
    with_codec(tensor.dtype(), [&](auto encode, auto decode) {
      using Stored = decltype(encode(T{}));
      std::vector<Stored> stored(static_cast<size_t>(highest - lowest + 1));
      copy(stored.data(), static_cast<const Stored*>(tensor.data()) + lowest, stored.size() * sizeof(Stored),
           tensor.device());
      Shape index(shape.size());
      int64_t at = -lowest;
      for (T& value : values) {
        value = static_cast<T>(decode(stored[static_cast<size_t>(at)]));
        for (size_t axis = shape.size(); axis-- > 0; index[axis] = 0, at -= shape[axis] * strides[axis]) {
          if (at += strides[axis], ++index[axis] < shape[axis]) break;
        }
      }
    });
    return values;
  }

  // A copy of a contiguous tensor on this context's device, made in stream order.
  Tensor clone(const Tensor& tensor) const {
    if (!tensor.defined()) detail::refuse("clone: the tensor is undefined");
    if (tensor.device() != device_ || !tensor.has_layout(Layout::contiguous))
      detail::refuse("clone: the tensor must be contiguous and on " + device_.name());
    const Tensor result = empty(tensor.shape(), tensor.dtype());
    call(tenon_runtime_copy, handle_.get(), result.data(), tensor.data(),
         static_cast<size_t>(tensor.numel()) * size_of(tensor.dtype()), 0u);
    return result;
  }

  // Waits for the work queued so far.
  void synchronize() const { call(tenon_runtime_synchronize, handle_.get()); }

  // Records the GPU work that `work` queues here, without running it. The tensors that it makes are overwritten
  // by each replay; those that it only uses must outlive the graph.
  template <class Work>
  Graph capture(Work&& work) const {
    call(tenon_runtime_capture_begin, handle_.get());
    try {
      work();
    } catch (...) {
      tenon_runtime_capture_end(handle_.get(), nullptr, nullptr);
      throw;
    }
    tenon_runtime_graph* graph = nullptr;
    call(tenon_runtime_capture_end, handle_.get(), &graph);
    return Graph(graph);
  }

  // Frees the memory kept for reuse.
  void trim() const { call(tenon_runtime_trim, handle_.get()); }

  // This context's settings. A call that is given no workspace takes one from the context.
  tenon_exec exec() const {
    tenon_exec exec = lent_;
    exec.threads = threads, exec.flags = flags;
    return exec;
  }

  // Makes a C call on tensors that are on `device`.
  template <class Function, class Args>
  void run(Device device, Function function, const Args& args) const {
    const tenon_exec settings = exec_for(device);
    call(function, &settings, &args);
  }

  // The same with the workspace that `query` asks for.
  template <class Query, class Function, class Args>
  void run(Device device, Query query, Function function, const Args& args) const {
    tenon_exec settings = exec_for(device);
    call(query, &settings, &args, &settings.workspace_bytes);
    const auto workspace = allocate(settings.workspace_bytes);
    settings.workspace = workspace.get();
    call(function, &settings, &args);
  }

  // Calls a library's `_prepare` for this context's device.
  template <class Function>
  void prepare(Function function) const {
    const tenon_exec settings = exec();
    call(function, &settings, device_.raw());
  }

 private:
  Context(Device device, void* stream, uint64_t how) : device_(device) {
    const tenon_runtime_context_args args{sizeof args, device.raw(), stream, how};
    tenon_runtime_context* handle = nullptr;
    call(tenon_runtime_context_create, &args, &handle);
    handle_ = {handle, tenon_runtime_context_destroy};
    call(tenon_runtime_context_lend, handle, &lent_);
  }

  tenon_exec exec_for(Device device) const {
    if (device != device_)
      detail::refuse("the tensors are on " + device.name() + " but the context is on " + device_.name());
    return exec();
  }

  std::shared_ptr<void> allocate(size_t bytes) const {
    tenon_memory memory;
    call(tenon_runtime_allocate, handle_.get(), bytes, &memory);
    return {memory.data, [memory](void*) { memory.release(memory.owner); }};
  }

  // One side is host memory, and the other is on `device`.
  void copy(void* target, const void* source, size_t bytes, Device device) const {
    if (bytes == 0) return;
    if (!device.is_cuda()) return static_cast<void>(std::memcpy(target, source, bytes));
    exec_for(device);
    call(tenon_runtime_copy, handle_.get(), target, source, bytes, uint64_t{TENON_RUNTIME_COPY_WAIT});
  }

  // Calls `work` with the conversions to and from the type in which `dtype` is stored.
  template <class Work>
  static void with_codec(DType dtype, Work work) {
    const auto plain = [&](auto zero) {
      work([](auto v) { return static_cast<decltype(zero)>(v); }, [](auto v) { return v; });
    };
    switch (dtype) {
      case DType::float16:
        return work([](auto v) { return detail::to_float16(static_cast<float>(v)); }, detail::from_float16);
      case DType::bfloat16:
        return work([](auto v) { return detail::to_bfloat16(static_cast<float>(v)); }, detail::from_bfloat16);
      case DType::float32: return plain(float{});
      case DType::float64: return plain(double{});
      case DType::uint8: return plain(uint8_t{});
      case DType::int32: return plain(int32_t{});
      case DType::int64: return plain(int64_t{});
    }
  }

  Device device_;
  std::shared_ptr<tenon_runtime_context> handle_;
  tenon_exec lent_ = detail::sized<tenon_exec>();
};

}  // namespace tenon
