// Steps that several operators share. Each takes dense tensors, which
// broadcast.
#ifndef TREADLE_BACKENDS_ASCEND_ACLNN_ARITHMETIC_H_
#define TREADLE_BACKENDS_ASCEND_ACLNN_ARITHMETIC_H_

#include "backends/ascend/aclnn/sequence.h"

namespace treadle::ascend {

// a * b, as a temporary like a.
Tensor Times(Sequence& s, const Tensor& a, const Tensor& b);

// a + factor * b, as a temporary like a.
Tensor Plus(Sequence& s, const Tensor& a, const Tensor& b, float factor = 1);

// factor * a, which is a itself for a factor of 1.
Tensor Scaled(Sequence& s, const Tensor& a, float factor);

// Delivers factor * (the sum of `values` over the axes along which `output`
// broadcasts to them), formed in f32. Both may have any layout, or be empty.
void DeliverSum(Sequence& s, const treadle_tensor& output,
                const treadle_tensor& values, float factor = 1);

}  // namespace treadle::ascend

#endif  // TREADLE_BACKENDS_ASCEND_ACLNN_ARITHMETIC_H_
