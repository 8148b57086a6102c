// The activations, which the gated operators and the fused products share.
#ifndef TREADLE_OPS_ACTIVATION_H_
#define TREADLE_OPS_ACTIVATION_H_

namespace treadle {

enum class Activation { kSilu, kGeluTanh, kGeluErf };

}  // namespace treadle

#endif  // TREADLE_OPS_ACTIVATION_H_
