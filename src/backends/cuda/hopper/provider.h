// What Hopper's providers share.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_PROVIDER_H_
#define TREADLE_BACKENDS_CUDA_HOPPER_PROVIDER_H_

#include "backends/common/provider.h"
#include "backends/cuda/runtime.h"

namespace treadle::cuda::hopper {

inline bool IsHopper(int device_index) {
  return InfoOf(device_index).major == 9 && InfoOf(device_index).minor == 0;
}

// Null if the kernels take this dtype on this device, and otherwise the reason.
inline const char* WhyNoKernel(Device device, DataType dtype) {
  if (!IsHopper(device.index)) return "the GPU is not a Hopper";
  return dtype == DataType::kBFloat16 || dtype == DataType::kFloat16
             ? nullptr
             : "it needs bf16 or f16";
}

// How many blocks in such clusters can each have a multiprocessor. Larger
// clusters do not fit on all of them.
inline int BlocksAtOnce(int device_index, int cluster_size) {
  const int sm_count = InfoOf(device_index).sm_count;
  return cluster_size <= 2 ? sm_count : sm_count * 6 / 7;
}

struct HopperProvider : NativeProvider {
  static constexpr const char* kName = "hopper";

  static const char* Unavailable() {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess) count = 0;
    for (int index = 0; index < count; ++index) {
      if (IsHopper(index)) return nullptr;
    }
    return "no GPU is a Hopper";
  }
};

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_PROVIDER_H_
