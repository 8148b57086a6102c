// The fused products of the CPU and CUDA.
#include "backends/common/composite/fused_product_steps.h"

namespace treadle {
namespace {

const FusedProductRegistration<NativeProvider> kFusedProducts;

}  // namespace
}  // namespace treadle
