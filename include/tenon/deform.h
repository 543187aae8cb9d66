// Generated from the Rust sources by `make headers`. The conventions are in docs/c-abi.md.

#ifndef TENON_DEFORM_H
#define TENON_DEFORM_H

#include <tenon/common.h>

// A 2-D deformable convolution, with torchvision's conventions. Pairs are (height, width).
//
// Shapes are given in NCHW order whatever the layout; the strides say how a tensor is stored. K is kh * kw.
typedef struct tenon_deform_conv2d_args {
  // `sizeof(tenon_deform_conv2d_args)`.
  size_t struct_size;
  // [N, C, H, W], of a float type.
  const tenon_tensor *input;
  // [Co, C / groups, kh, kw], of the input's type.
  const tenon_tensor *weight;
  // [N, 2 * offset_groups * K, Ho, Wo]: a (row, column) shift in pixels for each offset group and tap.
  // Of the input's type, or float32 beside a half type.
  const tenon_tensor *offset;
  // [N, offset_groups * K, Ho, Wo], of the input's type, or float32 beside a half type.
  // Null, or a placeholder of shape [N, 0] or [N, 1], means no mask.
  const tenon_tensor *mask;
  // [N, Co, Ho, Wo], of the input's type, where
  // Ho = (H + pad_begin + pad_end - dilation * (kh - 1) - 1) / stride + 1.
  const tenon_tensor *output;
  // The bias and the rest of the epilogue, or null.
  const tenon_epilogue *epilogue;
  // At least 1.
  int64_t stride[2];
  // Zeros above and to the left.
  int64_t pad_begin[2];
  // Zeros below and to the right.
  int64_t pad_end[2];
  // At least 1.
  int64_t dilation[2];
  // Weight groups, at least 1.
  int64_t groups;
  // At least 1.
  int64_t offset_groups;
} tenon_deform_conv2d_args;

// The gradients of a deformable convolution and its bias. Each is optional and is overwritten. It has the shape and
// type of what it is the gradient of, and any strides.
//
// At a whole-number position the offset's gradient is the forward difference, with zeros outside the image.
typedef struct tenon_deform_conv2d_backward_args {
  // `sizeof(tenon_deform_conv2d_backward_args)`.
  size_t struct_size;
  // The forward call's arguments. Its `output` and `epilogue` are ignored.
  const struct tenon_deform_conv2d_args *forward;
  // [N, Co, Ho, Wo], of the input's type: the gradient of the sum, before any scale or activation.
  const tenon_tensor *grad_output;
  // On a GPU its last bits vary from run to run, unless `TENON_FLAG_DETERMINISTIC` is set.
  const tenon_tensor *grad_input;
  // May be float32 beside a half type.
  const tenon_tensor *grad_weight;
  const tenon_tensor *grad_offset;
  // Only with a mask.
  const tenon_tensor *grad_mask;
  // [Co], of the input's type, or float32 beside a half type.
  const tenon_tensor *grad_bias;
} tenon_deform_conv2d_backward_args;

// Reads a feature map at points, or in a patch around each. The map is surrounded by zeros.
typedef struct tenon_deform_sample_args {
  // `sizeof(tenon_deform_sample_args)`.
  size_t struct_size;
  // [N, C, H, W], of a float type.
  const tenon_tensor *input;
  // [N, P, 2]: (x, y) in pixels, with the centre of the top left pixel at (0, 0). int32 or int64 points read single
  // pixels. Those of the input's type, or float32 beside a half type, read bilinearly, and NaN gives NaN.
  const tenon_tensor *points;
  // Of the input's type: [N, P, C], or [N, P, C, kh, kw] for patches. A patch starts (kh - 1) / 2 rows above its
  // point and (kw - 1) / 2 columns to its left, rounded down.
  const tenon_tensor *output;
} tenon_deform_sample_args;

// The gradients of sampling. Each is optional and is overwritten.
typedef struct tenon_deform_sample_backward_args {
  // `sizeof(tenon_deform_sample_backward_args)`.
  size_t struct_size;
  // The forward call's arguments. Its `output` is ignored.
  const struct tenon_deform_sample_args *forward;
  // Like the forward call's output.
  const tenon_tensor *grad_output;
  // On a GPU its last bits vary from run to run, unless `TENON_FLAG_DETERMINISTIC` is set.
  const tenon_tensor *grad_input;
  // Only for points of a float type. At a whole number it is the forward difference.
  const tenon_tensor *grad_points;
} tenon_deform_sample_backward_args;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Writes to `bytes` how much workspace `tenon_deform_conv2d_forward` needs with the same arguments, flags and
// thread count. Data pointers, the stream and the workspace are ignored.
tenon_status tenon_deform_conv2d_forward_workspace(const tenon_exec *exec,
                                                   const struct tenon_deform_conv2d_args *args,
                                                   size_t *bytes,
                                                   tenon_error *error);

// Computes `args->output`. On a GPU the work is queued on `exec->stream` and the call does not wait for it.
tenon_status tenon_deform_conv2d_forward(const tenon_exec *exec,
                                         const struct tenon_deform_conv2d_args *args,
                                         tenon_error *error);

// The workspace that `tenon_deform_conv2d_backward` needs.
tenon_status tenon_deform_conv2d_backward_workspace(const tenon_exec *exec,
                                                    const struct tenon_deform_conv2d_backward_args *args,
                                                    size_t *bytes,
                                                    tenon_error *error);

// Computes the gradients that are not null.
tenon_status tenon_deform_conv2d_backward(const tenon_exec *exec,
                                          const struct tenon_deform_conv2d_backward_args *args,
                                          tenon_error *error);

// The library's version, such as "0.1.0". The string is static.
const char *tenon_deform_version(void);

// The version, the CUDA release and the GPU architectures of this build. The string is static.
const char *tenon_deform_build_info(void);

// Does now what first calls on `device` would do: loads every kernel, and makes this thread's cuBLAS handle
// if the process has cuBLAS and `exec`'s flags allow it. Optional; it may wait for the GPU.
tenon_status tenon_deform_prepare(const tenon_exec *exec, tenon_device device, tenon_error *error);

// Checks this library's operators on `device` against known answers. Unlike other calls, it allocates and waits.
tenon_status tenon_deform_self_test(const tenon_exec *exec, tenon_device device, tenon_error *error);

// The workspace that `tenon_deform_sample_forward` needs.
tenon_status tenon_deform_sample_forward_workspace(const tenon_exec *exec,
                                                   const struct tenon_deform_sample_args *args,
                                                   size_t *bytes,
                                                   tenon_error *error);

// Computes `args->output`.
tenon_status tenon_deform_sample_forward(const tenon_exec *exec,
                                         const struct tenon_deform_sample_args *args,
                                         tenon_error *error);

// The workspace that `tenon_deform_sample_backward` needs.
tenon_status tenon_deform_sample_backward_workspace(const tenon_exec *exec,
                                                    const struct tenon_deform_sample_backward_args *args,
                                                    size_t *bytes,
                                                    tenon_error *error);

// Computes the gradients that are not null.
tenon_status tenon_deform_sample_backward(const tenon_exec *exec,
                                          const struct tenon_deform_sample_backward_args *args,
                                          tenon_error *error);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TENON_DEFORM_H */
