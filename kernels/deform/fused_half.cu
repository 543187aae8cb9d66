// The fused kernels for half types, in a file of their own so that they compile beside the others.
#include "fused_wide.cuh"

#define TENON_ALL_WIDTHS(T)   \
  TENON_FUSED(T, 32)          \
  TENON_FUSED(T, 64)          \
  TENON_FUSED(T, 128)         \
  TENON_FUSED_CROWDED(T, 128) \
  TENON_FUSED_WIDE(T)         \
  TENON_MERGE(T)
TENON_ALL_WIDTHS(f16)
TENON_ALL_WIDTHS(bf16)
