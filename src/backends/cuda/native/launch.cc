#include "backends/cuda/native/launch.h"

#include <atomic>
#include <set>
#include <string>
#include <utility>

#include "backends/cuda/kernel_code.h"

namespace treadle::cuda {
namespace {

// A kernel gets 48 KB unless it asks for more. This raises its limit to that of
// the device, which is current. Threads that race here set the same value.
treadle_status AllowAllSharedMemory(const void* kernel, int device_index) {
  thread_local std::set<std::pair<const void*, int>> allowed;
  if (allowed.contains({kernel, device_index})) return TREADLE_OK;
  cudaFuncAttributes attributes{};
  TREADLE_RETURN_IF_ERROR(
      Check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel"));
  TREADLE_RETURN_IF_ERROR(Check(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                           InfoOf(device_index).shared_bytes -
                               static_cast<int>(attributes.sharedSizeBytes)),
      "reserving shared memory"));
  allowed.emplace(kernel, device_index);
  return TREADLE_OK;
}

}  // namespace

bool HasHopperKernels(int device_index) {
  if (InfoOf(device_index).major < 9) return false;
  constexpr int kRemembered = 64;
  static std::atomic<int> ptx_versions[kRemembered];
  int version = device_index < kRemembered
                    ? ptx_versions[device_index].load(std::memory_order_relaxed)
                    : 0;
  if (version == 0) {
    const DeviceGuard guard(device_index);
    if (LoadEmptyKernel(&version) != cudaSuccess) return false;
    if (device_index < kRemembered)
      ptx_versions[device_index].store(version, std::memory_order_relaxed);
  }
  return version >= 90;
}

treadle_status LaunchUntyped(const void* kernel, const Grid& grid,
                             const Context& context, Device device,
                             const void* params) {
  if (grid.blocks == 0) return TREADLE_OK;
  if (grid.blocks > INT32_MAX) {
    return treadle_fail(TREADLE_UNSUPPORTED,
                        "the work needs more than 2^31 blocks");
  }
  if (const std::string& problem = InfoOf(device.index).problem;
      !problem.empty()) {
    return treadle_fail(TREADLE_UNSUPPORTED, "cuda:%d is unusable: %s",
                        device.index, problem.c_str());
  }
  const DeviceGuard guard(device.index);
  TREADLE_RETURN_IF_ERROR(guard.status());
  if (grid.shared_bytes > 0)
    TREADLE_RETURN_IF_ERROR(AllowAllSharedMemory(kernel, device.index));
  Overlap overlap = OverlapOfEnvironment().mode;
  cudaLaunchAttribute attributes[3] = {};
  unsigned count = 0;
  const auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    attributes[count].id = id;
    return attributes[count++].val;
  };
  if (HasHopperKernels(device.index)) {
    add(cudaLaunchAttributeProgrammaticStreamSerialization)
        .programmaticStreamSerializationAllowed =
        overlap != Overlap::kOff ? 1 : 0;
#if CUDART_VERSION >= 12060
    // A product can stage its weight only beside kernels that divide L1 and
    // shared memory as it does. Small grids have little use for L1.
    if (context.weights_are_constant != 0 &&
        (grid.shared_bytes > 0 || grid.blocks <= 64)) {
      add(cudaLaunchAttributePreferredSharedMemoryCarveout).sharedMemCarveout =
          cudaSharedmemCarveoutMaxShared;
    }
#endif
  }
  if (grid.cluster_size > 1) {
    add(cudaLaunchAttributeClusterDimension).clusterDim = {1, grid.cluster_size,
                                                           1};
  }
  const cudaLaunchConfig_t config{
      dim3(static_cast<unsigned>(grid.blocks), grid.cluster_size),
      grid.threads,
      grid.shared_bytes,
      StreamOf(context),
      attributes,
      count};
  // The runtime reads only as many as the kernel takes.
  void* arguments[] = {const_cast<void*>(params), &overlap};
  return Check(cudaLaunchKernelExC(&config, kernel, arguments),
               "launching a kernel");
}

}  // namespace treadle::cuda
