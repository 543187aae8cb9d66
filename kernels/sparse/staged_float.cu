// The staged kernels for float32. Its second set of sums leaves room for 64 channels.
#include "staged.cuh"

TENON_STAGED(tf32, 64, 3)
TENON_STAGED(tf32, 96, 2)
TENON_STAGED(tf32, 128, 2)
TENON_STAGED(f32, 64, 2)
TENON_STAGED(fma32, 64, 3)
