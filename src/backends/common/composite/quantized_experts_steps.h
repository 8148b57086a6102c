// Quantised experts, as `dequantize` of all of them and the plain operator. A
// back end's own provider of experts_quantized hands QuantizedExpertsComposite
// the calls that it has no kernel for.
#ifndef TREADLE_BACKENDS_COMMON_COMPOSITE_QUANTIZED_EXPERTS_STEPS_H_
#define TREADLE_BACKENDS_COMMON_COMPOSITE_QUANTIZED_EXPERTS_STEPS_H_

#include "backends/common/composite/sequence.h"
#include "ops/quantized_experts.h"

namespace treadle {

treadle_status QuantizedExpertsSteps(Sequence& sequence,
                                     const ExpertsQuantizedArgs& a);

using QuantizedExpertsComposite =
    Composite<ExpertsQuantizedArgs, QuantizedExpertsSteps>;

}  // namespace treadle

#endif  // TREADLE_BACKENDS_COMMON_COMPOSITE_QUANTIZED_EXPERTS_STEPS_H_
