// The few CUDA driver calls that the C++ layer makes itself, so that its users need no CUDA toolkit.
#pragma once

#include <dlfcn.h>

#include <atomic>
#include <tenon/error.hpp>

namespace tenon::detail {

// Null without a working driver.
inline void* driver_library() {
  static void* const library = []() -> void* {
    void* opened = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    void* init = opened ? dlsym(opened, "cuInit") : nullptr;
    return init && reinterpret_cast<int (*)(unsigned)>(init)(0) == 0 ? opened : nullptr;
  }();
  return library;
}

inline void* driver_symbol(const char* name) {
  void* symbol = driver_library() ? dlsym(driver_library(), name) : nullptr;
  if (!symbol)
    throw Error(TENON_ERROR_CUDA_UNAVAILABLE, "no GPU with a working NVIDIA driver for CUDA 12 or later; use the CPU");
  return symbol;
}

inline tenon_status status_of_driver_code(int code) {
  constexpr int kOutOfMemory = 2, kBadDevice = 101, kIllegalAddress = 700, kTimeout = 702, kAssert = 710;
  constexpr int kFirstKernelFault = 714, kLastKernelFault = 719;
  if (code == kOutOfMemory) return TENON_ERROR_OUT_OF_MEMORY;
  if (code == kBadDevice) return TENON_ERROR_INVALID_ARGUMENT;
  const bool fault = code == kIllegalAddress || code == kTimeout || code == kAssert ||
                     (code >= kFirstKernelFault && code <= kLastKernelFault);
  return fault ? TENON_ERROR_CUDA_CONTEXT_RUINED : TENON_ERROR_CUDA;
}

template <class... Arguments>
void call_driver(const char* name, void* symbol, Arguments... arguments) {
  const int code = reinterpret_cast<int (*)(Arguments...)>(symbol)(arguments...);
  if (code == 0) return;
  const char* text = nullptr;
  reinterpret_cast<int (*)(int, const char**)>(driver_symbol("cuGetErrorString"))(code, &text);
  const std::string message =
      std::string(name) + " failed with CUDA error " + std::to_string(code) + ", " + (text ? text : "unknown");
  const tenon_status status = status_of_driver_code(code);
  const bool ruined = status == TENON_ERROR_CUDA_CONTEXT_RUINED;
  throw Error(
      status,
      message + (ruined ? "; the CUDA context was ruined by a fault in earlier work, so restart the process" : ""),
      code);
}

// Every handle and device address is passed as void*, and each argument must have its parameter's size.
#define TENON_DRIVER(name, ...)                                        \
  do {                                                                 \
    static void* const symbol = ::tenon::detail::driver_symbol(#name); \
    ::tenon::detail::call_driver(#name, symbol, __VA_ARGS__);          \
  } while (false)

// For clean-up, which may run after the driver has shut down.
template <class Work>
void ignoring_errors(Work work) noexcept {
  try {
    work();
  } catch (...) {
  }
}

// The thread's own context if that is on the GPU, else the GPU's primary context, which is never released.
inline void* context_on(int ordinal) {
  void* context = nullptr;
  int device = 0, current = -1;
  TENON_DRIVER(cuDeviceGet, &device, ordinal);
  TENON_DRIVER(cuCtxGetCurrent, &context);
  if (context) TENON_DRIVER(cuCtxGetDevice, &current);
  if (current == device) return context;
  unsigned flags = 0;
  int was_active = 0;
  TENON_DRIVER(cuDevicePrimaryCtxGetState, device, &flags, &was_active);
  TENON_DRIVER(cuDevicePrimaryCtxRetain, &context, device);
  // One reference is enough, however many threads come and go.
  static std::atomic<uint64_t> retained{0};
  const uint64_t bit = ordinal < 64 ? uint64_t{1} << ordinal : 0;
  if ((retained.fetch_or(bit) & bit) && was_active) TENON_DRIVER(cuDevicePrimaryCtxRelease_v2, device);
  return context;
}

class CurrentContext {
 public:
  explicit CurrentContext(void* context) { TENON_DRIVER(cuCtxPushCurrent_v2, context); }
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
  ~CurrentContext() {
    void* popped = nullptr;
    ignoring_errors([&] { TENON_DRIVER(cuCtxPopCurrent_v2, &popped); });
  }
};

// Allows allocation while a graph is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { exchange(); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() {
    ignoring_errors([this] { exchange(); });
  }

 private:
  void exchange() { TENON_DRIVER(cuThreadExchangeStreamCaptureMode, &mode_); }
  int mode_ = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED
};

}  // namespace tenon::detail
