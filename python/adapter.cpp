// The shared library behind the Python package: the libtorch adapter, and a way to register it.
#include <tenon/torch.hpp>

#define TENON_EXPORT extern "C" __attribute__((visibility("default")))

TENON_EXPORT const char* tenon_python_torch_version() { return TORCH_VERSION; }

// Returns null, or what went wrong.
TENON_EXPORT const char* tenon_python_register() {
  try {
    tenon::register_ops();
    return nullptr;
  } catch (const std::exception& error) {
    static const std::string message = error.what();
    return message.c_str();
  }
}
