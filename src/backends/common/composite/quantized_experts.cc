#include "backends/common/composite/dequantized_experts.h"
#include "backends/common/composite/quantized_experts_steps.h"

namespace treadle {
namespace {

const CompositeRegistration<ExpertsQuantizedBackwardArgs,
                            DequantizeAndRun<ExpertsQuantizedBackwardArgs>>
    kQuantizedExpertsBackward;

}  // namespace

treadle_status QuantizedExpertsSteps(Sequence& sequence,
                                     const ExpertsQuantizedArgs& a) {
  return DequantizeAndRun(sequence, a);
}

}  // namespace treadle
