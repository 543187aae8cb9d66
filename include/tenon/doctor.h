// Generated from the Rust sources by `make headers`. The conventions are in docs/c-abi.md.

#ifndef TENON_DOCTOR_H
#define TENON_DOCTOR_H

#include <tenon/common.h>

// The report is JSON rather than text.
#define TENON_DOCTOR_JSON 1

// Leaves out the self-tests, which make a context on every GPU, allocate and wait.
#define TENON_DOCTOR_NO_SELF_TEST 2

// For `tenon_doctor_report`.
typedef struct tenon_doctor_args {
  // `sizeof(tenon_doctor_args)`.
  size_t struct_size;
  // Called once, with the whole report as a C string that lasts until it returns.
  void (*receive)(void *context, const char *report);
  void *context;
  // `TENON_DOCTOR_*` bits.
  uint64_t flags;
} tenon_doctor_args;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Describes the driver, the GPUs and the CUDA libraries of this process, and counts the problems with them. A machine
// without a GPU has none. The status says only whether the report could be made.
tenon_status tenon_doctor_report(const struct tenon_doctor_args *args, int32_t *problems, tenon_error *error);

// The library's version, such as "0.1.0". The string is static.
const char *tenon_doctor_version(void);

// The version, the CUDA release and the GPU architectures of this build. The string is static.
const char *tenon_doctor_build_info(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TENON_DOCTOR_H */
