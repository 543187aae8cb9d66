// Element types, 16-byte chunks of them, and access to strided tensors.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common_params.h"

#define TENON_DEVICE __device__ __forceinline__

// The first lets a kernel take its argument's address without copying it. The second is for a function that is given
// that address: before sm_70, a call would copy all the parameters to the stack.
#if __CUDA_ARCH__ >= 700
#define TENON_IN_PLACE const __grid_constant__
#define TENON_OUT_OF_LINE inline __device__ __noinline__
#else
#define TENON_IN_PLACE const
#define TENON_OUT_OF_LINE TENON_DEVICE
#endif

// In a graph, a kernel may start before the one in front of it has ended; see `Gpu::launch`. Letting the next kernel
// start explicitly, and so earlier, measures slower.
TENON_DEVICE void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

#define TENON_BOUNDED_KERNEL(name, Params, ...)                                             \
  TENON_DEVICE void name##_body(const Params& p);                                           \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name(TENON_IN_PLACE Params p) { \
    follow_previous_kernel();                                                               \
    name##_body(p);                                                                         \
  }                                                                                         \
  TENON_DEVICE void name##_body(const Params& p)

// Declares a kernel whose one argument, `p`, is a struct generated from Rust.
#define TENON_KERNEL(name, Params) TENON_BOUNDED_KERNEL(name, Params, BLOCK_THREADS)

// The same, with registers capped so that a multiprocessor holds `blocks` blocks.
#define TENON_RESIDENT_KERNEL(name, Params, blocks) TENON_BOUNDED_KERNEL(name, Params, BLOCK_THREADS, blocks)

// Kernel names end in these.
using f16 = __half;
using bf16 = __nv_bfloat16;
using f32 = float;
using f64 = double;

#define TENON_FOR_EACH_FLOAT(X) X(f16) X(bf16) X(f32) X(f64)

namespace tenon {

constexpr unsigned kAllLanes = 0xffffffffu;

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

// The type in which values of type T are summed.
template <class T>
struct SumType {
  using type = float;
};
template <>
struct SumType<double> {
  using type = double;
};
template <class T>
using Sum = typename SumType<T>::type;

template <class To, class From>
TENON_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

TENON_DEVICE float widen(f16 value) { return __half2float(value); }
TENON_DEVICE float widen(bf16 value) { return __bfloat162float(value); }
TENON_DEVICE float widen(float value) { return value; }
TENON_DEVICE double widen(double value) { return value; }

template <class T>
TENON_DEVICE T narrow(Sum<T> value) {
  if constexpr (kSame<T, f16>) return __float2half_rn(value);
  else if constexpr (kSame<T, bf16>) return __float2bfloat16_rn(value);
  else return value;
}

// Two half-type values in one word, `low` at the lower address.
template <class T>
TENON_DEVICE uint32_t pack_pair(float low, float high) {
  if constexpr (kSame<T, f16>) return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  else return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
}

template <class T>
TENON_DEVICE float2 unpack_pair(uint32_t word) {
  if constexpr (kSame<T, f16>) return __half22float2(bit_cast<__half2>(word));
  else return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)};
}

// N values that are loaded and stored with as few instructions as possible.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T at[N];
};

using Chunk = Vector<uint32_t, 4>;
static_assert(sizeof(Chunk) == CHUNK_BYTES);

template <class T>
constexpr int kChunkElements = CHUNK_BYTES / sizeof(T);

template <int N, class Real, class Function>
TENON_DEVICE void change_each(Real* values, Function function) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = function(values[i]);
}

template <class V>
TENON_DEVICE bool aligned_for(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % alignof(V) == 0;
}

// For memory that no thread of this kernel writes.
TENON_DEVICE Chunk load_chunk(const void* address) {
  return bit_cast<Chunk>(__ldg(static_cast<const uint4*>(address)));
}

// Four elements of it, as any type of their size.
template <class T, class As = Vector<T, 4>>
TENON_DEVICE As load_four(const T* first) {
  if constexpr (sizeof(T) == 2) return bit_cast<As>(__ldg(reinterpret_cast<const uint2*>(first)));
  else return bit_cast<As>(load_chunk(first));
}

