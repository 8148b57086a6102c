// What cuBLAS's providers share.
#ifndef TREADLE_BACKENDS_CUDA_CUBLAS_PROVIDER_H_
#define TREADLE_BACKENDS_CUDA_CUBLAS_PROVIDER_H_

#include "backends/common/provider.h"
#include "backends/cuda/cublas/api.h"

namespace treadle::cuda::cublas {

struct CublasProvider : NativeProvider {
  static constexpr const char* kName = "cublas";
  static constexpr const char* kVendor = "nvidia";
  static constexpr treadle_provider_kind kKind = TREADLE_KIND_VENDOR;

  static const char* Unavailable() {
    return Lt().missing.empty() ? nullptr : Lt().missing.c_str();
  }
};

inline treadle_status FailForWithdrawnKernel() {
  return treadle_fail(TREADLE_DEVICE_ERROR,
                      "cuBLAS withdrew the kernel that it had offered");
}

}  // namespace treadle::cuda::cublas

#endif  // TREADLE_BACKENDS_CUDA_CUBLAS_PROVIDER_H_
