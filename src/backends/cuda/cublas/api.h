// cuBLASLt, loaded at its first use.
#ifndef TREADLE_BACKENDS_CUDA_CUBLAS_API_H_
#define TREADLE_BACKENDS_CUDA_CUBLAS_API_H_

#include <cublasLt.h>

#include <string>

#include "core/tensor.h"

#define TREADLE_CUBLAS_FUNCTIONS(F) \
  F(Create)                         \
  F(GetStatusString)                \
  F(Matmul)                         \
  F(MatmulAlgoGetHeuristic)         \
  F(MatmulDescInit_internal)        \
  F(MatmulDescSetAttribute)         \
  F(MatmulPreferenceInit_internal)  \
  F(MatmulPreferenceSetAttribute)   \
  F(MatrixLayoutInit_internal)      \
  F(MatrixLayoutSetAttribute)

namespace treadle::cuda::cublas {

struct Api {
#define TREADLE_MEMBER(name)       \
  decltype(&cublasLt##name) name = \
      nullptr;  // NOLINT(bugprone-macro-parentheses)
  TREADLE_CUBLAS_FUNCTIONS(TREADLE_MEMBER)
#undef TREADLE_MEMBER
  std::string missing;  // Empty if all are there.
};

const Api& Lt();

// Turns an error into a status and a message.
treadle_status Check(cublasStatus_t status, const char* what);

// The handle of a device, which must be the current one. Threads may share it.
treadle_status HandleOf(int device_index, cublasLtHandle_t* handle);

}  // namespace treadle::cuda::cublas

#endif  // TREADLE_BACKENDS_CUDA_CUBLAS_API_H_