TENON_DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// `index * bytes` past `first`, in one instruction: the assembler joins these halves, but splits `mad.wide` in three.
template <class T>
TENON_DEVICE T* advanced(T* first, uint32_t index, uint32_t bytes) {
  asm("{\n.reg .u32 low, high;\nmov.b64 {low, high}, %0;\n"
      "mad.lo.cc.u32 low, %1, %2, low;\nmadc.hi.u32 high, %1, %2, high;\nmov.b64 %0, {low, high};\n}"
      : "+l"(first)
      : "r"(index), "r"(bytes));
  return first;
}

// The same in global memory, for a stride of any size or sign, in two.
template <class T>
TENON_DEVICE T* strided(T* first, uint32_t index, int64_t bytes) {
  uint2 halves = bit_cast<uint2>(advanced(first, index, uint32_t(bytes)));
  halves.y += index * uint32_t(bytes >> 32);
  first = bit_cast<T*>(halves);
  __builtin_assume(__isGlobal(first));
  return first;
}

// Steps through global memory with one addition, which the compiler would otherwise turn into a 64-bit product.
template <class T>
TENON_DEVICE void step_on(T*& address, int64_t stride) {
  address += stride;
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
}

// `count` elements that lie `stride` apart, and zeros after them. `first` is not read if `count` is not positive.
template <class T>
TENON_DEVICE Chunk gather_elements(const T* first, int64_t stride, int count) {
  Vector<T, kChunkElements<T>> values;
#pragma unroll
  for (int i = 0; i < kChunkElements<T>; ++i, step_on(first, stride)) values.at[i] = i < count ? *first : narrow<T>(0);
  return bit_cast<Chunk>(values);
}

// The same, with one load where that is possible.
template <class T>
TENON_DEVICE Chunk gather_chunk(const T* first, int64_t stride, int count) {
  const bool whole = stride == 1 && count >= kChunkElements<T> && aligned_for<Chunk>(first);
  return whole ? load_chunk(first) : gather_elements(first, stride, count);
}

// By value, or the compiler reads a byte at a time.
template <class T>
TENON_DEVICE Vector<Sum<T>, kChunkElements<T>> widen_chunk(Chunk chunk) {
  const auto values = bit_cast<Vector<T, kChunkElements<T>>>(chunk);
  Vector<Sum<T>, kChunkElements<T>> wide;
#pragma unroll
  for (int i = 0; i < kChunkElements<T>; ++i) wide.at[i] = widen(values.at[i]);
  return wide;
}

template <class T>
TENON_DEVICE T* element(const Strided& tensor, int64_t offset) {
  return static_cast<T*>(tensor.data) + offset;
}

// An element of a tensor that has type T, or float32 beside a half type.
template <class T>
TENON_DEVICE Sum<T> load_mixed(const Strided& tensor, int64_t offset) {
  if (sizeof(T) == 2 && tensor.float32) return *element<float>(tensor, offset);
  return widen(*element<T>(tensor, offset));
}

template <class T>
TENON_DEVICE void store_mixed(const Strided& tensor, int64_t offset, Sum<T> value) {
  if (sizeof(T) == 2 && tensor.float32) *element<float>(tensor, offset) = value;
  else *element<T>(tensor, offset) = narrow<T>(value);
}

TENON_DEVICE double load_any(const AnyFloats& t, int64_t offset) {
  if (t.bytes == 8) return static_cast<const f64*>(t.data)[offset];
  if (t.bytes == 4) return static_cast<const f32*>(t.data)[offset];
  return t.bfloat ? widen(static_cast<const bf16*>(t.data)[offset]) : widen(static_cast<const f16*>(t.data)[offset]);
}

TENON_DEVICE void store_any(const AnyFloats& t, int64_t offset, double value) {
  if (t.bytes == 8) static_cast<f64*>(t.data)[offset] = value;
  else if (t.bytes == 4) static_cast<f32*>(t.data)[offset] = value;
  else if (t.bfloat) static_cast<bf16*>(t.data)[offset] = narrow<bf16>(value);
  else static_cast<f16*>(t.data)[offset] = narrow<f16>(value);
}

