#include "backends/common/composite/quantized_experts_steps.h"

namespace treadle::cpu {
namespace {

const Registration<QuantizedExpertsComposite, QuantizedExpertsOps>
    kQuantizedExperts;

}  // namespace
}  // namespace treadle::cpu
