// The activations and their slopes.
#ifndef TREADLE_BACKENDS_CPU_REFERENCE_ACTIVATE_H_
#define TREADLE_BACKENDS_CPU_REFERENCE_ACTIVATE_H_

#include <algorithm>
#include <cmath>
#include <numbers>

#include "backends/cpu/reference/reference.h"
#include "ops/activation.h"

namespace treadle::cpu::reference {

struct Activated {
  float value, slope;
};

// SiLU is x * sigmoid(alpha * x).
inline Activated Activate(Activation activation, float x, float alpha = 1) {
  if (activation == Activation::kSilu) {
    const float z = alpha * x;
    const float value = x / (1 + std::exp(-z));
    return {value, Sigmoid(z) + value * Sigmoid(-z) * alpha};
  }
  // Both forms of GELU are x times a distribution function.
  constexpr double kPeak = std::numbers::inv_sqrtpi / std::numbers::sqrt2;
  const double z = x;
  double below = std::erfc(-z / std::numbers::sqrt2) / 2;
  double density = kPeak * std::exp(-z * z / 2);
  if (activation == Activation::kGeluTanh) {
    constexpr double kCubic = 0.044715;
    below = 1 / (1 + std::exp(-4 * kPeak * (z + kCubic * z * z * z)));
    density = below * (1 - below) * 4 * kPeak * (1 + 3 * kCubic * z * z);
  }
  return {static_cast<float>(z * below),
          static_cast<float>(below + z * density)};
}

inline Activated ActivateClamped(Activation activation,
                                 const SiluOptions& options, float gate) {
  return Activate(activation, std::min(gate, options.limit), options.alpha);
}

inline float Factor(const SiluOptions& options, float value) {
  return std::clamp(value, -options.limit, options.limit) + options.up_offset;
}

}  // namespace treadle::cpu::reference

#endif  // TREADLE_BACKENDS_CPU_REFERENCE_ACTIVATE_H_
