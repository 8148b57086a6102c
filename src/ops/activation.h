// The activations, which several families share.
#ifndef TREADLE_OPS_ACTIVATION_H_
#define TREADLE_OPS_ACTIVATION_H_

#include <cstdint>
#include <limits>

namespace treadle {

enum class Activation { kSilu, kGeluTanh, kGeluErf };

inline Activation Gelu(int64_t exact) {
  return exact != 0 ? Activation::kGeluErf : Activation::kGeluTanh;
}

// For arguments with the flags gelu and exact.
template <typename Args>
Activation ActivationOf(const Args& a) {
  return a.gelu != 0 ? Gelu(a.exact) : Activation::kSilu;
}

// With these, out = g * sigmoid(alpha * g) * (u + up_offset), where g is
// min(gate, limit) and u is the value clamped to the limit on both sides. A
// gradient passes a clamp up to and including its limit.
struct SiluOptions {
  static constexpr float kNoLimit = std::numeric_limits<float>::infinity();

  float limit = kNoLimit;
  float alpha = 1;
  float up_offset = -0.0F;  // Adding -0 keeps even the sign of a zero.

  bool AreSet() const {
    return limit != kNoLimit || alpha != 1 || up_offset != 0;
  }
};

template <typename Args>
SiluOptions SiluOptionsOf(const Args& a) {
  SiluOptions options;
  if constexpr (requires { a.limit; }) {
    if (a.limit > 0 && a.limit <= std::numeric_limits<float>::max())
      options.limit = static_cast<float>(a.limit);
    options.alpha = static_cast<float>(1 + a.alpha_minus_one);
    if (a.up_offset != 0) options.up_offset = static_cast<float>(a.up_offset);
  }
  return options;
}

}  // namespace treadle

#endif  // TREADLE_OPS_ACTIVATION_H_
