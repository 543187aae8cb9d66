// The tiled kernels for float32.
#include "tiled.cuh"

TENON_ALL_WIDTHS(tf32)
TENON_TILED(f32, 32, 2)
TENON_TILED(f32, 64, TENON_BLOCKS(1, 2))
TENON_TILED(f32, 128, 1)
TENON_MERGE(f32)
