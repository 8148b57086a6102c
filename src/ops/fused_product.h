// What the providers of the fused products share.
#ifndef TREADLE_OPS_FUSED_PRODUCT_H_
#define TREADLE_OPS_FUSED_PRODUCT_H_

#include <algorithm>
#include <cstdint>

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

inline GemmProblem MemberOf(const LinearListArgs& a, int64_t index) {
  return LinearProblem(a.inputs[index], a.weights[index], a.outs[index],
                       a.biases != nullptr ? a.biases[index] : nullptr);
}

// Whether all its inputs are the same view.
inline bool HasOneInput(const LinearListArgs& a) {
  return std::all_of(
      a.inputs, a.inputs + a.count, [&](const treadle_tensor* x) {
        const treadle_tensor& first = *a.inputs[0];
        return x->data == first.data && x->dtype == first.dtype &&
               x->rank == first.rank &&
               std::equal(x->shape, x->shape + x->rank, first.shape) &&
               std::equal(x->strides, x->strides + x->rank, first.strides);
      });
}

}  // namespace treadle

#endif  // TREADLE_OPS_FUSED_PRODUCT_H_
