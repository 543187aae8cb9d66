// The exception of the C++ layer.
#pragma once

#include <tenon/common.h>

#include <stdexcept>
#include <string>

namespace tenon {

// What every exception of Tenon's carries, with libtorch too.
class Status {
 public:
  explicit Status(tenon_status status, int driver_code = 0) : status_(status), driver_code_(driver_code) {}

  // A TENON_ERROR_* value.
  tenon_status status() const noexcept { return status_; }
  // The CUDA driver's own code, or 0.
  int driver_code() const noexcept { return driver_code_; }

 private:
  tenon_status status_;
  int driver_code_;
};

// What a failed call throws, with the C ABI's status and message.
class Error : public std::runtime_error, public Status {
 public:
  Error(tenon_status status, const std::string& message, int driver_code = 0)
      : std::runtime_error(message), Status(status, driver_code) {}
};

// Calls a function of the C ABI, without its last argument, and throws its error.
template <class Function, class... Arguments>
void call(Function function, Arguments... arguments) {
  tenon_error error;
  if (function(arguments..., &error) != TENON_OK) throw Error(error.status, error.message, error.driver_code);
}

namespace detail {

// An argument struct with every field at its default.
template <class Struct>
Struct sized() {
  Struct value{};
  value.struct_size = sizeof value;
  return value;
}

[[noreturn]] inline void refuse(const std::string& message) { throw Error(TENON_ERROR_INVALID_ARGUMENT, message); }

}  // namespace detail
}  // namespace tenon
