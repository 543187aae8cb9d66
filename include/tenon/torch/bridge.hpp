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

#include <cstring>
#include <tenon/epilogue.hpp>

#define TENON_TORCH_AT_LEAST(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= (minor))

namespace tenon::ops {

// What a layer does to its sums before it stores them.
using Epilogue = BasicEpilogue<at::Tensor>;

// The status of an exception from the adapter, or from libtorch beneath it. Others give TENON_ERROR_INTERNAL.
inline tenon_status status_of(const std::exception& error) {
  if (const auto* own = dynamic_cast<const Status*>(&error)) return own->status();
  const bool no_memory = dynamic_cast<const c10::OutOfMemoryError*>(&error) ||
                         dynamic_cast<const std::bad_alloc*>(&error) ||
                         std::strstr(error.what(), "DefaultCPUAllocator");
  return no_memory ? TENON_ERROR_OUT_OF_MEMORY : TENON_ERROR_INTERNAL;
}

namespace detail {

using tenon::detail::Argument;
using tenon::detail::sized;

template <class TorchError>
struct WithStatus : TorchError, Status {
  WithStatus(const std::string& message, Status cause) : TorchError(message, {}), Status(cause) {}
};

[[noreturn]] inline void fail(Status cause, const std::string& message) {
  if (cause.status() == TENON_ERROR_OUT_OF_MEMORY) throw WithStatus<c10::OutOfMemoryError>(message, cause);
  throw WithStatus<c10::Error>(message, cause);
}

#define TENON_CHECK_WITH(status, condition, ...) \
  ((condition) ? void() : ::tenon::ops::detail::fail(::tenon::Status(status), c10::str(__VA_ARGS__)))
#define TENON_REQUIRE(...) TENON_CHECK_WITH(TENON_ERROR_INVALID_ARGUMENT, __VA_ARGS__)
#define TENON_SUPPORTED(...) TENON_CHECK_WITH(TENON_ERROR_UNSUPPORTED, __VA_ARGS__)

// In the order of DType.
inline constexpr at::ScalarType kScalarTypes[] = {at::kFloat, at::kHalf, at::kBFloat16, at::kDouble,
                                                  at::kByte,  at::kInt,  at::kLong};

inline at::ScalarType scalar_type_of(DType dtype) { return kScalarTypes[static_cast<int>(dtype)]; }

inline DType dtype_of(const char* name, at::ScalarType type) {
  const auto* found = std::find(std::begin(kScalarTypes), std::end(kScalarTypes), type);
  TENON_SUPPORTED(found != std::end(kScalarTypes), name, " has the type ", type, ", which Tenon does not take");
  return static_cast<DType>(found - kScalarTypes);
}

inline tenon_device device_of(at::Device device) {
  return (device.is_cuda() ? Device::cuda(device.index()) : Device::cpu()).raw();
}

inline at::Device device_of(tenon_device device) {
  return device.device_type == TENON_DEVICE_CUDA ? at::Device(at::kCUDA, static_cast<at::DeviceIndex>(device.device_id))
                                                 : at::kCPU;
}

// Borrows the tensor's shape and strides.
inline Argument describe(const char* name, const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  TENON_SUPPORTED(tensor.is_cuda() || tensor.is_cpu(), name, " is on ", tensor.device(),
                  "; Tenon runs on the CPU and CUDA");
  TENON_SUPPORTED(tensor.layout() == at::kStrided && !tensor.is_neg(), name, " must be a plain strided tensor");
  return tenon_tensor{tensor.data_ptr(),
                      device_of(tensor.device()),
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
    TENON_CHECK_WITH(TENON_ERROR_CUDA_UNAVAILABLE, symbol,
                     "Tenon cannot find libtorch's CUDA stream: libc10_cuda.so is not loaded");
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

// libtorch's, for the current device. Going through the dispatcher instead shows in a small layer's time.
inline c10::Allocator* allocator_of(at::Device device) {
  return device.is_cuda() ? at::detail::getCUDAHooks().getCUDADeviceAllocator() : c10::GetCPUAllocator();
}

// Lends that to the libraries. It allocates for the current stream, which is the call's.
inline tenon_status allocate(void*, tenon_device raw, void*, size_t bytes, tenon_memory* memory,
                             tenon_error* error) noexcept {
  try {
    constexpr uintptr_t kSlack = TENON_WORKSPACE_ALIGNMENT - 1;
    const c10::DeviceGuard on_device(device_of(raw));
    auto* owner = new c10::DataPtr(allocator_of(device_of(raw))->allocate(bytes + kSlack));
    *memory = {reinterpret_cast<void*>((reinterpret_cast<uintptr_t>(owner->get()) + kSlack) & ~kSlack), owner,
               [](void* own) { delete static_cast<c10::DataPtr*>(own); }};
    return TENON_OK;
  } catch (const std::exception& failure) {
    const auto* own = dynamic_cast<const c10::Error*>(&failure);
    std::snprintf(error->message, sizeof error->message, "%s", own ? own->what_without_backtrace() : failure.what());
    return status_of(failure) == TENON_ERROR_OUT_OF_MEMORY ? TENON_ERROR_OUT_OF_MEMORY : TENON_ERROR_CUDA;
  }
}

inline tenon_exec exec_for(at::Device device) {
  static constexpr tenon_allocator kAllocator{sizeof(tenon_allocator), allocate, nullptr};
  auto exec = sized<tenon_exec>();
  exec.allocator = &kAllocator;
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

template <class Function, class Args>
void run(at::Device device, Function function, const Args& args) {
  const tenon_exec exec = exec_for(device);
  tenon_error error;
  if (function(&exec, &args, &error) != TENON_OK) fail(Status(error.status, error.driver_code), error.message);
}

// Of the type and on the device of `like`, which `describe` has accepted.
inline at::Tensor empty_beside(const at::Tensor& like, at::IntArrayRef sizes, at::MemoryFormat format) {
  const c10::DeviceGuard on_device(like.device());
  const c10::DispatchKeySet keys(like.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  return at::detail::empty_generic(sizes, allocator_of(like.device()), keys, like.scalar_type(), format);
}

inline at::Tensor or_absent(const c10::optional<at::Tensor>& tensor) { return tensor.value_or(at::Tensor()); }

inline Activation activation_named(c10::string_view name) {
  constexpr const char* kNames[] = {"none", "relu", "leaky_relu", "selu", "silu"};
  for (int32_t value = 0; value < 5; ++value) {
    if (name == kNames[value]) return static_cast<Activation>(value);
  }
  fail(Status(TENON_ERROR_INVALID_ARGUMENT),
       c10::str("activation is '", name, "'; it must be none, relu, leaky_relu, selu or silu"));
}

}  // namespace detail
}  // namespace tenon::ops
