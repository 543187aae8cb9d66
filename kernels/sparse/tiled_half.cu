// The tiled kernels for half types, in a file of their own so that they compile beside the others.
#include "tiled.cuh"

TENON_ALL_WIDTHS(f16)
TENON_ALL_WIDTHS(bf16)
TENON_MERGE(f16)
TENON_MERGE(bf16)
