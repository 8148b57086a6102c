// Programmatic dependent launch, which lets a kernel start while the one before
// it in the stream still runs. A kernel waits for its predecessor, and may
// signal that its successor can start. Before Hopper these functions do
// nothing.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_OVERLAP_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_OVERLAP_CUH_

#include <cstdint>
#include <type_traits>

#include "backends/cuda/native/intrinsics.cuh"
#include "backends/cuda/native/launch.h"

namespace treadle::cuda {

template <typename T>
TREADLE_DEVICE uint32_t BitsOf(T value) {
  if constexpr (std::is_pointer_v<T>) {
    const auto address = reinterpret_cast<uintptr_t>(value);
    return static_cast<uint32_t>(address & (address >> 32));
  } else if constexpr (std::is_same_v<T, float>) {
    return __float_as_uint(value);
  } else {
    return static_cast<uint32_t>(value);
  }
}

// Every kernel waits before it touches global memory: until then, the kernel
// before it in the stream may still be writing.
//
// The compiler has to compute `values` before the wait, while the thread would
// be idle anyway. Pass the addresses and parameters that the first loads need,
// at least one of them an address.
template <typename... Values>
TREADLE_DEVICE void WaitForEarlierKernels([[maybe_unused]] Values... values) {
#if __CUDA_ARCH__ >= 900
  if constexpr (sizeof...(values) == 0) {
    asm volatile("griddepcontrol.wait;" ::: "memory");
  } else {
    // An address never has all bits set, so every thread waits. The predicate
    // is there only to make the wait depend on `values`.
    asm volatile(
        "{ .reg .pred even; setp.ne.b32 even, %0, -1; @even "
        "griddepcontrol.wait; }" ::"r"((BitsOf(values) & ...))
        : "memory");
  }
#endif
}

TREADLE_DEVICE void LaunchNextIf([[maybe_unused]] bool allowed) {
#if __CUDA_ARCH__ >= 900
  if (allowed) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits, and then lets the next kernel start. That one can overlap this kernel,
// but no earlier one.
template <typename... Values>
TREADLE_DEVICE void WaitAndLaunchNext(Overlap overlap, Values... values) {
  WaitForEarlierKernels(values...);
  LaunchNextIf(overlap != Overlap::kOff);
}

// For kernels of one call that need nothing of each other. One that `follows`
// another starts once that has waited, and so need not wait itself. Its first
// block waits at the end, or the call would seem to have ended too soon.
TREADLE_DEVICE void BeginKernelOfCall(Overlap overlap, bool follows) {
  if (!follows) WaitForEarlierKernels();
  LaunchNextIf(overlap != Overlap::kOff);
}

TREADLE_DEVICE void EndKernelOfCall(bool follows) {
  if (follows && blockIdx.x == 0) WaitForEarlierKernels();
}

// On request, lets the next kernel start before this one has waited. A very
// short kernel calls it first, or the next would not be ready when this one
// ends. Larger grids skip it: waiting blocks would take multiprocessors from
// working ones.
TREADLE_DEVICE void LaunchNextEarly(Overlap overlap,
                                    unsigned most_blocks = 64) {
  LaunchNextIf(overlap == Overlap::kEarly &&
               gridDim.x * gridDim.y <= most_blocks);
}

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_OVERLAP_CUH_
