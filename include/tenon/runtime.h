// Generated from the Rust sources by `make headers`. The conventions are in docs/c-abi.md.

#ifndef TENON_RUNTIME_H
#define TENON_RUNTIME_H

#include <tenon/common.h>

// The context runs on `stream` instead of making its own.
#define TENON_RUNTIME_USE_STREAM 1

// The call returns when the copy, and all work before it, is done. It cannot be captured.
#define TENON_RUNTIME_COPY_WAIT 1

// A device, a stream, and a pool whose memory is reused in that stream's order.
typedef struct tenon_runtime_context tenon_runtime_context;

// GPU work that can be queued again and again.
typedef struct tenon_runtime_graph tenon_runtime_graph;

typedef struct tenon_runtime_context_args {
  // `sizeof(tenon_runtime_context_args)`.
  size_t struct_size;
  tenon_device device;
  // A `cudaStream_t` or `CUstream` that outlives the context and its graphs. Null is the legacy default stream.
  void *stream;
  // `TENON_RUNTIME_USE_STREAM`, or 0.
  uint64_t flags;
} tenon_runtime_context_args;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Makes a context. On a GPU it lives in the stream's CUDA context, else the thread's, else the primary one.
tenon_status tenon_runtime_context_create(const struct tenon_runtime_context_args *args,
                                          struct tenon_runtime_context **context,
                                          tenon_error *error);

// Its memory and its graphs stay valid until they too are let go. Null is ignored.
void tenon_runtime_context_destroy(struct tenon_runtime_context *context);

// Sets the `stream` and the `allocator` of `exec`, so that calls run in this context for as long as it lives.
tenon_status tenon_runtime_context_lend(const struct tenon_runtime_context *context,
                                        tenon_exec *exec,
                                        tenon_error *error);

// Memory on the context's device. What is allocated during a capture belongs to that graph, whose replays write it.
tenon_status tenon_runtime_allocate(const struct tenon_runtime_context *context,
                                    size_t bytes,
                                    tenon_memory *memory,
                                    tenon_error *error);

// Frees the memory that is kept for reuse.
tenon_status tenon_runtime_trim(const struct tenon_runtime_context *context, tenon_error *error);

// Copies in the stream's order, between any of the host and the context's device. `flags` is
// `TENON_RUNTIME_COPY_WAIT` or 0.
tenon_status tenon_runtime_copy(const struct tenon_runtime_context *context,
                                void *target,
                                const void *source,
                                size_t bytes,
                                uint64_t flags,
                                tenon_error *error);

// Waits for the work queued so far.
tenon_status tenon_runtime_synchronize(const struct tenon_runtime_context *context, tenon_error *error);

// From now on, the work that this thread queues in the context is recorded instead of run.
tenon_status tenon_runtime_capture_begin(const struct tenon_runtime_context *context, tenon_error *error);

// Ends the capture, even if it fails. With a null `graph`, what was recorded is dropped.
tenon_status tenon_runtime_capture_end(const struct tenon_runtime_context *context,
                                       struct tenon_runtime_graph **graph,
                                       tenon_error *error);

// Queues the work on its context's stream. Memory that it uses, but did not allocate, must still be alive.
tenon_status tenon_runtime_graph_replay(const struct tenon_runtime_graph *graph, tenon_error *error);

// Null is ignored.
void tenon_runtime_graph_destroy(struct tenon_runtime_graph *graph);

// The library's version, such as "0.1.0". The string is static.
const char *tenon_runtime_version(void);

// How many GPUs the process can use: 0 without a working driver, or in a build without nvcc.
int32_t tenon_runtime_device_count(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TENON_RUNTIME_H */
