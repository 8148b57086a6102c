#include <atomic>

#include "backends/cuda/native/launch.cuh"

namespace treadle::cuda {
namespace {

__global__ void EmptyKernel() {}

}  // namespace

bool KernelsWait(int device_index) {
  if (InfoOf(device_index).major < 9) return false;
  constexpr int kRemembered = 64;
  static std::atomic<int> ptx_versions[kRemembered];
  int version = device_index < kRemembered ? ptx_versions[device_index].load(std::memory_order_relaxed) : 0;
  if (version == 0) {
    cudaFuncAttributes attributes{};
    if (cudaFuncGetAttributes(&attributes, EmptyKernel) != cudaSuccess) return false;
    version = attributes.ptxVersion;
    if (device_index < kRemembered) ptx_versions[device_index].store(version, std::memory_order_relaxed);
  }
  return version >= 90;
}

}  // namespace treadle::cuda
