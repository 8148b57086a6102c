// The shapes and the activation of a linear layer, which several families
// check.
#ifndef TREADLE_OPS_CHECK_LINEAR_H_
#define TREADLE_OPS_CHECK_LINEAR_H_

#include "core/check.h"

namespace treadle {

struct NamedTensor {
  const char* name;
  const treadle_tensor* tensor;
};

// x is [..., K], the weight [N, K] and out [..., N].
inline bool CheckLinearShapes(Checker& c, NamedTensor x, NamedTensor weight,
                              NamedTensor out) {
  if (!c.Rank(x.name, x.tensor, 1) || !c.Rank(weight.name, weight.tensor, 2, 2))
    return false;
  const int64_t outputs = weight.tensor->shape[0];
  return c.Shape(weight.name, weight.tensor,
                 {outputs, Extent(*x.tensor, -1)}) &&
         c.RowsOf(out.name, out.tensor, *x.tensor, outputs);
}

template <typename Args>
bool CheckActivation(Checker& c, const Args& a) {
  return a.exact == 0 || a.gelu != 0 ||
         c.Fail("exact is set and gelu is not, expected both or no exact");
}

}  // namespace treadle

#endif  // TREADLE_OPS_CHECK_LINEAR_H_
