// What the providers of the fused products share.
#ifndef TREADLE_OPS_FUSED_PRODUCT_H_
#define TREADLE_OPS_FUSED_PRODUCT_H_

#include "ops/activation.h"
#include "ops/product.h"
#include "treadle/ops/fused_product.h"

namespace treadle {

inline GemmProblem LinearProblem(const treadle_tensor* x,
                                 const treadle_tensor* weight,
                                 const treadle_tensor* out,
                                 const treadle_tensor* bias = nullptr) {
  return Lower(LinearArgs{.x = x, .weight = weight, .bias = bias, .out = out});
}

}  // namespace treadle

#endif  // TREADLE_OPS_FUSED_PRODUCT_H_
