// The few CUDA driver calls that the C++ layer makes itself, so that its users need no CUDA toolkit.
#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <optional>
#include <tenon/error.hpp>

namespace tenon::detail {

// What a failed driver call means, in the words of the libraries' own errors.
inline Error driver_error(void* library, const std::string& name, int code) {
  const char* text = nullptr;
  if (void* describe = dlsym(library, "cuGetErrorString"))
    reinterpret_cast<int (*)(int, const char**)>(describe)(code, &text);
  const std::string failure =
      name + " failed with CUDA error " + std::to_string(code) + ", " + (text ? text : "unknown");
  const auto error = [&](tenon_status status, const std::string& advice) {
    return Error(status, advice + " (" + failure + ")", code);
  };
  const auto unavailable = [&](const char* advice) { return error(TENON_ERROR_CUDA_UNAVAILABLE, advice); };
  const auto is = [code](std::initializer_list<int> codes) { return std::count(codes.begin(), codes.end(), code) > 0; };
  if (is({214, 220, 700, 702, 710, 714, 715, 716, 717, 718, 719})) {
    return error(TENON_ERROR_CUDA_CONTEXT_RUINED,
                 "the CUDA context was ruined by a fault in earlier work, not by this call; restart the process");
  }
  if (is({2})) return error(TENON_ERROR_OUT_OF_MEMORY, "the GPU is out of memory; free some and retry");
  if (is({3})) return unavailable("the CUDA driver is not initialised; it cannot be used in a forked child");
  if (is({4})) return unavailable("the CUDA driver has shut down because the process is exiting");
  if (is({34}))
    return unavailable("libcuda.so.1 is a toolkit's stub, not the driver; take the stubs folder off the library path");
  if (is({46, 100}))
    return unavailable("no GPU is available; check CUDA_VISIBLE_DEVICES and the container's GPU access");
  if (is({802, 803, 804})) {
    return unavailable(
        "libcuda.so.1 does not match the kernel's NVIDIA driver, or that is not ready; reboot or reinstall it");
  }
  if (name == "cuInit") return unavailable("the CUDA driver does not start; check that nvidia-smi works");
  return Error(is({101}) ? TENON_ERROR_INVALID_ARGUMENT : TENON_ERROR_CUDA, failure, code);
}

struct Driver {
  void* library;
  // Why it cannot be used.
  std::optional<Error> failure;
};

inline const Driver& loaded_driver() {
  // Never destroyed, since other threads may call while the process exits.
  static const Driver* const driver = [] {
    void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    void* init = library ? dlsym(library, "cuInit") : nullptr;
    if (!init) {
      const char* why = dlerror();
      return new Driver{nullptr, Error(TENON_ERROR_CUDA_UNAVAILABLE, "no NVIDIA driver; install one or use the CPU (" +
                                                                         std::string(why ? why : "no cuInit") + ")")};
    }
    const int code = reinterpret_cast<int (*)(unsigned)>(init)(0);
    return code == 0 ? new Driver{library, {}} : new Driver{nullptr, driver_error(library, "cuInit", code)};
  }();
  return *driver;
}

// Null without a working driver.
inline void* driver_library() { return loaded_driver().library; }

inline void* driver_symbol(const char* name) {
  if (!driver_library()) throw *loaded_driver().failure;
  if (void* symbol = dlsym(driver_library(), name)) return symbol;
  throw Error(TENON_ERROR_CUDA_UNAVAILABLE, "the NVIDIA driver is too old: it lacks " + std::string(name));
}

template <class... Arguments>
void call_driver(const char* name, void* symbol, Arguments... arguments) {
  const int code = reinterpret_cast<int (*)(Arguments...)>(symbol)(arguments...);
  if (code != 0) throw driver_error(driver_library(), name, code);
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
