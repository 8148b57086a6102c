// Loads and launches generated cubins, through CUDA's runtime alone.
#include "backends/common/generated/device.h"

#include <cuda_runtime_api.h>

#include <iterator>
#include <limits>
#include <mutex>
#include <unordered_map>

#include "backends/cuda/runtime.h"

namespace treadle::generated {
namespace {

treadle_status Load(const Variant& variant, cudaKernel_t* kernel) {
  // A variant's first call may come while a graph is being captured.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  TREADLE_RETURN_IF_ERROR(
      cuda::Check(cudaThreadExchangeStreamCaptureMode(&mode), variant.name));
  cudaLibrary_t library = nullptr;
  cudaError_t error = cudaLibraryLoadData(
      &library, variant.image.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
  if (error == cudaSuccess) {
    error = cudaLibraryGetKernel(kernel, library, variant.entry);
    if (error != cudaSuccess) cudaLibraryUnload(library);
  }
  cudaThreadExchangeStreamCaptureMode(&mode);
  return cuda::Check(error, variant.name);
}

// A kernel serves every device, and stays loaded.
treadle_status FindKernel(const Variant& variant, cudaKernel_t* kernel) {
  struct Cache {
    std::mutex mutex;
    std::unordered_map<const Variant*, cudaKernel_t> kernels;
  };
  static auto* const cache = new Cache;
  const std::lock_guard lock(cache->mutex);
  if (const auto found = cache->kernels.find(&variant);
      found != cache->kernels.end()) {
    *kernel = found->second;
    return TREADLE_OK;
  }
  TREADLE_RETURN_IF_ERROR(Load(variant, kernel));
  cache->kernels.emplace(&variant, *kernel);
  return TREADLE_OK;
}

}  // namespace

// The back end itself reports a missing driver.
const char* DeviceUnavailable() { return nullptr; }

bool RunsOn(int architecture, int32_t device_index) {
  const cuda::DeviceInfo& device = cuda::InfoOf(device_index);
  const int minor = architecture % 10;
  // From Hopper on, Triton's code is for one chip only, as sm_90a is.
  return device.major == architecture / 10 &&
         (architecture >= 90 ? device.minor == minor : device.minor >= minor);
}

int64_t MaxPrograms() { return std::numeric_limits<int32_t>::max(); }

treadle_status Launch(const Context& context, int32_t device_index,
                      const Variant& variant, std::span<Value> values,
                      int64_t programs) {
  const cuda::DeviceGuard guard(device_index);
  TREADLE_RETURN_IF_ERROR(guard.status());
  cudaKernel_t kernel = nullptr;
  TREADLE_RETURN_IF_ERROR(FindKernel(variant, &kernel));
  // Triton appends two scratch pointers, which these kernels do not use.
  Value no_scratch{.pointer = nullptr};
  void* addresses[kMaxParameters + 2];
  for (size_t i = 0; i < std::size(addresses); ++i) {
    addresses[i] = i < values.size() ? &values[i] : &no_scratch;
  }
  return cuda::Check(
      cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(programs)),
                       dim3(variant.threads), addresses, variant.shared_bytes,
                       cuda::StreamOf(context)),
      variant.name);
}

}  // namespace treadle::generated
