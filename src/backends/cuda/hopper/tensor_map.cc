#include "backends/cuda/hopper/tensor_map.h"

#include <cudaTypedefs.h>

#include "backends/cuda/runtime.h"

namespace treadle::cuda::hopper {
namespace {

// The module does not link to the driver, so that it loads without one.
PFN_cuTensorMapEncodeTiled_v12000 FindEncoder() {
  constexpr const char* kName = "cuTensorMapEncodeTiled";
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(kName, &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint(kName, &function, cudaEnableDefault);
#endif
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

treadle_status EncodeMap(void* data, std::span<const MapAxis> axes,
                         CUtensorMap* map) {
  static const auto kEncode = FindEncoder();
  if (kEncode == nullptr) {
    return treadle_fail(TREADLE_DEVICE_ERROR,
                        "the driver has no cuTensorMapEncodeTiled");
  }
  constexpr int kMostAxes = 5;
  cuuint64_t extents[kMostAxes] = {}, strides[kMostAxes] = {};
  cuuint32_t box[kMostAxes] = {};
  const cuuint32_t steps[kMostAxes] = {1, 1, 1, 1, 1};
  for (size_t i = 0; i < axes.size(); ++i) {
    extents[i] = axes[i].extent;
    strides[i] = axes[i].stride_bytes;
    box[i] = axes[i].box;
  }
  const CUresult result = kEncode(
      map, CU_TENSOR_MAP_DATA_TYPE_UINT16, static_cast<cuuint32_t>(axes.size()),
      data, extents, strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return TREADLE_OK;
  return treadle_fail(TREADLE_DEVICE_ERROR,
                      "cuTensorMapEncodeTiled failed with error %d",
                      static_cast<int>(result));
}

}  // namespace treadle::cuda::hopper
