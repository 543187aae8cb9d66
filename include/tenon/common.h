// Generated from the Rust sources by `make headers`. The conventions are in docs/c-abi.md.

#ifndef TENON_COMMON_H
#define TENON_COMMON_H

#include <stddef.h>
#include <stdint.h>

// Host memory.
#define TENON_DEVICE_CPU 1

// Memory of the GPU `device_id`.
#define TENON_DEVICE_CUDA 2

// Page-locked host memory, which Tenon treats as CPU memory.
#define TENON_DEVICE_CUDA_HOST 3

// Managed memory, which Tenon treats as memory of the GPU `device_id`.
#define TENON_DEVICE_CUDA_MANAGED 13

// Signed integers.
#define TENON_DTYPE_INT 0

// Unsigned integers.
#define TENON_DTYPE_UINT 1

// IEEE 754 floats.
#define TENON_DTYPE_FLOAT 2

// The upper 16 bits of a float32.
#define TENON_DTYPE_BFLOAT 4

// Lets float32 products round their operands to TF32 on a GPU.
#define TENON_FLAG_ALLOW_TF32 1

// Gives the same bits on every run, and therefore never uses cuBLAS.
#define TENON_FLAG_DETERMINISTIC 2

// Lets Tenon open cuBLAS when the process has none. Leave it off if libtorch may be loaded later.
#define TENON_FLAG_LOAD_CUBLAS 4

// Never uses cuBLAS.
#define TENON_FLAG_NO_CUBLAS 8

// The alignment of a workspace, in bytes.
#define TENON_WORKSPACE_ALIGNMENT 256

// x
#define TENON_ACTIVATION_NONE 0

// max(x, 0)
#define TENON_ACTIVATION_RELU 1

// x, times `negative_slope` below 0.
#define TENON_ACTIVATION_LEAKY_RELU 2

// The scaled exponential unit, with PyTorch's constants.
#define TENON_ACTIVATION_SELU 3

// x * sigmoid(x)
#define TENON_ACTIVATION_SILU 4

// The result of every call: `TENON_OK` or one of the `TENON_ERROR_*` values.
typedef int32_t tenon_status;

// Where a call explains its status. It is 1 KiB in every version.
typedef struct tenon_error {
  tenon_status status;
  // The CUDA driver's own code, or 0.
  int32_t driver_code;
  // NUL-terminated UTF-8; empty after a success.
  char message[1016];
} tenon_error;

// Laid out like DLPack's `DLDevice`.
typedef struct tenon_device {
  // A `TENON_DEVICE_*` value.
  int32_t device_type;
  int32_t device_id;
} tenon_device;

// Laid out like DLPack's `DLDataType`: float32 is `{TENON_DTYPE_FLOAT, 32, 1}`.
typedef struct tenon_dtype {
  // A `TENON_DTYPE_*` value.
  uint8_t code;
  uint8_t bits;
  // Always 1.
  uint16_t lanes;
} tenon_dtype;

// A view of memory that the caller owns, laid out like DLPack's `DLTensor`.
typedef struct tenon_tensor {
  // May be null in an empty tensor and in a workspace query.
  void *data;
  struct tenon_device device;
  int32_t ndim;
  struct tenon_dtype dtype;
  const int64_t *shape;
  // In elements. Null means row-major without gaps.
  const int64_t *strides;
  // The first element is this many bytes past `data`.
  uint64_t byte_offset;
} tenon_tensor;

// One piece of CPU work. It never throws.
typedef void (*tenon_task)(void *task_context, int64_t index);

// Calls `task(task_context, i)` once for each `i` below `count`, in any order and on any threads,
// and returns when all have finished. It must not throw.
typedef void (*tenon_parallel_for)(void *context, int64_t count, tenon_task task, void *task_context);

// Memory that an allocator has handed out.
typedef struct tenon_memory {
  // Aligned to `TENON_WORKSPACE_ALIGNMENT`.
  void *data;
  void *owner;
  // Call it once with `owner`, from any thread. Work that is already queued on the memory's stream may still use it.
  void (*release)(void *owner);
} tenon_memory;

