// The activations and their slopes.
#ifndef TREADLE_BACKENDS_CPU_NATIVE_ACTIVATION_H_
#define TREADLE_BACKENDS_CPU_NATIVE_ACTIVATION_H_

#include <numbers>

#include "backends/cpu/native/transcendental.h"
#include "ops/activation.h"

namespace treadle::cpu::TREADLE_ISA {
TREADLE_BEGIN_KERNELS

// The tanh form of GELU is x * sigmoid(x * (kGeluLinear + kGeluCubic * x^2)).
inline constexpr float kGeluLinear =
    2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
inline constexpr float kGeluCubic = 0.044715F * kGeluLinear;

// The costly part of an activation: 1 / sigmoid, which divides x, or for the
// erf form of GELU the normal CDF, which multiplies it.
inline Pack Gating(Activation activation, Pack x) {
  if (activation == Activation::kGeluErf) [[unlikely]]
    return NormalBelow(x);
  if (activation == Activation::kGeluTanh)
    x = x * Fma(x * x, kGeluCubic, kGeluLinear);
  return InverseSigmoid(x);
}

inline Pack Activate(Activation activation, Pack x, Pack gating) {
  if (activation == Activation::kGeluErf) [[unlikely]]
    return x * gating;
  return x / gating;
}

inline Pack SlopeOf(Activation activation, Pack x, Pack gating,
                    Pack activated) {
  if (activation == Activation::kGeluErf) [[unlikely]]
    return Fma(x, NormalDensity(x), gating);
  const Pack sigmoid = 1.0F / gating;
  const Pack bend = activated * (1.0F - sigmoid);
  if (activation != Activation::kGeluTanh) return bend + sigmoid;
  // The sigmoid is flat beyond this bound, and the bound keeps the derivative
  // of its argument finite.
  return Fma(bend, Fma(Min(1e4F, x * x), 3 * kGeluCubic, kGeluLinear), sigmoid);
}

// SiLU with its options. Min and Max keep a NaN, which is their second operand.
struct ClampedSilu : SiluOptions {
  Pack Gate(Pack gate) const { return Min(limit, gate); }
  Pack Gating(Pack gate) const { return InverseSigmoid(Gate(gate) * alpha); }
  Pack Factor(Pack value) const {
    return Max(-limit, Min(limit, value)) + up_offset;
  }
};

TREADLE_END_KERNELS
}  // namespace treadle::cpu::TREADLE_ISA

#endif  // TREADLE_BACKENDS_CPU_NATIVE_ACTIVATION_H_
