// The CUDA driver or its stand-in, for tests that look behind Tenon's back.
#pragma once

#include <dlfcn.h>

inline void* driver_symbol(const char* name) { return dlsym(dlopen("libcuda.so.1", RTLD_NOW), name); }

// Every handle and device address is passed as void*, and each argument must have its parameter's size.
template <class... Arguments>
int driver(const char* name, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(driver_symbol(name))(arguments...);
}

inline void enter_primary_context() {
  void* context = nullptr;
  driver("cuDevicePrimaryCtxRetain", &context, 0);
  driver("cuCtxSetCurrent", context);
}
