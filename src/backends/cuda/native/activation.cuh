// The activations and their slopes.
#ifndef TREADLE_BACKENDS_CUDA_NATIVE_ACTIVATION_CUH_
#define TREADLE_BACKENDS_CUDA_NATIVE_ACTIVATION_CUH_

#include "backends/cuda/native/silu.cuh"
#include "ops/activation.h"

namespace treadle::cuda {

// The tanh form of GELU is x * sigmoid(x * (kLinear + kCubic * x^2)).
inline constexpr float kGeluLinear = 1.5957691216057308F;
inline constexpr float kGeluCubic = kGeluLinear * 0.044715F;

TREADLE_DEVICE float NormalCdf(float x) {
  return 0.5F * erfcf(-0.70710678118654752F * x);
}

TREADLE_DEVICE float NormalDensity(float x) {
  return 0.3989422804014327F * expf(-0.5F * x * x);
}

template <bool kFast>
TREADLE_DEVICE Floats Activate(Floats x, Activation activation) {
  if (activation == Activation::kSilu) {
    x = Silu<kFast>(x);
  } else if (activation == Activation::kGeluTanh) {
    TREADLE_UNROLLED (j, kPack)
      x[j] = TimesSigmoid<kFast>(
          x[j], x[j] * fmaf(kGeluCubic * x[j], x[j], kGeluLinear));
  } else {
    TREADLE_UNROLLED (j, kPack) x[j] *= NormalCdf(x[j]);
  }
  return x;
}

// Replaces x by its activation, and returns the slope there.
template <bool kFast>
TREADLE_DEVICE Floats ActivateWithSlope(Floats& x, Activation activation) {
  Floats slope;
  if (activation == Activation::kGeluErf) {
    TREADLE_UNROLLED (j, kPack) {
      const float cdf = NormalCdf(x[j]);
      slope[j] = fmaf(x[j], NormalDensity(x[j]), cdf);
      x[j] *= cdf;
    }
    return slope;
  }
  const bool silu = activation == Activation::kSilu;
  TREADLE_UNROLLED (j, kPack) {
    // Past this the sigmoid is 0 or 1, and an infinite square would give NaN.
    const float square = fminf(x[j] * x[j], 1e4F);
    const float z = silu ? x[j] : x[j] * fmaf(kGeluCubic, square, kGeluLinear);
    const float z_slope =
        silu ? 1.0F : fmaf(3 * kGeluCubic, square, kGeluLinear);
    const float sigmoid = TimesSigmoid<kFast>(1, z);
    x[j] *= sigmoid;
    slope[j] = fmaf(x[j] * (1 - sigmoid), z_slope, sigmoid);
  }
  return slope;
}

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_NATIVE_ACTIVATION_CUH_