TENON_DEVICE int64_t offset_in(const AnyFloats& t, int64_t i, int64_t j, int64_t k = 0) {
  return i * t.strides[0] + j * t.strides[1] + k * t.strides[2];
}

// Stores a run's first `count` elements, `stride` apart.
template <class T, int N>
TENON_DEVICE void store_run(T* first, int64_t stride, int count, const Vector<T, N>& run) {
  if (stride == 1 && count >= N && aligned_for<Vector<T, N>>(first)) {
    *reinterpret_cast<Vector<T, N>*>(first) = run;
    return;
  }
#pragma unroll
  for (int i = 0; i < N; ++i, step_on(first, stride)) {
    if (i < count) *first = run.at[i];
  }
}

template <class T, int N>
TENON_DEVICE void store_run(const AnyFloats& t, int64_t row, int64_t column, int count, const Vector<T, N>& run) {
  store_run(static_cast<T*>(t.data) + offset_in(t, row, column), t.strides[1], count, run);
}

// A count that lives on the device. Null means the capacity.
TENON_DEVICE uint32_t clamped_count(const int32_t* count, uint32_t capacity) {
  return count ? min(uint32_t(max(*count, 0)), capacity) : capacity;
}

TENON_DEVICE uint32_t operator/(uint32_t n, const Divisor& d) { return (__umulhi(n, d.multiplier) + n) >> d.shift; }
TENON_DEVICE uint32_t operator%(uint32_t n, const Divisor& d) { return n - n / d * d.value; }

// Where an output's first channel is, at one tap.
TENON_DEVICE int64_t weight_offset(const WeightParams& w, uint32_t group, uint32_t output, uint32_t tap) {
  int64_t offset = offset_in(w.values, group, output);
#pragma unroll
  for (int axis = 3; axis >= 0; --axis)
    offset += tap % w.kernel[axis] * w.tap_strides[axis], tap = tap / w.kernel[axis];
  return offset;
}

// A channel's place at one tap, in a row that is [run of channels][tap][channel of the run].
TENON_DEVICE uint32_t column_in_runs(const Divisor& run, uint32_t taps, uint32_t tap, uint32_t channel) {
  return channel + (channel / run * (taps - 1) + tap) * run.value;
}

// Takes `divisor` off the low end of an index, without a 64-bit division where a 32-bit one will do.
TENON_DEVICE uint32_t take(int64_t& index, uint32_t divisor) {
  const int64_t before = index;
  index = index >> 32 ? index / divisor : uint32_t(index) / divisor;
  return before - index * divisor;
}

// Lane 0's value, which the compiler then knows to be the same across the warp, and does not compute again.
TENON_DEVICE uint32_t uniform(uint32_t value) { return __shfl_sync(kAllLanes, value, 0); }

template <class T, class Combine>
TENON_DEVICE T across_warp(T value, Combine combine) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

template <class T>
TENON_DEVICE T warp_sum(T value) {
  return across_warp(value, [](T a, T b) { return a + b; });
}

// This block's place among those of a launch that do the same job.
struct Blocks {
  uint32_t index = blockIdx.x, count = gridDim.x;

  // Whether it is among the first `taken`, which these then become. Otherwise these become the rest.
  TENON_DEVICE bool split_off(uint32_t taken) {
    if (index < taken) return count = taken, true;
    return index -= taken, count -= taken, false;
  }
};

// Calls `body` for this thread's share of the items of a `Launch::striding`.
template <class Body>
TENON_DEVICE void for_each_item(Blocks blocks, int64_t items, Body body) {
  const int64_t threads = int64_t{blocks.count} * BLOCK_THREADS;
  for (int64_t item = int64_t{blocks.index} * BLOCK_THREADS + threadIdx.x; item < items; item += threads) body(item);
}

template <class Body>
TENON_DEVICE void for_each_item(int64_t items, Body body) {
  for_each_item(Blocks{}, items, body);
}

}  // namespace tenon
