// Lets a vendor's product serve layouts and dtypes that its own last step
// lacks.
#ifndef TREADLE_BACKENDS_CUDA_PRODUCT_FINISH_H_
#define TREADLE_BACKENDS_CUDA_PRODUCT_FINISH_H_

#include "ops/product.h"

namespace treadle::cuda {

// Completes the problem from `sums`, the dense [batch, m, n] of a * b.
treadle_status FinishProduct(const Context& context, const GemmProblem& problem,
                             const float* sums);

}  // namespace treadle::cuda

#endif  // TREADLE_BACKENDS_CUDA_PRODUCT_FINISH_H_
