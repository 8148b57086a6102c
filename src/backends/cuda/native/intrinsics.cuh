// Thin wrappers of CUDA's built-in variables and PTX instructions.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_INTRINSICS_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_INTRINSICS_CUH_

#include <cuda_runtime.h>

#include <cstdint>
#include <numbers>

#define TREADLE_DEVICE __device__ __forceinline__

// A loop over an array in registers, which must be unrolled to stay there.
#define TREADLE_UNROLLED(i, count) \
  _Pragma("unroll") for (int i = 0; i < (count); ++i)

namespace treadle::cuda {

inline constexpr unsigned kAllLanes = 0xffffffffU;
inline constexpr float kLog2E = std::numbers::log2e_v<float>;

TREADLE_DEVICE int64_t GlobalThread() {
  return static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
}

// The shuffle tells the compiler that all lanes hold one value, so what follows
// from it can stay in uniform registers.
TREADLE_DEVICE int Uniform(int value) {
  return __shfl_sync(kAllLanes, value, 0);
}

// In one instruction, where the compiler would multiply in 64 bits.
template <typename Byte>
TREADLE_DEVICE Byte* Advanced(Byte* from, int count, int stride) {
  static_assert(sizeof(Byte) == 1);
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(from) : "r"(count), "r"(stride));
  __builtin_assume(__isGlobal(from));
  return from;
}

// A kernel may prefetch before it waits for earlier kernels: L2 is coherent, so
// a later load still sees what they write.
TREADLE_DEVICE void PrefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// With no branch, which would make the compiler wait for the loads before it.
TREADLE_DEVICE void PrefetchToL2If(bool condition, const void* address) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %1, 0; @wanted "
      "prefetch.global.L2 [%0]; }" ::"l"(address),
      "r"(static_cast<int>(condition)));
}

// Both are multiples of 16. Before Hopper it does nothing.
TREADLE_DEVICE void PrefetchBytes([[maybe_unused]] const void* from,
                                  [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from),
               "r"(bytes));
#endif
}

TREADLE_DEVICE uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Unlike fminf and fmaxf, these keep a NaN.
TREADLE_DEVICE float AtMost(float x, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}
TREADLE_DEVICE float AtLeast(float x, float limit) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}

// These two are approximate, and flush subnormals to zero.
TREADLE_DEVICE float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
TREADLE_DEVICE float Reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_INTRINSICS_CUH_
