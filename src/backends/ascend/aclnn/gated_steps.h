// Gated activations as steps in f32, so that each result is rounded once.
#ifndef TREADLE_BACKENDS_ASCEND_ACLNN_GATED_STEPS_H_
#define TREADLE_BACKENDS_ASCEND_ACLNN_GATED_STEPS_H_

#include <optional>

#include "backends/ascend/aclnn/sequence.h"
#include "ops/gated.h"

namespace treadle::ascend {

// All have one shape, and any layout. Any output may be any input.
struct GatedTensors {
  gated_internal::Halves inputs;
  std::optional<Tensor> out;  // A backward call may have none.
  // A forward call has neither.
  std::optional<Tensor> grad_out;
  gated_internal::Halves gradients;
};

void GeluBySteps(Sequence& s, const GatedTensors& tensors, bool exact);
void SiluBySteps(Sequence& s, const GatedTensors& tensors,
                 const SiluOptions& options);

}  // namespace treadle::ascend

#endif  // TREADLE_BACKENDS_ASCEND_ACLNN_GATED_STEPS_H_
