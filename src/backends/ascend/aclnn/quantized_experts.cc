// Quantised experts, as `dequantize` of all of them and the plain operator.
#include "backends/ascend/aclnn/provider.h"
#include "backends/common/composite/dequantized_experts.h"

namespace treadle::ascend {
namespace {

template <typename Args>
using DequantizedExperts =
    CompositeRegistration<Args, DequantizeAndRun<Args>, AclnnIdentity>;

const DequantizedExperts<ExpertsQuantizedArgs> kQuantizedExperts;
const DequantizedExperts<ExpertsQuantizedBackwardArgs>
    kQuantizedExpertsBackward;

}  // namespace
}  // namespace treadle::ascend
