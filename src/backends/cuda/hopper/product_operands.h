// Which operands Hopper's products take, and how the kernels get them.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_PRODUCT_OPERANDS_H_
#define TREADLE_BACKENDS_CUDA_HOPPER_PRODUCT_OPERANDS_H_

#include <optional>

#include "backends/common/provider.h"
#include "backends/cuda/hopper/product_plan.h"

namespace treadle::cuda::hopper {

std::optional<DenseAxes> DenseAxesOf(const GemmProblem& p);

// Null if one kernel can take the factors and the results of all these, and
// otherwise the reason.
const char* WhyNotMultiplied(Terms problems);

inline DenseRows DenseRowsOf(const Matrices& x) {
  return {static_cast<uint16_t*>(x.data), static_cast<int>(x.row_stride)};
}

// For terms of which WhyNotMultiplied() gives null.
treadle_status MapProduct(Terms terms, const ProductPlan& plan,
                          Product* product, int left_box_rows = kStepDepth,
                          int right_box_rows = kStepDepth);
// In boxes of a warp's rows of one panel.
treadle_status MapResult(const GemmProblem& p, CUtensorMap* map);

inline Answer AnswerOf(const Context& context, const ProductPlan& plan,
                       Gain gain) {
  if (plan.Pays(gain) || IsBatchInvariant(context))
    return Tuned(plan.WorkspaceSize());
  return Slow("it is tuned for products whose tiles fill the GPU evenly",
              plan.WorkspaceSize());
}

LinearResults ResultsOf(const GemmProblem& p);

// For the sum of the terms.
ProductPlan PlanLinear(const Context& context, Terms terms);
// A sum has its first term's addends, and each member of a list its own.
treadle_status RunLinear(const Context& context, Terms terms,
                         const ProductPlan& plan);

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_PRODUCT_OPERANDS_H_
