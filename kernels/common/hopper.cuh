// Inline PTX for Hopper: barriers in shared memory, bulk copies and clusters, and for sm_90a warpgroup products.
#pragma once

#include "instructions.cuh"

#if __CUDA_ARCH__ >= 900
namespace tenon {

// Keeps the compiler from moving a register's uses across a product that runs in the background, or a barrier.
TENON_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
TENON_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class T, int N>
TENON_DEVICE void pin(T (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin(values[i]);
}

TENON_DEVICE void barrier_init(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes this thread's writes to shared memory visible to the copy engine and the tensor cores.
TENON_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A warp arrives once.
TENON_DEVICE void barrier_arrive(uint32_t barrier) {
  asm volatile(
      "{\n.reg .pred one;\nelect.sync _|one, 0xffffffff;\n"
      "@one mbarrier.arrive.shared::cta.b64 _, [%0];\n}" ::"r"(barrier)
      : "memory");
}

TENON_DEVICE void barrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{\n.reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again;\n}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// A warp arrives once at `barrier`, whose phase then ends when the bytes are in shared memory.
TENON_DEVICE void bulk_copy(uint32_t target, const void* source, uint32_t bytes, uint32_t barrier) {
  asm volatile(
      "{\n.reg .pred one;\nelect.sync _|one, 0xffffffff;\n"
      "@one mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;\n"
      "@one cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];\n}" ::"r"(target),
      "l"(source), "r"(bytes), "r"(barrier)
      : "memory");
}

// The halves of a meeting that orders no memory.
TENON_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
TENON_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// Every thread of the cluster meets, and then sees the others' shared memory.
TENON_DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

// The same place in the shared memory of the cluster's `block`-th block, or zeros. With no branch around them, several
// such loads are in flight together.
TENON_DEVICE float4 load_from_block_if(bool wanted, const float4* own, uint32_t block) {
  float4 v = {};
  asm volatile(
      "{\n.reg .u32 there;\n.reg .pred wanted;\nmapa.shared::cluster.u32 there, %4, %5;\nsetp.ne.u32 wanted, %6, 0;\n"
      "@wanted ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [there];\n}"
      : "+f"(v.x), "+f"(v.y), "+f"(v.z), "+f"(v.w)
      : "r"(shared_address(own)), "r"(block), "r"(uint32_t{wanted}));
  return v;
}

}  // namespace tenon
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define TENON_HOPPER 1

namespace tenon {

TENON_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TENON_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
TENON_DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// An unswizzled operand: blocks of 8 columns by 16 bytes, adjacent across columns and `depth_stride` bytes
// apart along the reduction. This is the descriptor's low word; adding n to it moves the operand n chunks on.
TENON_DEVICE uint32_t wgmma_descriptor(const Chunk* start, uint32_t depth_stride) {
  return (shared_address(start) & 0x3ffff) >> 4 | (depth_stride >> 4) << 16;
}

TENON_DEVICE uint64_t whole_descriptor(uint32_t low_word) { return uint64_t{128 >> 4} << 32 | low_word; }

#define TENON_SUMS_8(i)                                                                                       \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), \
      "+f"(d[i + 7])
#define TENON_SUMS_16(i) TENON_SUMS_8(i), TENON_SUMS_8(i + 8)
#define TENON_SUMS_32(i) TENON_SUMS_16(i), TENON_SUMS_16(i + 16)
#define TENON_FIRST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define TENON_FIRST_16 TENON_FIRST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define TENON_FIRST_32 TENON_FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define TENON_FIRST_48 TENON_FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define TENON_FIRST_64 TENON_FIRST_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define TENON_WGMMA_TYPED(shape_and_types, operands, ...)                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64" shape_and_types " " operands ";" \
               : __VA_ARGS__                                                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAdds}), "n"(int{kTransposed}))
#define TENON_WGMMA(columns, operands, transposed, ...)                                          \
  if constexpr (kSame<Operand, f16>)                                                             \
    TENON_WGMMA_TYPED(columns "k16.f32.f16.f16", operands ", 1, 1, " transposed, __VA_ARGS__);   \
  else if constexpr (kSame<Operand, bf16>)                                                       \
    TENON_WGMMA_TYPED(columns "k16.f32.bf16.bf16", operands ", 1, 1, " transposed, __VA_ARGS__); \
  else TENON_WGMMA_TYPED(columns "k8.f32.tf32.tf32", operands ", 1, 1", __VA_ARGS__)

// d += or = a (64 rows by 8 words, in the warpgroup's registers) times b (8 words by kColumns, in shared memory).
// Only a half type can be transposed.
template <class Operand, int kColumns, bool kAdds = true, bool kTransposed = false>
TENON_DEVICE void wgmma(float* d, const uint32_t (&a)[4], uint64_t b) {
  static_assert(kColumns == 32 || kColumns == 64 || kColumns == 128);
  if constexpr (kColumns == 32) {
    TENON_WGMMA("n32", "{" TENON_FIRST_16 "}, {%16, %17, %18, %19}, %20, %21", "%22", TENON_SUMS_16(0));
  } else if constexpr (kColumns == 64) {
    TENON_WGMMA("n64", "{" TENON_FIRST_32 "}, {%32, %33, %34, %35}, %36, %37", "%38", TENON_SUMS_32(0));
  } else {
    TENON_WGMMA("n128", "{" TENON_FIRST_64 "}, {%64, %65, %66, %67}, %68, %69", "%70", TENON_SUMS_32(0),
                TENON_SUMS_32(32));
  }
}

// The descriptor of an operand in rows of 128 swizzled bytes, from a multiple of 1024 on; see stage.cuh. Adding n moves
// it n chunks on.
TENON_DEVICE uint64_t swizzled_descriptor(uint32_t address) {
  return uint64_t{1} << 62 | uint64_t{1024 >> 4} << 32 | (address & 0x3ffff) >> 4;
}

#define TENON_SHARED_TYPED(shape_and_types, operands, ...)                                        \
  asm volatile("wgmma.mma_async.sync.aligned.m64" shape_and_types " " operands ", 1, 1, 1, 0, 0;" \
               : __VA_ARGS__                                                                      \
               : "l"(a), "l"(b))
#define TENON_SHARED(columns, operands, ...)                                                               \
  if constexpr (kSame<Operand, f16>) TENON_SHARED_TYPED(columns "k16.f32.f16.f16", operands, __VA_ARGS__); \
  else TENON_SHARED_TYPED(columns "k16.f32.bf16.bf16", operands, __VA_ARGS__)

// The same product for a half type, with both operands in shared memory.
template <class Operand, int kColumns>
TENON_DEVICE void wgmma_shared(float* d, uint64_t a, uint64_t b) {
  static_assert(kColumns == 64 || kColumns == 96 || kColumns == 128);
  if constexpr (kColumns == 64) {
    TENON_SHARED("n64", "{" TENON_FIRST_32 "}, %32, %33", TENON_SUMS_32(0));
  } else if constexpr (kColumns == 96) {
    TENON_SHARED("n96", "{" TENON_FIRST_48 "}, %48, %49", TENON_SUMS_32(0), TENON_SUMS_16(32));
  } else {
    TENON_SHARED("n128", "{" TENON_FIRST_64 "}, %64, %65", TENON_SUMS_32(0), TENON_SUMS_32(32));
  }
}

}  // namespace tenon
#endif

// For a kernel's resident blocks: Hopper's products need fewer registers.
#ifdef TENON_HOPPER
#define TENON_BLOCKS(portable, hopper) hopper
#else
#define TENON_BLOCKS(portable, hopper) portable
#endif
