// The activations, which several families share.
#ifndef TREADLE_OPS_ACTIVATION_H_
#define TREADLE_OPS_ACTIVATION_H_

namespace treadle {

enum class Activation { kSilu, kGeluTanh, kGeluErf };

// For arguments with the flags gelu and exact.
template <typename Args>
Activation ActivationOf(const Args& a) {
  if (a.gelu == 0) return Activation::kSilu;
  return a.exact != 0 ? Activation::kGeluErf : Activation::kGeluTanh;
}

}  // namespace treadle

#endif  // TREADLE_OPS_ACTIVATION_H_
