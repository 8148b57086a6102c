// One parameter of multi_tensor_adam, lowered to rows.
#ifndef TREADLE_OPS_ADAM_H_
#define TREADLE_OPS_ADAM_H_

#include <cstdint>

#include "core/rows.h"
#include "ops/op_list.h"

namespace treadle {

// Tensors that are dense in one and the same order become one row of step 1.
struct AdamSlot {
  RowShape rows;
  int64_t width = 0;
  Operand grad, param, exp_avg, exp_avg_sq;
  Operand master;         // Optional.
  float* step = nullptr;  // Optional: the steps taken before this call.
};

inline AdamSlot SlotOf(const MultiTensorAdamArgs& a, int64_t i) {
  AdamSlot slot;
  slot.width = BindElements(
      *a.params[i],
      {{a.grads[i], &slot.grad},
       {a.params[i], &slot.param},
       {a.exp_avgs[i], &slot.exp_avg},
       {a.exp_avg_sqs[i], &slot.exp_avg_sq},
       {a.masters != nullptr ? a.masters[i] : nullptr, &slot.master}},
      &slot.rows);
  if (a.steps != nullptr) slot.step = static_cast<float*>(a.steps[i]->data);
  return slot;
}

using AdamOps = OpList<MultiTensorAdamArgs>;

}  // namespace treadle

#endif  // TREADLE_OPS_ADAM_H_
