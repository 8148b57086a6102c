// The sigmoid, and SiLU with its clamps.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_SILU_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_SILU_CUH_

#include "backends/cuda/native/access.cuh"
#include "ops/activation.h"

namespace treadle::cuda {

// x / (1 + exp(-z)), in its fast form for results of 16 bits.
template <bool kFast>
TREADLE_DEVICE float TimesSigmoid(float x, float z) {
  return kFast ? __fdividef(x, 1 + FastExp(-z)) : x / (1 + expf(-z));
}

template <bool kFast>
TREADLE_DEVICE Floats Silu(Floats x) {
  TREADLE_UNROLLED (j, kPack) x[j] = TimesSigmoid<kFast>(x[j], x[j]);
  return x;
}

TREADLE_DEVICE float Factor(float value, const SiluOptions& options) {
  return AtLeast(AtMost(value, options.limit), -options.limit) +
         options.up_offset;
}

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_SILU_CUH_
