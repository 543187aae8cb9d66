/* The C ABI from C99: the documented calling pattern, and the layouts that must never change.
 * It is also built against the headers in abi/, so it uses only what the first release has. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tenon/deform.h>
#include <tenon/distance.h>
#include <tenon/sparse.h>

#define CHECK(condition) \
  if (!(condition)) return fprintf(stderr, "line %d failed: %s\n", __LINE__, #condition), 1

static tenon_tensor floats(float* data, const int64_t* shape) {
  tenon_tensor tensor = {data, {TENON_DEVICE_CPU, 0}, 4, {TENON_DTYPE_FLOAT, 32, 1}, shape, NULL, 0};
  return tensor;
}

int main(void) {
  const int64_t image[] = {1, 1, 2, 2}, shifts[] = {1, 2, 2, 2}, single[] = {1, 1, 1, 1};
  float pixels[] = {1, 2, 3, 4}, half[] = {.5f, .5f, .5f, .5f, .5f, .5f, .5f, .5f}, two = 2, result[4] = {0};
  tenon_tensor input = floats(pixels, image), offset = floats(half, shifts), weight = floats(&two, single),
               output = floats(result, image);
  tenon_exec exec = {.struct_size = sizeof exec};
  tenon_deform_conv2d_args args = {.struct_size = sizeof args,
                                   .input = &input,
                                   .offset = &offset,
                                   .weight = &weight,
                                   .output = &output,
                                   .stride = {1, 1},
                                   .dilation = {1, 1},
                                   .groups = 1,
                                   .offset_groups = 1};
  tenon_error error;
  char* memory;

  /* DLPack's DLTensor has these offsets. */
  CHECK(sizeof(tenon_tensor) == 48 && offsetof(tenon_tensor, ndim) == 16 && offsetof(tenon_tensor, dtype) == 20);
  CHECK(sizeof(tenon_sparse_map) == 256);
  CHECK(sizeof error == 1024 && strstr(tenon_deform_build_info(), tenon_deform_version()));

  CHECK(tenon_deform_conv2d_forward_workspace(&exec, &args, &exec.workspace_bytes, &error) == TENON_OK);
  memory = malloc(exec.workspace_bytes + TENON_WORKSPACE_ALIGNMENT);
  exec.workspace = memory + (TENON_WORKSPACE_ALIGNMENT - (uintptr_t)memory % TENON_WORKSPACE_ALIGNMENT);
  CHECK(tenon_deform_conv2d_forward(&exec, &args, &error) == TENON_OK);
  CHECK(result[0] == 5 && result[1] == 3 && result[2] == 3.5f && result[3] == 2);

  args.stride[0] = 0;
  CHECK(tenon_deform_conv2d_forward(&exec, &args, &error) == TENON_ERROR_INVALID_ARGUMENT);
  CHECK(strcmp(error.message, "deform_conv2d: stride is [0, 1]; each must be at least 1") == 0);
  free(memory);
  return 0;
}
