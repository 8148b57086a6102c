// The fused products, as their steps.
#include "backends/common/composite/fused_product_steps.h"

namespace treadle {
namespace {

const FusedProductRegistration<NativeProvider> kFusedProducts;

}  // namespace
}  // namespace treadle
