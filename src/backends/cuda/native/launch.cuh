// Launches kernels so that each may start while the one before it drains.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_LAUNCH_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_LAUNCH_CUH_

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "backends/common/provider.h"
#include "backends/cuda/runtime.h"

#define TREADLE_DEVICE __device__ __forceinline__

namespace treadle::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffffU;
inline constexpr int kMostThreads = 1024;
inline constexpr int kMostParts = 8;  // Blocks in a cluster.

// A very short kernel starts with this, or the next would not be ready when it
// ends. With more blocks, those that wait would be in the way of those that
// work.
TREADLE_DEVICE void LaunchNextEarly(
    [[maybe_unused]] unsigned most_blocks = 64) {
#if __CUDA_ARCH__ >= 900
  if (gridDim.x * gridDim.y <= most_blocks)
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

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

// Every kernel calls this before it touches global memory: until then, the
// kernel before it in the stream may still be writing. The given addresses, one
// of them even, and parameters are made ready first, which then takes no time.
template <typename... Values>
TREADLE_DEVICE void WaitForEarlierKernels([[maybe_unused]] Values... values) {
#if __CUDA_ARCH__ >= 900
  if constexpr (sizeof...(values) == 0) {
    asm volatile("griddepcontrol.wait;" ::: "memory");
  } else {
    // The condition always holds, but only a dependence stops the compiler's
    // reordering.
    asm volatile(
        "{ .reg .pred even; setp.ne.b32 even, %0, -1; @even "
        "griddepcontrol.wait; }" ::"r"((BitsOf(values) & ...))
        : "memory");
  }
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Only a hint, and L2 is coherent, so it may also come before the wait.
TREADLE_DEVICE void PrefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

TREADLE_DEVICE uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

struct Grid {
  int64_t blocks = 1;
  dim3 threads;
  size_t shared_bytes = 0;  // At most 48 KB, with the kernel's static part.
  unsigned parts = 1;       // The grid's y axis, which is one cluster.
};

// Whether the kernels on this device have the wait above, and clusters. Those
// that the driver compiled from an older architecture's PTX do not.
bool HasHopperKernels(int device_index);

treadle_status LaunchUntyped(const void* kernel, const Grid& grid,
                             const Context& context, Device device,
                             const void* params);

template <typename Params>
treadle_status Launch(void (*kernel)(Params), const Grid& grid,
                      const Context& context, Device device,
                      const Params& params) {
  return LaunchUntyped(reinterpret_cast<const void*>(kernel), grid, context,
                       device, &params);
}

// A provider that serves every call with no workspace.
struct AlwaysTuned : NativeProvider {
  static Answer Accepts(const Context& /*context*/) { return Tuned(); }
};

TREADLE_DEVICE int64_t GlobalThread() {
  return static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
}

// Divides by a constant with one multiplication, where both fit in 31 bits.
class Divider {
 public:
  Divider() = default;
  explicit Divider(int64_t divisor) : divisor_(divisor) {
    if (divisor > INT32_MAX || divisor < 1) return;
    while ((int64_t{1} << shift_) < divisor) ++shift_;
    magic_ = static_cast<uint32_t>(
        (((uint64_t{1} << shift_) - divisor) << 32) / divisor + 1);
  }

  TREADLE_HOST_DEVICE int64_t divisor() const { return divisor_; }

  // Returns the remainder, and leaves the quotient in `value`.
  TREADLE_DEVICE int64_t Split(int64_t& value) const {
    const int64_t whole = value;
    if (((whole | divisor_) >> 31) == 0) {
      const auto low = static_cast<uint32_t>(whole);
      const uint32_t quotient = (__umulhi(low, magic_) + low) >> shift_;
      value = quotient;
      return low - quotient * static_cast<uint32_t>(divisor_);
    }
    value = whole / divisor_;
    return whole - value * divisor_;
  }

 private:
  int64_t divisor_ = 1;
  uint32_t magic_ = 1;
  uint32_t shift_ = 0;
};

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_LAUNCH_CUH_
