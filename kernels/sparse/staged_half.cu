// The staged kernels for half types.
#include "staged.cuh"

#define TENON_ALL_WIDTHS(Math) \
  TENON_STAGED(Math, 64, TENON_BLOCKS(3, 4)) TENON_STAGED(Math, 96, 2) TENON_STAGED(Math, 128, 2)
TENON_ALL_WIDTHS(f16)
TENON_ALL_WIDTHS(bf16)
