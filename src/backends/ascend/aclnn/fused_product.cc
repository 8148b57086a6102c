// The fused products, which bear aclnn's name since it alone multiplies. The
// policy chooses the provider of the activation.
#include "backends/ascend/aclnn/provider.h"
#include "backends/common/composite/fused_product_steps.h"

namespace treadle::ascend {
namespace {

const FusedProductRegistration<AclnnIdentity> kFusedProducts;

}  // namespace
}  // namespace treadle::ascend
