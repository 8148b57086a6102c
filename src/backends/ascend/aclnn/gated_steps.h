// Gated activations as steps in f32, so that each result is rounded once.
#ifndef TREADLE_BACKENDS_ASCEND_ACLNN_GATED_STEPS_H_
#define TREADLE_BACKENDS_ASCEND_ACLNN_GATED_STEPS_H_

#include "backends/ascend/aclnn/sequence.h"
#include "ops/gated.h"

namespace treadle::ascend {

// All have one shape, and any layout. Any output may be any input.
struct GatedTensors {
  gated_internal::Halves inputs;
  const treadle_tensor* out = nullptr;       // Optional in a backward call.
  const treadle_tensor* grad_out = nullptr;  // Null in a forward call.
  gated_internal::Halves gradients;
};

void GeluBySteps(Sequence& s, const GatedTensors& tensors, bool exact);
void SiluBySteps(Sequence& s, const GatedTensors& tensors,
                 const SiluOptions& options);

}  // namespace treadle::ascend

#endif  // TREADLE_BACKENDS_ASCEND_ACLNN_GATED_STEPS_H_
