// A load of any float dtype that nothing waits for until its value is asked
// for. LoadFloat() waits at once, so several of those take turns.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_LOADED_FLOAT_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_LOADED_FLOAT_CUH_

#include <cstdint>

#include "backends/cuda/native/access.cuh"

namespace treadle::cuda {

struct LoadedFloat {
  TREADLE_DEVICE float Of(const Vector& tensor) const {
    return tensor.dtype == kF32 ? __uint_as_float(bits)
                                : WidenHalf(bits, false, tensor.dtype);
  }

  uint32_t bits;
};

// What does not exist reads as 0.
TREADLE_DEVICE LoadedFloat StartLoad(const Vector& tensor, int64_t offset,
                                     bool exists = true) {
  const int size = tensor.dtype == kF32 ? 4 : 2;
  uint32_t bits = 0;
  asm volatile(
      "{ .reg .pred wide, narrow;\n"
      "setp.eq.b32 wide, %2, 4; setp.eq.b32 narrow, %2, 2;\n"
      "@wide ld.global.u32 %0, [%1]; @narrow ld.global.u16 %0, [%1]; }"
      : "+r"(bits)
      : "l"(static_cast<const char*>(tensor.data) + offset * size),
        "r"(exists ? size : 0)
      : "memory");
  return {bits};
}

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_LOADED_FLOAT_CUH_
