// The fused kernels for float32.
#include "fused_wide.cuh"

TENON_FUSED(tf32, 32)
TENON_FUSED(tf32, 64)
TENON_FUSED(tf32, 128)
TENON_FUSED_WIDE(tf32)
TENON_FUSED(f32, 32)
TENON_FUSED(f32, 64)
TENON_FUSED(f32, 128)
TENON_MERGE(f32)

// Two blocks to a multiprocessor, for many tiles on Hopper.
TENON_RESIDENT_KERNEL(deform_fused_f32_64_lean, ConvParams, 2) {
  if constexpr (__CUDA_ARCH__ == 900) tenon::fused<f32, 64, true>(p);
}
