// Inline PTX for Turing and Ampere. Hopper's is in hopper.cuh.
#pragma once

#include "elements.cuh"

// Names the arithmetic, as `Math` does on the host; the elements are float32.
struct tf32 {};

namespace tenon {

TENON_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

TENON_DEVICE Chunk* dynamic_shared() {
  extern __shared__ __align__(128) unsigned char bytes[];
  return reinterpret_cast<Chunk*>(bytes);
}

// The largest bfloat16. Up to here, neither rounding to it nor to TF32 overflows.
constexpr float kLargestRoundable = 0x1.fep127f;

// For a value within ±kLargestRoundable. Tensor cores would truncate instead, which biases every product toward zero.
TENON_DEVICE uint32_t round_to_tf32(float value) {
#if __CUDA_ARCH__ >= 900
  uint32_t bits;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
#else
  return (__float_as_uint(value) + 0x1000) & 0xffffe000u;
#endif
}

// Makes their truncation as close as rounding, in one instruction and for any value: rounding toward zero, the product
// never overflows. What TF32 holds exactly stays exact.
TENON_DEVICE uint32_t nudged_for_tf32(float value) {
  // Left to itself, the compiler moves the product behind the next loads, and spills.
  asm volatile("mul.rz.f32 %0, %0, %1;" : "+f"(value) : "f"(1 + 0x1p-11f));
  return __float_as_uint(value);
}

// NaN becomes one of the bounds.
TENON_DEVICE float within_roundable(float value) {
#if __CUDA_ARCH__ >= 860
  asm("min.xorsign.abs.f32 %0, %0, %1;" : "+f"(value) : "f"(kLargestRoundable));
  return value;
#else
  return fmaxf(fminf(value, kLargestRoundable), -kLargestRoundable);
#endif
}

// Four 8x8 matrices of 16-bit values. Lane i names row i % 8 of matrix i / 8, and receives word i % 4 of
// row i / 4 of each.
TENON_DEVICE Chunk load_matrices(uint32_t row_address) {
  Chunk words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "r"(row_address)
               : "memory");
  return words;
}

TENON_DEVICE Chunk load_matrices(const Chunk* row) { return load_matrices(shared_address(row)); }

// The same, with each matrix transposed.
TENON_DEVICE Chunk load_transposed(const void* row) {
  Chunk words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "r"(shared_address(row))
               : "memory");
  return words;
}

// d[0..3] += a (16 rows by 8 words) times b (8 words by 8 columns).
template <class Operand>
TENON_DEVICE void mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
#define TENON_MMA(shape, type)                                \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"              \
      "{%8, %9}, {%0, %1, %2, %3};"                           \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])        \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kSame<Operand, f16>) TENON_MMA("m16n8k16", "f16");
  else if constexpr (kSame<Operand, bf16>) TENON_MMA("m16n8k16", "bf16");
  else TENON_MMA("m16n8k8", "tf32");
#undef TENON_MMA
#else
  static_assert(kSame<Operand, f16>, "Turing multiplies only float16");
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
  }
#endif
}

// Global to shared memory, in the background where the chip can.
TENON_DEVICE void copy_chunk(Chunk* target, const Chunk* source) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(target)), "l"(source) : "memory");
#else
  *target = load_chunk(source);
#endif
}

// The same from sm_80 on, or zeros without reading `source`.
TENON_DEVICE void copy_chunk_if(bool present, uint32_t target_address, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target_address), "l"(source), "r"(present ? 16 : 0)
               : "memory");
}

// The same for 8 or 16 bytes, or zeros without reading `source`.
template <class V>
TENON_DEVICE void copy_if(bool present, V* target, const void* source) {
#if __CUDA_ARCH__ >= 800
  const uint32_t address = shared_address(target), bytes = present ? sizeof(V) : 0;
  if constexpr (sizeof(V) == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source), "r"(bytes) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(address), "l"(source), "r"(bytes) : "memory");
#else
  *target = present ? *static_cast<const V*>(source) : V{};
#endif
}

TENON_DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until only this thread's `kPending` latest commits are unfinished.
template <int kPending>
TENON_DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

}  // namespace tenon