// Where a call takes the memory that it is not given. `<tenon/runtime.h>` has one, and a framework can lend its own.
typedef struct tenon_allocator {
  // `sizeof(tenon_allocator)`.
  size_t struct_size;
  // Fills `memory` with at least `bytes`, which is never 0, for use in the order of `stream`; or fills `error` and
  // returns its status. It must not throw. The memory may outlive the allocator.
  tenon_status (*allocate)(void *context,
                           struct tenon_device device,
                           void *stream,
                           size_t bytes,
                           struct tenon_memory *memory,
                           struct tenon_error *error);
  void *context;
} tenon_allocator;

// A tensor that Tenon has allocated, laid out like DLPack's `DLManagedTensor`. It outlives the handle that it came
// from, and must not be written while that lives.
typedef struct tenon_array {
  // Its `strides` are never null.
  struct tenon_tensor tensor;
  // Private.
  void *owner;
  // Call it once with the array, from any thread.
  void (*release)(struct tenon_array *array);
} tenon_array;

// How one call runs. Zero is the default for every field after `struct_size`.
typedef struct tenon_exec {
  // `sizeof(tenon_exec)`.
  size_t struct_size;
  // The `cudaStream_t` or `CUstream` for GPU work. Null is the legacy default stream.
  void *stream;
  // Scratch memory on the tensors' device, aligned to `TENON_WORKSPACE_ALIGNMENT`.
  void *workspace;
  size_t workspace_bytes;
  // Runs CPU work on the caller's threads instead of Tenon's own.
  tenon_parallel_for parallel_for;
  void *parallel_for_context;
  // The most CPU threads to use; 0 means one for each available core.
  int32_t threads;
  // `TENON_FLAG_*` bits.
  uint32_t flags;
  // Optional. With it, a call whose `workspace` is null allocates its own. Calls that make handles need it.
  const struct tenon_allocator *allocator;
} tenon_exec;

// How a convolution finishes: `activation(scale * sum + bias + residual)`. Every part is optional.
typedef struct tenon_epilogue {
  // `sizeof(tenon_epilogue)`.
  size_t struct_size;
  // One value for each output channel, of the output's type, or float32 beside a half type.
  const struct tenon_tensor *scale;
  // Shaped and typed like `scale`.
  const struct tenon_tensor *bias;
  // Of the output's shape and type. It may be the output itself.
  const struct tenon_tensor *residual;
  // The slope of `TENON_ACTIVATION_LEAKY_RELU` below zero.
  double negative_slope;
  // A `TENON_ACTIVATION_*` value.
  int32_t activation;
  // Must be 0.
  int32_t reserved;
} tenon_epilogue;

// The call worked.
#define TENON_OK 0

// An argument breaks a rule. Nothing was written, unless the fault is in the data, such as a duplicated coordinate.
#define TENON_ERROR_INVALID_ARGUMENT 1

// The arguments make sense, but this version cannot run them. Nothing was written.
#define TENON_ERROR_UNSUPPORTED 2

// The workspace is smaller than the matching `_workspace` call asks for. Nothing was written.
#define TENON_ERROR_WORKSPACE_TOO_SMALL 3

// Host or device memory ran out. The call can be retried.
#define TENON_ERROR_OUT_OF_MEMORY 4

// There is no usable driver, GPU or kernel image. CPU calls still work.
#define TENON_ERROR_CUDA_UNAVAILABLE 5

// A CUDA call failed; `driver_code` holds its `CUresult`.
#define TENON_ERROR_CUDA 6

// Earlier work faulted and left the CUDA context unusable.
#define TENON_ERROR_CUDA_CONTEXT_RUINED 7

// A fault in Tenon itself.
#define TENON_ERROR_INTERNAL 8

// A result has more rows than the caller made room for. The message says how many.
#define TENON_ERROR_CAPACITY_EXCEEDED 9

#endif  /* TENON_COMMON_H */
