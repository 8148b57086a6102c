// Products with a quantised weight, as `dequantize` and a plain product for
// each part of the weight. A back end's own provider of linear_quantized hands
// QuantizedLinearComposite the calls that it has no kernel for.
#ifndef TREADLE_BACKENDS_COMMON_COMPOSITE_QUANTIZED_WEIGHT_STEPS_H_
#define TREADLE_BACKENDS_COMMON_COMPOSITE_QUANTIZED_WEIGHT_STEPS_H_

#include "backends/common/composite/sequence.h"
#include "ops/quantized_weight.h"

namespace treadle {

treadle_status LinearQuantizedSteps(Sequence& sequence,
                                    const LinearQuantizedArgs& a);

using QuantizedLinearComposite =
    Composite<LinearQuantizedArgs, LinearQuantizedSteps>;

}  // namespace treadle

#endif  // TREADLE_BACKENDS_COMMON_COMPOSITE_QUANTIZED_WEIGHT_STEPS_H_
