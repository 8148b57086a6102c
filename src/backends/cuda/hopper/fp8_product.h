// Products of FP8 factors. The copy engine and the plan take two values as one
// of 16 bits, so a step has the 128 values of one scale.
#ifndef TREADLE_BACKENDS_CUDA_HOPPER_FP8_PRODUCT_H_
#define TREADLE_BACKENDS_CUDA_HOPPER_FP8_PRODUCT_H_

#include "backends/cuda/hopper/product_plan.h"
#include "ops/float8.h"

namespace treadle::cuda::hopper {

struct ScaledResults {
  CUtensorMap out;                  // In boxes of a warp's rows of one panel.
  Operand x_scales, weight_scales;  // The weight's are those of squares.
};

// The product's dtype is the result's. Split tiles still have to be finished.
treadle_status LaunchFp8(const Context& context, const Product& product,
                         const ScaledResults& results);

}  // namespace treadle::cuda::hopper

#endif  // TREADLE_BACKENDS_CUDA_HOPPER_FP8_PRODUCT_H_
