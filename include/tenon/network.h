// Generated from the Rust sources by `make headers`. The conventions are in docs/c-abi.md.

#ifndef TENON_NETWORK_H
#define TENON_NETWORK_H

#include <tenon/common.h>

// A frame that outgrows the capacities returns `TENON_ERROR_CAPACITY_EXCEEDED`, instead of growing them and running
// again. They come from the earlier frames with the same batch size and kind of input.
#define TENON_NETWORK_FIXED_CAPACITIES 1

// A loaded network with its weights on one device. Any number of threads and streams may run it at once.
typedef struct tenon_network tenon_network;

// The outputs of one frame, in memory from that call's allocator.
typedef struct tenon_network_results tenon_network_results;

typedef struct tenon_network_load_args {
  // `sizeof(tenon_network_load_args)`.
  size_t struct_size;
  // Of an ONNX file from `tenon.export` or from NVIDIA's exporter.
  const char *path;
  // In the place of `path`: the file's bytes, as uint8 [size] on the CPU.
  const tenon_tensor *file;
  tenon_device device;
  // float32, float16 or bfloat16. All zeros means the file's.
  tenon_dtype dtype;
  // Must be 0.
  int32_t reserved;
  // Capacities are this many times the largest counts seen. 0 means 1.25.
  double margin;
  // Written.
  struct tenon_network **network;
} tenon_network_load_args;

// Its strings live as long as the network.
typedef struct tenon_network_info {
  // `sizeof(tenon_network_info)`, set by the caller.
  size_t struct_size;
  tenon_dtype dtype;
  // 1 if the file stores a voxeliser, and else 0.
  int32_t takes_points;
  // The columns of the points or the features.
  int64_t channels;
  // The indices have one more column.
  int64_t dimensions;
  int64_t output_count;
  // One after another, each with its NUL.
  const char *output_names;
  // Where running it departs from the file, a line for each; usually empty.
  const char *notes;
  // The memory that it holds for warmed-up frames that are not running, beside weights and inputs.
  size_t arena_bytes;
} tenon_network_info;

// Give either `points` or `features` and `indices`, on the network's device.
typedef struct tenon_network_run_args {
  // `sizeof(tenon_network_run_args)`.
  size_t struct_size;
  const struct tenon_network *network;
  // [N, channels], of any float type, if the file stores a voxeliser.
  const tenon_tensor *points;
  // int32 [batch_size + 1] on the CPU, from 0 up: sample b is the points from entry b up to entry b + 1. Null means one
  // sample.
  const tenon_tensor *batch_offsets;
  // [N, channels], of any float type.
  const tenon_tensor *features;
  // Contiguous int32 [N, 1 + dimensions], batch index first.
  const tenon_tensor *indices;
  // At most 2^16. 0 means one more than the largest batch index, which on a GPU costs a copy to the host.
  int64_t batch_size;
  // `TENON_NETWORK_FIXED_CAPACITIES`, or 0.
  uint64_t flags;
  // Written.
  struct tenon_network_results **results;
} tenon_network_run_args;

typedef struct tenon_network_results_get_args {
  // `sizeof(tenon_network_results_get_args)`.
  size_t struct_size;
  const struct tenon_network_results *results;
  // Which output.
  int64_t index;
  // Written: contiguous features, or a dense tensor with the batch first.
  tenon_array **values;
  // Optional, written: a sparse output's int32 [rows, 1 + dimensions], and else null.
  tenon_array **indices;
  // Optional, written: the four entries of a sparse output's `spatial_shape`.
  int64_t *spatial_shape;
  // Optional, written.
  int64_t *batch_size;
} tenon_network_results_get_args;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The library's version, such as "0.1.0". The string is static.
const char *tenon_network_version(void);

// The version, the CUDA release and the GPU architectures of this build. The string is static.
const char *tenon_network_build_info(void);

// Loads every kernel on `device` now rather than at its first use. Optional; it may wait for the GPU.
tenon_status tenon_network_prepare(const tenon_exec *exec, tenon_device device, tenon_error *error);

// Checks a tiny network on `device` against a known answer. It waits.
tenon_status tenon_network_self_test(const tenon_exec *exec, tenon_device device, tenon_error *error);

// Reads a file, and puts its weights on the device. It waits, and takes no memory from `exec`.
tenon_status tenon_network_load(const tenon_exec *exec, const struct tenon_network_load_args *args, tenon_error *error);

// Fills `info`.
tenon_status tenon_network_describe(const struct tenon_network *network,
                                    struct tenon_network_info *info,
                                    tenon_error *error);

// Its results live on. Null is ignored.
void tenon_network_destroy(struct tenon_network *network);

// Runs one frame on `exec`'s stream, and waits until it is known to be right. It needs an allocator.
tenon_status tenon_network_run(const tenon_exec *exec, const struct tenon_network_run_args *args, tenon_error *error);

// Hands out one output. It is ready in the order of the stream that ran the frame.
tenon_status tenon_network_results_get(const tenon_exec *exec,
                                       const struct tenon_network_results_get_args *args,
                                       tenon_error *error);

// The arrays that it has handed out live on. Null is ignored.
void tenon_network_results_destroy(struct tenon_network_results *results);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TENON_NETWORK_H */
