// Launches kernels so that each may start while the one before it drains.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_LAUNCH_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_LAUNCH_CUH_

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#include "backends/common/provider.h"
#include "backends/cuda/runtime.h"

#define TREADLE_DEVICE __device__ __forceinline__

namespace treadle::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kMostThreads = 1024;

// Every kernel calls this before it touches global memory: until then, the
// kernel before it in the stream may still be writing.
TREADLE_DEVICE void WaitForEarlierKernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Only a hint, and L2 is coherent, so it may also come before the wait.
TREADLE_DEVICE void PrefetchToL2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// For whole, aligned pieces of 16 bytes. Only Hopper overlaps kernels, so it is
// nothing elsewhere.
TREADLE_DEVICE void PrefetchRangeToL2([[maybe_unused]] const void* address, [[maybe_unused]] uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

struct Grid {
  int64_t blocks = 1;
  dim3 threads;
  size_t shared_bytes = 0;
};

// Whether the kernels on this device were compiled with the wait above. Those
// that the driver compiled from an older architecture's PTX were not.
bool KernelsWait(int device_index);

template <typename Params>
treadle_status Launch(void (*kernel)(Params), const Grid& grid, const Context& context, Device device, const Params& params) {
  if (grid.blocks == 0) return TREADLE_OK;
  if (grid.blocks > INT32_MAX) return treadle_fail(TREADLE_UNSUPPORTED, "the work needs more than 2^31 blocks");
  const DeviceGuard guard(device.index);
  TREADLE_RETURN_IF_ERROR(guard.status());
  // One value for all calls, since threads share the attribute.
  constexpr int kMostSharedBytes = 96 << 10;
  if (grid.shared_bytes > (40 << 10)) {
    TREADLE_RETURN_IF_ERROR(Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMostSharedBytes), "cudaFuncSetAttribute"));
  }
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(static_cast<unsigned>(grid.blocks)), grid.threads, grid.shared_bytes, StreamOf(context), &overlap, KernelsWait(device.index) ? 1U : 0U};
  void* arguments[] = {const_cast<Params*>(&params)};
  return Check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), arguments), "launching a kernel");
}

// A provider that serves every call with no workspace.
struct AlwaysTuned : NativeProvider {
  static Answer Accepts(const Context& /*context*/) { return Tuned(); }
};

TREADLE_DEVICE int64_t GlobalThread() { return static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x; }

// Divides by a constant with one multiplication, where both fit in 31 bits.
class Divider {
 public:
  Divider() = default;
  explicit Divider(int64_t divisor) : divisor_(divisor) {
    if (divisor > INT32_MAX || divisor < 1) return;
    while ((int64_t{1} << shift_) < divisor) ++shift_;
    magic_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - divisor) << 32) / divisor + 1);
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
