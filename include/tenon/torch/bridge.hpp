// From libtorch to the C ABI: tensors, the current stream, settings, threads, workspace and errors.
//
// The adapter is compiled by its user, perhaps into several targets of one program. It has no static
// initialisers and includes no CUDA header.
#pragma once

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>
#include <torch/version.h>

#include <tenon/epilogue.hpp>

#define TENON_TORCH_AT_LEAST(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= (minor))

namespace tenon::ops {

using Epilogue = BasicEpilogue<at::Tensor>;

namespace detail {

using tenon::detail::Argument;
using tenon::detail::sized;

// In the order of DType.
inline constexpr at::ScalarType kScalarTypes[] = {at::kFloat, at::kHalf, at::kBFloat16, at::kDouble,
                                                  at::kByte,  at::kInt,  at::kLong};

inline at::ScalarType scalar_type_of(DType dtype) { return kScalarTypes[static_cast<int>(dtype)]; }

inline DType dtype_of(const char* name, at::ScalarType type) {
  const auto* found = std::find(std::begin(kScalarTypes), std::end(kScalarTypes), type);
  TORCH_CHECK(found != std::end(kScalarTypes), name, " has the type ", type, ", which Tenon does not take");
  return static_cast<DType>(found - kScalarTypes);
}

// Borrows the tensor's shape and strides.
inline Argument describe(const char* name, const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  TORCH_CHECK(tensor.is_cuda() || tensor.is_cpu(), name, " is on ", tensor.device(),
              "; Tenon runs on the CPU and CUDA");
  TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_neg(), name, " must be a plain strided tensor");
  const Device device = tensor.is_cuda() ? Device::cuda(tensor.device().index()) : Device::cpu();
  return tenon_tensor{tensor.data_ptr(),
                      device.raw(),
                      static_cast<int32_t>(tensor.dim()),
                      to_c(dtype_of(name, tensor.scalar_type())),
                      tensor.sizes().data(),
                      tensor.strides().data(),
                      0};
}

inline tenon::detail::EpilogueArgument describe(const Epilogue& e) {
  return {describe("scale", e.scale), describe("bias", e.bias), describe("residual", e.residual), e.activation,
          e.negative_slope};
}

// c10::cuda::CUDAStream::stream, found at run time: it is the one way that every libtorch 2.x offers.
inline void* current_stream(at::Device device) {
  using Unwrap = void* (*)(const c10::Stream*);
  static const Unwrap unwrap = [] {
    void* library = dlopen("libc10_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* symbol = dlsym(library ? library : RTLD_DEFAULT, "_ZNK3c104cuda10CUDAStream6streamEv");
    TORCH_CHECK(symbol, "Tenon cannot find libtorch's CUDA stream: libc10_cuda.so is not loaded");
    return reinterpret_cast<Unwrap>(symbol);
  }();
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  return unwrap(&stream);
}

// The older query throws once a program has used the newer settings.
inline bool matmul_allows_tf32() {
#if TENON_TORCH_AT_LEAST(10)
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
#elif TENON_TORCH_AT_LEAST(9)
  return at::globalContext().float32Precision("cuda", "matmul") == "tf32";
#else
  return at::globalContext().allowTF32CuBLAS();
#endif
}

inline tenon_exec exec_for(at::Device device) {
  auto exec = sized<tenon_exec>();
  if (at::globalContext().deterministicAlgorithms()) exec.flags |= TENON_FLAG_DETERMINISTIC;
  if (device.is_cuda()) {
    exec.stream = current_stream(device);
    if (matmul_allows_tf32()) exec.flags |= TENON_FLAG_ALLOW_TF32;
    return exec;
  }
  exec.threads = at::in_parallel_region() ? 1 : at::get_num_threads();
#ifdef INTRA_OP_PARALLEL  // without it, at::parallel_for is silently serial, so Tenon's own pool serves
  exec.parallel_for = [](void*, int64_t count, tenon_task task, void* context) noexcept {
    at::parallel_for(0, count, 1, [&](int64_t first, int64_t end) {
      for (int64_t index = first; index < end; ++index) task(context, index);
    });
  };
#endif
  return exec;
}

// Like tenon::call, throwing libtorch's exceptions.
template <class Function, class... Arguments>
void call(Function function, Arguments... arguments) {
  tenon_error error;
  const tenon_status status = function(arguments..., &error);
  TORCH_CHECK_WITH(OutOfMemoryError, status != TENON_ERROR_OUT_OF_MEMORY, &error.message[0]);
  TORCH_CHECK(status == TENON_OK, &error.message[0]);
}

// libtorch's, for the current device. Going through the dispatcher instead shows in a small layer's time.
inline c10::Allocator* allocator_of(at::Device device) {
  return device.is_cuda() ? at::detail::getCUDAHooks().getCUDADeviceAllocator() : c10::GetCPUAllocator();
}

// Of the type and on the device of `like`, which `describe` has accepted.
inline at::Tensor empty_beside(const at::Tensor& like, at::IntArrayRef sizes, at::MemoryFormat format) {
  const c10::DeviceGuard on_device(like.device());
  const c10::DispatchKeySet keys(like.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  return at::detail::empty_generic(sizes, allocator_of(like.device()), keys, like.scalar_type(), format);
}

// Aligned bytes from that allocator.
struct Scratch {
  c10::DataPtr storage;
  void* data = nullptr;

  Scratch(at::Device device, size_t bytes) {
    if (bytes == 0) return;
    constexpr uintptr_t kSlack = TENON_WORKSPACE_ALIGNMENT - 1;
    const c10::DeviceGuard on_device(device);
    storage = allocator_of(device)->allocate(bytes + kSlack);
    data = reinterpret_cast<void*>((reinterpret_cast<uintptr_t>(storage.get()) + kSlack) & ~kSlack);
  }
};

// Makes a C call with the workspace that `query` asks for.
template <class Query, class Function, class Args>
void run(at::Device device, Query query, Function function, const Args& args) {
  tenon_exec exec = exec_for(device);
  detail::call(query, &exec, &args, &exec.workspace_bytes);
  const Scratch workspace(device, exec.workspace_bytes);
  exec.workspace = workspace.data;
  detail::call(function, &exec, &args);
}

inline at::Tensor or_absent(const c10::optional<at::Tensor>& tensor) { return tensor.value_or(at::Tensor()); }

inline Activation activation_named(c10::string_view name) {
  constexpr const char* kNames[] = {"none", "relu", "leaky_relu", "selu", "silu"};
  for (int32_t value = 0; value < 5; ++value) {
    if (name == kNames[value]) return static_cast<Activation>(value);
  }
  TORCH_CHECK(false, "activation is '", name, "'; it must be none, relu, leaky_relu, selu or silu");
}

}  // namespace detail
}  // namespace tenon::ops
