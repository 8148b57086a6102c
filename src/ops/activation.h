// The activations, which several families share.
#ifndef TREADLE_OPS_ACTIVATION_H_
#define TREADLE_OPS_ACTIVATION_H_

#include <cstdint>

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

}  // namespace treadle

#endif  // TREADLE_OPS_ACTIVATION_H_
